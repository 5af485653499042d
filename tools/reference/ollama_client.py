"""Make calls with Ollama's own client, which checks each reply against its types.

python tools/reference/ollama_client.py URL < calls.json > replies.json

Each call is a method's name and its arguments. A stream gives a list of chunks, and a refusal its status and text.
"""

import json
import sys

from ollama import Client, ResponseError
from pydantic import BaseModel


def reply_to(client: Client, method: str, arguments: dict) -> object:
    def plain(reply: BaseModel) -> dict:
        return reply.model_dump(mode="json", by_alias=True, exclude_none=True)

    try:
        reply = getattr(client, method)(**arguments)
        return [plain(chunk) for chunk in reply] if arguments.get("stream") else plain(reply)
    except ResponseError as error:
        return {"status": error.status_code, "error": error.error}


if __name__ == "__main__":
    client = Client(host=sys.argv[1], trust_env=False)
    json.dump([reply_to(client, *call) for call in json.load(sys.stdin.buffer)], sys.stdout)
