"""Writes q27's container and tokenizer file as its docs/FORMAT.md lays them out, for write_gguf.py."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

TYPES = ["F32", "F16", "Q8_G128", "Q4_G64", "T2_G128", "T3_G128"]
TERNARY = TYPES[2:]
ALIGNMENT = 256
ROTATION = "prism.hadamard."


class Entry(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    data: bytes
    scales: bytes = b""


def ternary(name: str, codes: np.ndarray, scales: np.ndarray, kind: str) -> Entry:
    """codes: [groups, 128] of 0, 1 and 2. scales: [rows, groups in a row]."""
    shape = (len(scales), scales.shape[1] * 128)
    if kind == "Q8_G128":
        return Entry(name, kind, shape, (codes.astype(np.int8) - 1).tobytes(), scales.tobytes())
    if kind == "Q4_G64":
        digits, base, scales = (codes + 7).reshape(-1, 2), 16, scales.repeat(2, axis=1)
    elif kind == "T2_G128":
        digits, base = codes.reshape(-1, 4), 4
    else:
        digits, base = np.pad(codes, [(0, 0), (0, 2)], constant_values=1).reshape(-1, 5), 3
    data = sum(digits[:, place] * np.uint8(base**place) for place in range(digits.shape[1]))
    return Entry(name, kind, shape, data.tobytes(), scales.tobytes())


def plain(name: str, values: np.ndarray) -> Entry:
    """A head's matrices are rounded to 8 bits. Anything else stays as it is, in F16 if that holds it."""
    if values.ndim == 2 and "ssm_" not in name:
        groups = values.reshape(-1, 128)
        scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype(np.float16)
        codes = np.round(groups / np.maximum(scales.astype(np.float32), 1e-12)).clip(-127, 127)
        return Entry(name, "Q8_G128", values.shape, codes.astype(np.int8).tobytes(), scales.tobytes())
    halves = values.astype(np.float16)
    kind, stored = ("F16", halves) if (halves == values).all() else ("F32", values)
    return Entry(name, kind, values.shape, stored.tobytes())


def text(value: str) -> bytes:
    return struct.pack("<H", len(value.encode())) + value.encode()


def padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % ALIGNMENT)


def write(path: Path, keys: dict[str, Any], entries: list[Entry]) -> None:
    """`keys` are a GGUF's. Those of the tokenizer go into a .tok file beside `path`."""
    meta = {key: value for key, value in keys.items() if key.startswith(("qwen35.", "general."))}
    meta["hadamard"] = {key.removeprefix(ROTATION): keys[key] for key in keys if key.startswith(ROTATION)}
    widths = meta["hadamard"]["sign_widths"]
    signs = np.split(np.array(meta["hadamard"]["sign_values"], np.float32), np.cumsum(widths)[:-1])
    entries = entries + [plain(f"hadamard_signs.{len(vector)}", vector) for vector in signs]

    encoded = json.dumps(meta).encode()
    header, body = b"Q27F" + struct.pack("<III", 1, len(entries), len(encoded)) + encoded, bytearray()
    for name, kind, shape, data, scales in entries:
        places = (len(body), len(data), len(body) + len(padded(data)) if scales else 0, len(scales))
        header += text(name) + struct.pack(
            f"<BB{len(shape) + 4}Q", TYPES.index(kind), len(shape), *shape, *places
        )
        body += padded(data) + padded(scales)
    path.write_bytes(padded(header) + body)

    tokens, types, merges, bos, eos = (
        keys[f"tokenizer.ggml.{key}"]
        for key in ("tokens", "token_type", "merges", "bos_token_id", "eos_token_id")
    )
    parts = [b"Q27T", struct.pack("<IIII", 1, len(tokens), bos, eos), *map(text, tokens), bytes(types)]
    path.with_suffix(".tok").write_bytes(
        b"".join([*parts, struct.pack("<I", len(merges)), *map(text, merges)])
    )
