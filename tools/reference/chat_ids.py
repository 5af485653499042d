"""Give the prompt ids that transformers makes of conversations.

python tools/reference/chat_ids.py < cases.json > ids.json

Each case holds the arguments of `apply_chat_template`, and `folder`, which holds the tokenizer and the template.
"""

import json
import sys
from functools import cache

from transformers import PreTrainedTokenizerFast

# `AutoTokenizer` picks a class by name, and some of those replace the stages that tokenizer.json gives.
load = cache(PreTrainedTokenizerFast.from_pretrained)


def ids_of(folder: str, **arguments: object) -> list[int]:
    return load(folder).apply_chat_template(**arguments, add_generation_prompt=True, return_dict=False)


if __name__ == "__main__":
    json.dump([ids_of(**case) for case in json.load(sys.stdin.buffer)], sys.stdout)
