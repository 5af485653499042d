"""Record how MLX quantises one small matrix, and what it decodes the result to.

python tools/reference/record_mlx_affine.py
"""

import argparse
from pathlib import Path

import mlx.core as mx
import numpy as np

FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/mlx-affine.safetensors"
# Bits, group size, and the type of the scales and biases.
FORMS = (
    (4, 64, "float32"),
    (8, 64, "float32"),
    (4, 64, "bfloat16"),
    (8, 64, "float16"),
    (4, 128, "float16"),
    (8, 128, "bfloat16"),
)


def sample_matrix() -> mx.array:
    """Ordinary rows, then groups of one sign, an outlier, zeros and a constant."""
    rows = np.random.default_rng(1).normal(0, 0.02, (6, 256))
    rows[3, :128] += 0.5
    rows[3, 128:] -= 0.5
    rows[4, 70] = -3
    rows[5, :64] = 0
    rows[5, 64:128] = 0.25
    return mx.array(rows.astype(np.float32)).astype(mx.bfloat16)


def main() -> None:
    argparse.ArgumentParser(description=f"{__doc__.splitlines()[0]} Overwrites {FIXTURE}.").parse_args()
    source = sample_matrix()
    tensors = {"source": source}
    for bits, group, dtype in FORMS:
        weight, scales, biases = mx.quantize(source.astype(getattr(mx, dtype)), group, bits)
        values = mx.dequantize(weight, scales.astype(mx.float32), biases.astype(mx.float32), group, bits)
        parts = {"weight": weight, "scales": scales, "biases": biases, "values": values}
        tensors |= {f"{bits}.{group}.{dtype}.{name}": array for name, array in parts.items()}
    mx.save_safetensors(str(FIXTURE), tensors, {"mlx": mx.__version__})


if __name__ == "__main__":
    main()
