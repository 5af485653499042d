"""Measure what int8 prefill with folded scales costs a trained model.

    python tools/reference/simulate_folded_scales.py TEXT

No trained ternary model is small enough, so a dense one stands in. Its matmuls run in a rotated basis, with
the two roundings of cuda/matmul_folded.cu: a token's activations to int8 under one scale, and each group's
scale to a whole number of 127ths of its row's largest. Needs requirements-torch.txt.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

LEVELS = 127
# The stand-in's widths, 576 and 1,536, are multiples of these. Blocks of a row may differ in energy.
GROUP = 64
BLOCKS = 3


class FoldedLinear(nn.Module):
    """A linear layer behind a random block rotation, which rounds only once `fold` has been called."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        block = weight.shape[1] // BLOCKS
        self.rotation = torch.linalg.qr(torch.randn(block, block))[0]
        self.weight = self.rotate(weight)
        self.errors: Tensor | None = None

    def rotate(self, x: Tensor) -> Tensor:
        return (x.unflatten(-1, (BLOCKS, -1)) @ self.rotation).flatten(-2)

    def fold(self, spread: float | None) -> None:
        """Round each group's own mean magnitude, or else scales drawn over the whole of `spread`.

        A drawn scale is rounded as if it were small, but its group keeps its full weight in the sum. That
        overstates the loss.
        """
        scales = self.weight.unflatten(1, (-1, GROUP)).abs().mean(2)
        shares = (
            scales / scales.amax(1, keepdim=True) if spread is None else spread ** -torch.rand_like(scales)
        )
        self.errors = (LEVELS * shares).round() / (LEVELS * shares)

    def forward(self, x: Tensor) -> Tensor:
        x = self.rotate(x)
        if self.errors is None:
            return x @ self.weight.T
        step = x.abs().amax(-1, keepdim=True) / LEVELS
        return ((x / step).round() * step) @ (self.weight * self.errors.repeat_interleave(GROUP, 1)).T


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--spreads", type=float, nargs="*", default=[1, 4, 6, 8, 16])
    args = parser.parse_args()

    torch.manual_seed(1)
    encoded = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), return_tensors="pt")
    tokens = encoded.input_ids[:, : args.tokens]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for name, module in list(model.model.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.set_submodule(name, FoldedLinear(module.weight))

    def predict() -> tuple[Tensor, float]:
        logs = model(tokens).logits[0, :-1].log_softmax(-1)
        return logs, nn.functional.nll_loss(logs, tokens[0, 1:]).exp().item()

    wanted, baseline = predict()
    print(f"{tokens.shape[1]} tokens, perplexity {baseline:.3f}")
    for spread in [None, *args.spreads]:
        for module in model.modules():
            if isinstance(module, FoldedLinear):
                module.fold(spread)
        got, perplexity = predict()
        kl = nn.functional.kl_div(got, wanted, reduction="batchmean", log_target=True).item()
        label = "the model's own" if spread is None else f"{spread:g}"
        print(f"spread {label}: mean KL {kl:.1e}, perplexity {perplexity / baseline - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
