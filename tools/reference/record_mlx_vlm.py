"""Record what mlx-vlm computes from a checkpoint, or check that it still agrees with a recording.

    mlxfast synth --size tiny --seed 1 --output /tmp/tiny
    python tools/reference/record_mlx_vlm.py /tmp/tiny [--check]

The recordings of the other tiny sizes are shorter:

    python tools/reference/record_mlx_vlm.py CHECKPOINT --recording tests/fixtures/SIZE-oracle --prompts 40 --tokens 5

The loader and the model are mlx-vlm's own, unmodified, so the result owes nothing to this engine.
"""

import argparse
import hashlib
import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.utils import load_model
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/tiny-oracle"
PROMPT_LENGTHS = (5, 70, 150)
GENERATED_TOKENS = 12
# The gap between the two best logits, far above what F16 activations can move them.
MIN_MARGIN = 0.1
MAX_ATTEMPTS = 100
# MLX sums in another order on another processor.
CHECK_TOLERANCE = 2e-3

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    generated: list[int]
    logits: Logits  # Row i follows the prompt and the first i generated tokens.


def open_model(checkpoint: Path) -> nn.Module:
    model = load_model(checkpoint)
    # A first-generation checkpoint holds nothing in F32, so MLX would keep even the residual stream in F16.
    if model.config.model_type == "qwen3":
        model.set_dtype(mx.float32)
    return model


def greedy_rows(model: nn.Module, prompt: list[int]) -> Iterator[Logits]:
    """The logits after the prompt, and then after each greedy token."""
    language_model = model.language_model
    cache = make_prompt_cache(language_model)
    tokens, position = prompt, 0
    while True:
        positions = mx.broadcast_to(mx.arange(position, position + len(tokens)), (3, 1, len(tokens)))
        output = language_model(mx.array([tokens]), cache=cache, position_ids=positions)
        row = np.array(output.logits[0, -1].astype(mx.float32))
        yield row
        tokens, position = [int(row.argmax())], position + len(tokens)


def margin(row: Logits) -> float:
    second, best = np.sort(row)[-2:]
    return float(best - second)


def run_case(model: nn.Module, prompt: list[int], tokens: int) -> Case:
    rows = greedy_rows(model, prompt)
    logits = np.stack([next(rows) for _ in range(tokens + 1)])
    return Case(prompt, logits[:-1].argmax(axis=1).tolist(), logits)


def draw_case(model: nn.Module, length: int, tokens: int, ordinary_tokens: int) -> Case:
    """Tries prompts until one continues with clear margins, no repeat and no special token."""
    draws = random.Random(length)
    for _ in range(MAX_ATTEMPTS):
        case = run_case(model, [int(draws.random() * ordinary_tokens) for _ in range(length)], tokens)
        plain = max(case.generated) < ordinary_tokens and len(set(case.generated)) == tokens
        if plain and min(map(margin, case.logits)) >= MIN_MARGIN:
            return case
    sys.exit(f"None of {MAX_ATTEMPTS} prompts of {length} tokens continued clearly. Try another seed.")


def model_sha256(checkpoint: Path) -> str:
    with (checkpoint / "model.safetensors").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record(checkpoint: Path, folder: Path, prompts: list[int], tokens: int) -> None:
    model = open_model(checkpoint)
    ordinary_tokens = len(json.loads((checkpoint / "tokenizer.json").read_text())["model"]["vocab"])
    cases = {f"case{i}": draw_case(model, n, tokens, ordinary_tokens) for i, n in enumerate(prompts)}
    expected = {
        "recorded_with": ", ".join(f"{name} {version(name)}" for name in ("mlx-vlm", "mlx")),
        "model_sha256": model_sha256(checkpoint),
        "cases": [
            {
                "name": name,
                "prompt": case.prompt,
                "generated": case.generated,
                "min_margin": round(min(map(margin, case.logits)), 4),
            }
            for name, case in cases.items()
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    save_file(
        {f"{name}.logits": case.logits for name, case in cases.items()}, folder / "expected.safetensors"
    )
    print(f"Recorded {len(cases)} cases in {folder}")


def check(checkpoint: Path, folder: Path) -> None:
    expected = json.loads((folder / "expected.json").read_text())
    if (actual := model_sha256(checkpoint)) != expected["model_sha256"]:
        sys.exit(
            f"{checkpoint} has sha256 {actual}, but {folder} was recorded from {expected['model_sha256']}. "
            "Pass that checkpoint, or record again without --check."
        )
    model = open_model(checkpoint)
    logits = load_file(folder / "expected.safetensors")
    for recorded in expected["cases"]:
        name = recorded["name"]
        case = run_case(model, recorded["prompt"], len(recorded["generated"]))
        error = float(np.abs(case.logits - logits[f"{name}.logits"]).max())
        print(f"{name}: largest logit error {error:.2e}")
        if case.generated != recorded["generated"]:
            sys.exit(f"{name}: mlx-vlm generates {case.generated}, not {recorded['generated']}.")
        if not error <= CHECK_TOLERANCE:
            sys.exit(
                f"{name}: the error is over {CHECK_TOLERANCE}. Install the versions in requirements.txt."
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint or a weights folder")
    parser.add_argument(
        "--recording", type=Path, default=FIXTURE, help="default: the tiny checkpoint's fixture"
    )
    parser.add_argument("--check", action="store_true", help="compare with the recording and write nothing")
    parser.add_argument("--prompts", type=int, nargs="+", default=PROMPT_LENGTHS, help="the prompts' lengths")
    parser.add_argument("--tokens", type=int, default=GENERATED_TOKENS, help="how many follow each prompt")
    args = parser.parse_args()
    if not (args.checkpoint / "model.safetensors").is_file():
        parser.error(f"{args.checkpoint} has no model.safetensors. Write a checkpoint with `mlxfast synth`.")
    mx.set_default_device(mx.cpu)
    if args.check:
        check(args.checkpoint, args.recording)
    else:
        record(args.checkpoint, args.recording, args.prompts, args.tokens)


if __name__ == "__main__":
    main()
