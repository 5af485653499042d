"""Print the schemas that pydantic writes for ordinary types, each with an answer that it takes and one that it refuses.

python tools/reference/pydantic_schemas.py > cases.json
"""

import datetime
import decimal
import enum
import ipaddress
import json
import sys
import uuid
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AnyUrl, BaseModel, ConfigDict, Field, HttpUrl, PositiveInt, ValidationError, create_model


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    name: str | None = None


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class Point(NamedTuple):
    x: float
    y: float


CASES = [
    (bool, True, "maybe"),
    (int, 1234567890123456789, 1.5),
    (PositiveInt, 1234567890123456789, 0),
    (Annotated[int, Field(multiple_of=5, lt=100)], 95, 7),
    (Annotated[float, Field(ge=0, le=1)], 1e-7, 1.5),
    (Annotated[float, Field(gt=0, le=99.99)], 99.9, 0),
    (decimal.Decimal, "12.50", [1]),
    (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "123.45", None),
    (Annotated[str, Field(min_length=1, max_length=3)], "ναι", ""),
    (Annotated[str, Field(pattern=r"^\p{Lu}\d+$", max_length=4)], "Ω12", "ω12"),
    (Annotated[str, Field(pattern=r"(?i)\.png$")], "a.PNG", "a.jpg"),
    (bytes, "abc", 1),
    (str | None, None, 1),
    (int | list[str], ["a"], [1]),
    (Literal["a", 1], 1, "b"),
    (Colour, "red", "blue"),
    (datetime.date, "2024-02-29", "2023-02-29"),
    (datetime.datetime, "2024-02-29T10:00:00Z", "2024-02-30T10:00:00Z"),
    (datetime.time, "10:30:00Z", "25:00:00Z"),
    (datetime.timedelta, "P1DT2H", "soon"),
    (uuid.UUID, "0f8fad5b-d9cb-469f-a165-70867728950e", "0f8f"),
    (AnyUrl, "urn:isbn:1", "example"),
    (HttpUrl, "https://example.org/a?b=1", "example"),
    (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.256"),
    (ipaddress.IPv6Address, "2001:db8::1", "2001:::1"),
    (Annotated[list[int], Field(min_length=1, max_length=2)], [1, 2], []),
    (set[str], ["a", "b"], ["a", 1]),
    (frozenset[Colour], ["green", "red"], ["blue"]),
    (tuple[str, int], ["a", 1], ["a"]),
    (tuple[int, ...], [1, 2, 3], ["a"]),
    (Point, [1.5, 2], [1.5]),
    (dict[str, float], {"a": 1.5}, {"a": "text"}),
    (dict[str, Any], {"a": [None]}, []),
    (dict[Colour, int], {"green": 1, "red": 2}, {"blue": 1}),
    (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"name": "Rex", "kind": "dog"}, {"kind": "cat"}),
    (Tree, {"value": 1, "children": [{"value": 2}]}, {"value": 1, "children": [{}]}),
]


def case(annotation: object, good: object, bad: object) -> dict[str, Any]:
    model = create_model("Answer", v=(annotation, ...))
    right, wrong = (json.dumps({"v": value}, ensure_ascii=False) for value in (good, bad))
    model.model_validate_json(right)
    try:
        model.model_validate_json(wrong)
    except ValidationError:
        return {"schema": model.model_json_schema(), "right": right, "wrong": wrong}
    raise ValueError(f"pydantic takes {wrong} for {annotation}")


if __name__ == "__main__":
    json.dump([case(*each) for each in CASES], sys.stdout)
