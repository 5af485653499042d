"""Compare the engine's logits with Hugging Face transformers in F32, at any model size.

    bun tools/dump-logits.ts CHECKPOINT DUMP
    python tools/reference/compare_transformers.py CHECKPOINT DUMP

The forward pass is transformers' own Qwen3_5ForCausalLM. At 27B its dense weights take 108 GB, so each
layer is dequantised and un-rotated just before it runs, and dropped after. Needs requirements-torch.txt.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

BLOCK = 1024
GROUP = 128
ROWS_AT_ONCE = 8192
MIN_AGREEMENT = 0.99
MAX_MEAN_KL = 1e-3


class DenseCheckpoint:
    """A checkpoint's tensors as an ordinary checkpoint of the architecture would hold them."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        self.device = device
        files = [safe_open(path, "pt") for path in directory.glob("*.safetensors")]
        self.files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        index = torch.arange(BLOCK, device=device)
        shared_bits = index[:, None] & index[None, :]
        parity = sum(shared_bits >> bit & 1 for bit in range(BLOCK.bit_length())) % 2
        self.hadamard = (1 - 2 * parity).double() / BLOCK**0.5

    def stored(self, name: str) -> Tensor:
        return self.files[name].get_tensor(name).to(self.device)

    def parameter(self, name: str) -> Tensor:
        module = "language_model." + name.removesuffix(".weight")
        if module + ".scales" in self.files:
            return self.unrotated(module)
        tensor = self.stored("language_model." + name)
        if module.endswith("conv1d"):
            return tensor.reshape(len(tensor), 1, -1)
        # transformers adds 1 to every norm's weight but the delta net's.
        adds_one = module.endswith("norm") and not module.endswith("linear_attn.norm")
        return tensor - 1 if adds_one else tensor

    def unrotated(self, module: str) -> Tensor:
        packed = self.stored(module + ".weight").view(torch.uint8)
        scales, biases, signs = (self.stored(f"{module}.{part}") for part in ("scales", "biases", "signs"))
        shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=self.device)
        dense = torch.empty(len(packed), len(signs), device=self.device)
        for first in range(0, len(packed), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            codes = (packed[rows, :, None] >> shifts & 3).reshape(*scales[rows].shape, GROUP).double()
            rotated = codes * scales[rows, :, None] + biases[rows, :, None]
            dense[rows] = (rotated.reshape(-1, BLOCK) @ self.hadamard).reshape(len(codes), -1) * signs
        return dense


def load_on_demand(module: nn.Module, path: str, checkpoint: DenseCheckpoint) -> None:
    def load(*_: object) -> None:
        state = {name: checkpoint.parameter(f"{path}.{name}") for name in module.state_dict()}
        module.load_state_dict(state, assign=True)

    def drop(*_: object) -> None:
        module.to("meta")

    module.register_forward_pre_hook(load)
    module.register_forward_hook(drop)


def reference_logits(directory: Path, tokens: list[int], device: torch.device) -> Tensor:
    text_config = json.loads((directory / "config.json").read_text())["text_config"]
    config = Qwen3_5TextConfig(**text_config | {"dtype": "float32"}, attn_implementation="eager")
    with torch.device("meta"):
        model = Qwen3_5ForCausalLM(config).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    checkpoint = DenseCheckpoint(directory, device)
    layers = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
    for path in ["model.embed_tokens", *layers, "model.norm", "lm_head"]:
        load_on_demand(model.get_submodule(path), path, checkpoint)
    return model(torch.tensor([tokens], device=device), use_cache=False).logits[0]


def compare(label: str, ours: Tensor, reference: Tensor) -> bool:
    agreement = (ours.argmax(-1) == reference.argmax(-1)).double().mean().item()
    log_ours, log_reference = ours.double().log_softmax(-1), reference.double().log_softmax(-1)
    mean_kl = (log_reference.exp() * (log_reference - log_ours)).sum(-1).mean().item()
    largest = (ours - reference).abs().max().item()
    print(f"{label:<14}{len(ours):>6}{agreement:>10.2%}{mean_kl:>11.2e}{largest:>15.4f}")
    return agreement >= MIN_AGREEMENT and mean_kl <= MAX_MEAN_KL


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="the model's folder")
    parser.add_argument("dump", type=Path, help="what tools/dump-logits.ts wrote for it")
    args = parser.parse_args()

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokens = json.loads((args.dump / "tokens.json").read_text())
    reference = reference_logits(args.checkpoint, tokens["prompt"] + tokens["generated"], device)
    print(f"transformers {transformers.__version__} on {device}, logit deviation {reference.std():.2f}")
    print(f"{'':<14}{'rows':>6}{'top-1':>10}{'mean KL':>11}{'largest error':>15}")
    prompt = len(tokens["prompt"])
    parts = {"prefill": slice(prompt), "decode": slice(prompt, None), "all": slice(None)}
    within = {}
    for precision in ("exact", "fast"):
        ours = torch.from_numpy(np.fromfile(args.dump / f"{precision}.f32", np.float32))
        ours = ours.reshape(reference.shape).to(device)
        for part, rows in parts.items():
            within[precision, part] = compare(f"{precision} {part}", ours[rows], reference[rows])
    if not within["exact", "all"]:
        print(f"`exact` must agree on {MIN_AGREEMENT:.0%} of rows with a mean KL of {MAX_MEAN_KL} at most.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
