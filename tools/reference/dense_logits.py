"""Give the logits that Hugging Face transformers computes in F32 for a dense model.

    python tools/reference/dense_logits.py FOLDER OUTPUT < cases.json > results.json

A case has `tokens`, and the `positions` after which logits are wanted. Those go to OUTPUT as F32, end to end, and
the result is each case's mean negative log-probability. Needs requirements-torch.txt.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def main() -> None:
    folder, output = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    surprises = []
    with Path(output).open("xb") as file:
        for case in json.load(sys.stdin):
            tokens = torch.tensor(case["tokens"])
            logits = model(tokens[None], use_cache=False).logits[0]
            file.write(logits[case["positions"]].numpy().tobytes())
            surprises.append(float(torch.nn.functional.cross_entropy(logits[:-1], tokens[1:])))
    json.dump(surprises, sys.stdout)


if __name__ == "__main__":
    main()
