"""Write random TQ2_0 weights in a checkpoint's sizes, so that llama.cpp can be timed beside mlxfast.

python tools/reference/write_tq2_gguf.py CHECKPOINT OUTPUT.gguf

Every matrix that is ternary in the checkpoint is TQ2_0 here, the embedding and the output head included. The file
has no tokenizer, so it serves llama-bench and nothing else.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

Config = dict[str, Any]

TERNARY = gguf.GGMLQuantizationType.TQ2_0
BLOCK_WEIGHTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[TERNARY]
# Every byte whose four 2-bit codes are each 0, 1 or 2.
CODE_BYTES = np.array([byte for byte in range(256) if byte & (byte >> 1) & 0x55 == 0], np.uint8)


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    ternary: bool = False
    # Of every entry. Without one they are random, and keep activations near unit size.
    value: float | None = None


def matrix(name: str, outputs: int, inputs: int) -> Tensor:
    if inputs % BLOCK_WEIGHTS:
        raise SystemExit(f"{name} has {inputs} inputs. TQ2_0 needs a multiple of {BLOCK_WEIGHTS}.")
    return Tensor(f"{name}.weight", (outputs, inputs), ternary=True)


def norm(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", (width,), value=1)


def attention(config: Config) -> Iterator[Tensor]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield matrix("attn_q", 2 * queries, hidden)
    yield matrix("attn_k", keys, hidden)
    yield matrix("attn_v", keys, hidden)
    yield matrix("attn_output", hidden, queries)
    yield norm("attn_q_norm", head)
    yield norm("attn_k_norm", head)


def delta_net(config: Config) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    yield matrix("attn_qkv", mixed, hidden)
    yield matrix("attn_gate", values, hidden)
    yield matrix("ssm_out", hidden, values)
    yield Tensor("ssm_conv1d.weight", (mixed, config["linear_conv_kernel_dim"]))
    yield Tensor("ssm_alpha.weight", (heads, hidden))
    yield Tensor("ssm_beta.weight", (heads, hidden))
    yield Tensor("ssm_a", (heads,), value=-0.1)
    yield Tensor("ssm_dt.bias", (heads,), value=0)
    yield norm("ssm_norm", config["linear_value_head_dim"])


def layer(config: Config, index: int) -> Iterator[Tensor]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield norm("attn_norm", hidden)
    yield from delta_net(config) if (index + 1) % config["full_attention_interval"] else attention(config)
    yield norm("post_attention_norm", hidden)
    yield matrix("ffn_gate", inner, hidden)
    yield matrix("ffn_up", inner, hidden)
    yield matrix("ffn_down", hidden, inner)


def tower(config: Config) -> Iterator[Tensor]:
    yield matrix("token_embd", config["vocab_size"], config["hidden_size"])
    for index in range(config["num_hidden_layers"]):
        for tensor in layer(config, index):
            yield tensor._replace(name=f"blk.{index}.{tensor.name}")
    yield norm("output_norm", config["hidden_size"])
    yield matrix("output", config["vocab_size"], config["hidden_size"])


def describe_layers(writer: gguf.GGUFWriter, config: Config, blocks: int) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(blocks)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])


def describe_model(writer: gguf.GGUFWriter, config: Config, mtp_heads: int = 0) -> None:
    rope = config["rope_parameters"]
    describe_layers(writer, config, config["num_hidden_layers"] + mtp_heads)
    if mtp_heads:
        writer.add_nextn_predict_layers(mtp_heads)
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def contents(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    if tensor.value is not None:
        return np.full(tensor.shape, tensor.value, np.float32)
    deviation = tensor.shape[-1] ** -0.5
    if not tensor.ternary:
        return random.normal(0, deviation, tensor.shape).astype(np.float32)
    shape = (math.prod(tensor.shape) // BLOCK_WEIGHTS, BLOCK_BYTES)
    blocks = CODE_BYTES[random.integers(len(CODE_BYTES), size=shape, dtype=np.uint8)]
    # Each block ends with its scale.
    blocks.view(np.float16)[:, -1] = deviation
    return blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="a directory with the model's config.json")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    config = json.loads((arguments.checkpoint / "config.json").read_text())["text_config"]
    tensors = list(tower(config))

    writer = gguf.GGUFWriter(arguments.output, "qwen35")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_TQ2_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    describe_model(writer, config)
    for name, shape, ternary, _ in tensors:
        kind = TERNARY if ternary else gguf.GGMLQuantizationType.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(1)
    for tensor in tensors:
        writer.write_tensor_data(contents(tensor, random))
    writer.close()


if __name__ == "__main__":
    main()
