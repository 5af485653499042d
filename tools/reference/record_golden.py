"""Record the trained test model's goldens with Hugging Face transformers in F32.

    python tools/reference/record_golden.py [--check]

`benchmark.sh --trained` holds bench-worker to them. Needs requirements-torch.txt.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

FOLDER = Path(__file__).parents[2] / "correctness_prompts/smollm2-135m"
MODEL = {"repository": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
PROMPT_TOKENS = 512
# The judge wants every token, so none may be a near tie that correct rounding could turn.
LEAST_MARGIN = 0.05


def request(tokenizer: PreTrainedTokenizerFast, guide: str) -> list[int]:
    """A user's turn about the guide, less as many of its last tokens as make the track's length."""
    turn = [{"role": "user", "content": f"Rewrite this guide as a list.\n\n{guide}"}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    end = len(ids) - 1 - ids[::-1].index(tokenizer.eos_token_id)
    return ids[: end - (len(ids) - PROMPT_TOKENS)] + ids[end:]


def refrain(tokenizer: PreTrainedTokenizerFast, guide: str) -> list[int]:
    """The guide's opening over and over. A thousand tokens of new text would hold near ties."""
    opening = "\n\n".join(guide.split("\n\n")[:4]) + "\n\n"
    return tokenizer.encode(opening * 4)[:PROMPT_TOKENS]


MODES = {"local-iterate": (request, 129), "local-submit": (refrain, 1024)}


def greedy(model: PreTrainedModel, prompt: list[int], steps: int) -> list[int]:
    tokens: list[int] = []
    cache = None
    while len(tokens) < steps:
        output = model(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, logits_to_keep=1)
        cache = output.past_key_values
        tokens.append(int(output.logits[0, -1].argmax()))
    return tokens


def record(model: PreTrainedModel, path: Path, prompt: list[int], steps: int, check: bool) -> bool:
    expected = json.loads(path.read_text())["cases"][0]["expected_tokens"] if check else greedy(model, prompt, steps)
    best = model(torch.tensor([prompt + expected[:-1]]), logits_to_keep=steps).logits[0].topk(2)
    margin = float((best.values[:, 0] - best.values[:, 1]).min())
    print(f"{path.name}: {len(set(expected))} distinct tokens, each at least {margin:.3f} ahead of the next.")
    if best.indices[:, 0].tolist() != expected or margin < LEAST_MARGIN:
        print(f"It needs transformers' tokens, each {LEAST_MARGIN} ahead. Record it again, or change the prompt.")
        return False
    case = {"name": "guide", "prompt_tokens": prompt, "expected_tokens": expected}
    golden = {"version": 1, "model_type": model.config.model_type, "model_provenance": MODEL, "cases": [case]}
    if not check:
        path.write_text(json.dumps(golden) + "\n")
    return json.loads(path.read_text()) == golden


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="compare with the recorded goldens, and write nothing")
    check = parser.parse_args().check
    name, revision = MODEL.values()
    model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, revision=revision)
    guide = (FOLDER / "guide.txt").read_text().strip()
    results = [
        record(model, FOLDER / f"{mode}.golden.json", prompt(tokenizer, guide), steps, check)
        for mode, (prompt, steps) in MODES.items()
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
