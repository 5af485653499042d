"""Walk Lark grammars at random with the official llguidance, and give its mask at every step.

python tools/reference/llguidance_masks.py TOKENIZER_JSON END_TOKEN < grammars.json > walks.json

A walk is a list of steps: the mask's bytes in base64, and the token that was then taken.
"""

import argparse
import base64
import json
import random
import sys
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

STEPS = 40
# Otherwise it narrows a mask to the one token with which the tokenizer would begin text that is forced.
EVERY_SPELLING = '%llguidance {"no_forcing": true}\n'


def walk(tokenizer: LLTokenizer, grammar: str, rng: random.Random) -> list[tuple[str, int]]:
    matcher = LLMatcher(tokenizer, EVERY_SPELLING + grammar)
    steps = []
    while len(steps) < STEPS and not matcher.is_stopped():
        mask = matcher.compute_bitmask()
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
        # Low ids are punctuation, which ends strings and so reaches more of the grammar.
        token = int(rng.choice(allowed[: rng.choice([3, 30, len(allowed)])]))
        steps.append((base64.b64encode(mask).decode(), token))
        matcher.consume_token(token)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("end", type=int)
    args = parser.parse_args()
    tokenizer = LLTokenizer(args.tokenizer.read_text(encoding="utf-8"), eos_token=args.end)
    rng = random.Random(1)
    json.dump([walk(tokenizer, grammar, rng) for grammar in json.load(sys.stdin.buffer)], sys.stdout)


if __name__ == "__main__":
    main()
