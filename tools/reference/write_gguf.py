"""Convert an MLX checkpoint, its vision tower or a drafter to GGUF with PyPI's gguf, to test mlxfast's reader.

python tools/reference/write_gguf.py model CHECKPOINT OUTPUT.gguf --type PTQ1_0 [--mtp HEAD --matrices Q8_0]
python tools/reference/write_gguf.py model CHECKPOINT OUTPUT.q27 --type T3_G128
python tools/reference/write_gguf.py dflash DRAFTER OUTPUT.gguf --matrices Q8_0
python tools/reference/write_gguf.py mmproj CHECKPOINT OUTPUT.gguf

With --twin DIR, the drafter is also saved as F32 safetensors, holding what gguf decodes from the output. gguf
cannot encode the K types, so their blocks are random bits at the matrix's scale.
"""

import argparse
import json
import math
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import mlx.core as mx
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

import q27_format
from write_tq2_gguf import Config, describe_layers, describe_model

Type = gguf.GGMLQuantizationType
GROUP = 128
SEED_KEY = "mlxfast.synthetic_seed"
# The ids, and the bytes of a group of 128. This release of gguf knows none of them.
# Q2_0_g128 is PQ2_0 under the id that it had at first, as in the first generation's -Q2_0.gguf files.
TERNARY = {"Q2_0": (42, 36), "PQ2_0": (142, 34), "PTQ1_0": (143, 28), "Q2_0_g128": (42, 34)}
# Where the F16 scales of a block lie, counted in halves, and ratios of them that centre random weights on zero.
K_SCALES = {
    Type.Q2_K: {-2: 1, -1: 1.5},
    Type.Q3_K: {-1: 1},
    Type.Q4_K: {0: 1, 1: 7.5},
    Type.Q5_K: {0: 1, 1: 15.5},
    Type.Q6_K: {-1: 1},
}
# Into the names that gguf's tables take, or straight to GGUF's where they have none.
MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
DFLASH_NAMES = {
    r"^fc\.": "fc.",
    r"^hidden_norm": "enc.output_norm",
    r"^candidate_selector\.(hidden|predecessor|successor)_.*": r"selector_\1.weight",
    r"^layers\.(\d+)\.attention_conv\.base_kernel": r"blk.\1.attn_conv_base",
    r"^layers\.(\d+)\.attention_conv\.kernel_projection": r"blk.\1.attn_conv_proj",
    r"^layers\.(\d+)\.mlp_conv\.base_kernel": r"blk.\1.ffn_conv_base",
    r"^layers\.(\d+)\.mlp_conv\.kernel_projection": r"blk.\1.ffn_conv_proj",
}
MERGER_NAMES = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: int
    size: int
    data: Callable[[], np.ndarray]


class Module(NamedTuple):
    """A ternary matrix in GGUF's row order: bytes of four codes each, and F16 scales."""

    name: str
    shape: tuple[int, int]
    read: Callable[[], tuple[np.ndarray, np.ndarray]]


def read_json(path: Path) -> Config:
    return json.loads(path.read_text())


def architecture_of(config: Config) -> gguf.MODEL_ARCH:
    return gguf.MODEL_ARCH.QWEN3 if config["model_type"] == "qwen3" else gguf.MODEL_ARCH.QWEN35


def name_in(architecture: gguf.MODEL_ARCH, blocks: int) -> Callable[[str], str]:
    names = gguf.get_tensor_name_map(architecture, blocks)
    return lambda name: (
        names.get_name(name, (".weight", ".bias")) or sys.exit(f"gguf has no name for {name}.")
    )


def encode(name: str, values: np.ndarray, kind: Type) -> Tensor:
    if kind in K_SCALES:
        shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
        data = np.random.default_rng(values.size).integers(256, size=shape, dtype=np.uint8)
        halves = data.view(np.float16).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1] // 2)
        places, ratios = map(list, zip(*K_SCALES[kind].items(), strict=True))
        scales = np.random.default_rng(1).uniform(0.5, 1.5, (len(halves), 1)) * ratios
        halves[:, places] = scales
        halves[:, places] = scales * values.std() / gguf.dequantize(data, kind).std()
    else:
        data = gguf.quantize(values, kind)
    return Tensor(name, values.shape, kind, data.nbytes, lambda: data)


def write(writer: gguf.GGUFWriter, source: Path, tensors: list[Tensor]) -> None:
    with safe_open(source / "model.safetensors", "np") as file:
        if seed := (file.metadata() or {}).get(SEED_KEY):
            writer.add_string(SEED_KEY, seed)
    for name, shape, kind, size, _ in tensors:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(np.ascontiguousarray(tensor.data()))
    writer.close()


def tiled(name: str, rows: np.ndarray, config: Config) -> np.ndarray:
    """Value heads from [key head, repeat] to [repeat, key head]."""
    if not re.search(r"linear_attn\.(in_proj|conv1d|A_log|dt_bias)", name):
        return rows
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    start = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    moved = rows[start:].reshape(keys, values // keys, -1).swapaxes(0, 1)
    return np.concatenate([rows[:start], moved.reshape(rows[start:].shape)])


def unpacked(codes: np.ndarray) -> np.ndarray:
    return (codes[..., None] >> np.array([0, 2, 4, 6], np.uint8) & 3).reshape(-1, GROUP)


def base_three(digits: np.ndarray) -> np.ndarray:
    """[groups, up to 5 digits, bytes] as fractions of 256, rounded up."""
    number = sum(digits[:, n].astype(np.uint16) * 3 ** (4 - n) for n in range(digits.shape[1]))
    return ((number * 256 + 242) // 243).astype(np.uint8)


def ternary_blocks(module: Module, kind: str) -> np.ndarray:
    codes, scales = module.read()
    scale = scales.reshape(-1, 1).view(np.uint8)
    if kind in ("PQ2_0", "Q2_0_g128"):
        return np.hstack([scale, codes.reshape(-1, 32)])
    if kind == "Q2_0":
        return np.hstack([scale.repeat(2, axis=0), codes.reshape(-1, 16)])
    parts = zip(np.hsplit(unpacked(codes), [80, 120]), [16, 8, 2], strict=True)
    return np.hstack([*(base_three(part.reshape(len(part), -1, width)) for part, width in parts), scale])


def target(checkpoint: Path, config: Config) -> Iterator[Module | tuple[str, np.ndarray]]:
    file = safe_open(checkpoint / "model.safetensors", "np")
    rename = name_in(architecture_of(config), config["num_hidden_layers"])

    def rows(name: str) -> np.ndarray:
        return tiled(name, file.get_tensor(name), config)

    def module(stem: str) -> tuple[np.ndarray, np.ndarray]:
        return rows(f"{stem}.weight").view(np.uint8), rows(f"{stem}.scales")

    for name in file.offset_keys():
        if name.startswith("vision_tower.") or name.endswith((".scales", ".biases", ".signs")):
            continue
        stored = rename(name.removeprefix("language_model.").replace("dt_bias", "dt_proj.bias"))
        if file.get_slice(name).get_dtype() == "U32":
            outputs, words = file.get_slice(name).get_shape()
            yield Module(stored, (outputs, 16 * words), partial(module, name.removesuffix(".weight")))
        elif name.endswith("A_log"):
            yield stored, -np.exp(rows(name).astype(np.float64)).astype(np.float32)
        else:
            yield stored, rows(name).squeeze().astype(np.float32)


def drafter_values(folder: Path) -> dict[str, np.ndarray]:
    arrays = mx.load(str(folder / "model.safetensors"))
    values = {}
    for name, array in arrays.items():
        stem = name.removesuffix(".weight")
        if name.endswith((".scales", ".biases")):
            continue
        if f"{stem}.scales" in arrays:
            terms = [arrays[f"{stem}.{term}"].astype(mx.float32) for term in ("scales", "biases")]
            array = mx.dequantize(array, *terms, group_size=64, bits=4)
        values[name] = np.array(array.astype(mx.float32))
    return values


def drafter(folder: Path, rename: Callable[[str], str], arguments: argparse.Namespace) -> list[Tensor]:
    tensors = {
        name: encode(rename(name), values, Type[arguments.matrices] if is_matrix(values) else Type.F32)
        for name, values in drafter_values(folder).items()
    }
    if arguments.twin:
        arguments.twin.mkdir(parents=True)
        shutil.copy(folder / "config.json", arguments.twin)
        decoded = {name: gguf.dequantize(tensor.data(), tensor.kind) for name, tensor in tensors.items()}
        save_file(decoded, arguments.twin / "model.safetensors")
    return list(tensors.values())


def is_matrix(values: np.ndarray) -> bool:
    return values.ndim == 2 and values.shape[1] % 32 == 0


def head_name(block: int) -> Callable[[str], str]:
    # This release of gguf has the names of a head's own tensors only under other architectures.
    layer, own = (name_in(arch, block + 1) for arch in (gguf.MODEL_ARCH.QWEN35, gguf.MODEL_ARCH.GLM4_MOE))

    def name_of(name: str) -> str:
        stem = name.removeprefix("layers.0.").removesuffix(".weight")
        rename = own if stem in MTP_NAMES else layer
        return rename(f"model.layers.{block}.{MTP_NAMES.get(stem, stem)}.weight")

    return name_of


def add_rotation(writer: gguf.GGUFWriter, checkpoint: Path, blocks: int) -> None:
    rename = name_in(gguf.MODEL_ARCH.QWEN35, blocks)
    manifest = read_json(checkpoint / "hadamard.json")
    # A checkpoint may mark a tied head with either version, and a GGUF only with 2.
    manifest["prism.hadamard.version"] = 2 if manifest.get("prism.hadamard.tied_output") else 1
    for key, value in manifest.items():
        if key.endswith((".version", ".block_size")):
            # llama.cpp refuses any other type.
            writer.add_uint32(key, value)
            continue
        if key.endswith("weight_names"):
            value = [rename(name.removeprefix("language_model.")) for name in value]
        elif isinstance(value, list):
            value = [int(number) for number in value]
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def describe_first_generation(writer: gguf.GGUFWriter, config: Config) -> None:
    rope = {"rope_parameters": {"rope_theta": config["rope_theta"]}}
    describe_layers(writer, config | rope, config["num_hidden_layers"])
    if scaling := config.get("rope_scaling"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])


def add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path, vocab: int, splitter: str) -> None:
    definition = read_json(checkpoint / "tokenizer.json")
    entries = {number: (text, gguf.TokenType.NORMAL) for text, number in definition["model"]["vocab"].items()}
    for token in definition["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        entries[token["id"]] = (token["content"], kind)
    rows = [entries.get(number, (f"[PAD{number}]", gguf.TokenType.UNUSED)) for number in range(vocab)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([int(kind) for _, kind in rows])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)


def write_model(arguments: argparse.Namespace) -> None:
    checkpoint = arguments.source
    config = read_json(checkpoint / "config.json")
    config = config.get("text_config", config)
    layers, architecture = config["num_hidden_layers"], architecture_of(config)
    writer = gguf.GGUFWriter(arguments.output, gguf.MODEL_ARCH_NAMES[architecture])
    if architecture == gguf.MODEL_ARCH.QWEN3:
        describe_first_generation(writer, config)
        add_tokenizer(writer, checkpoint, config["vocab_size"], "qwen2")
    else:
        describe_model(writer, config, mtp_heads=int(arguments.mtp is not None))
        add_rotation(writer, checkpoint, layers)
        add_tokenizer(writer, checkpoint, config["vocab_size"], "qwen35")
    if arguments.type in q27_format.TERNARY:
        keys = {key: entry.value for key, entry in writer.kv_data[0].items()}
        head = drafter_values(arguments.mtp).items() if arguments.mtp else []
        entries = [q27_format.plain(head_name(layers)(name), values) for name, values in head]
        for item in target(checkpoint, config):
            if isinstance(item, Module):
                codes, scales = item.read()
                entries.append(q27_format.ternary(item.name, unpacked(codes), scales, arguments.type))
            else:
                entries.append(q27_format.plain(*item))
        q27_format.write(arguments.output, keys, entries)
        return

    kind, size = TERNARY[arguments.type]
    tensors = drafter(arguments.mtp, head_name(layers), arguments) if arguments.mtp else []
    for item in target(checkpoint, config):
        if isinstance(item, Module):
            blocks = partial(ternary_blocks, item, arguments.type)
            tensors.append(Tensor(item.name, item.shape, kind, math.prod(item.shape) // GROUP * size, blocks))
        else:
            # The published files have the delta net's two small matrices in BF16.
            exact = is_matrix(item[1]) and not (item[1].view(np.uint32) & 0xFFFF).any()
            tensors.append(encode(*item, Type.BF16 if exact else Type.F32))
    write(writer, checkpoint, tensors)


def write_dflash(arguments: argparse.Namespace) -> None:
    config = read_json(arguments.source / "config.json")
    block, layers = config["dflash_config"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(arguments.output, "dflash")
    describe_layers(writer, config, layers)
    writer.add_causal_attention(False)
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    if (rope := config["rope_parameters"])["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    for key in ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"):
        writer.add_uint32(f"dflash.{key}", block[key])
    writer.add_array("dflash.target_layers", [layer + 1 for layer in block["target_layer_ids"]])
    writer.add_mask_token_id(block["mask_token_id"])
    rename = name_in(gguf.MODEL_ARCH.QWEN3, layers)

    def name_of(name: str) -> str:
        own = [re.sub(pattern, new, name) for pattern, new in DFLASH_NAMES.items() if re.match(pattern, name)]
        return own[0] if own else rename(f"model.{name}")

    write(writer, arguments.source, drafter(arguments.source, name_of, arguments))


def write_mmproj(arguments: argparse.Namespace) -> None:
    config = read_json(arguments.source / "config.json")["vision_config"]
    writer = gguf.GGUFWriter(arguments.output, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.QWEN3VL)
    writer.add_vision_use_gelu(True)
    writer.add_vision_block_count(config["depth"])
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config["intermediate_size"])
    writer.add_vision_projection_dim(config["out_hidden_size"])
    writer.add_vision_head_count(config["num_heads"])
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_image_size(math.isqrt(config["num_position_embeddings"]) * config["patch_size"])
    writer.add_vision_spatial_merge_size(config["spatial_merge_size"])
    writer.add_vision_is_deepstack_layers([False] * config["depth"])
    rename = name_in(gguf.MODEL_ARCH.MMPROJ, config["depth"])
    file = safe_open(arguments.source / "model.safetensors", "np")
    tensors = []
    for name in (name for name in file.offset_keys() if name.startswith("vision_tower.")):
        values = file.get_tensor(name).astype(np.float32)
        stem, suffix = name.removeprefix("vision_tower.").rsplit(".", 1)
        stored = (
            f"{MERGER_NAMES[stem]}.{suffix}" if stem in MERGER_NAMES else rename(f"visual.{stem}.{suffix}")
        )
        if values.ndim == 5:
            # MLX has channels last. PyTorch, from which llama.cpp cuts one tensor for each frame, has them second.
            frames = values.transpose(0, 4, 1, 2, 3)
            tensors += [encode(stored + end, frames[:, :, t], Type.F16) for t, end in enumerate(["", ".1"])]
        else:
            tensors.append(
                encode(stored, values, Type[arguments.matrices] if is_matrix(values) else Type.F32)
            )
    write(writer, arguments.source, tensors)


def main() -> None:
    writers = {"model": write_model, "dflash": write_dflash, "mmproj": write_mmproj}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=writers)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", choices=[*TERNARY, *q27_format.TERNARY], default="PQ2_0")
    parser.add_argument("--mtp", type=Path, help="the folder of an MTP head to append")
    parser.add_argument("--matrices", default="F16", help="the type of a drafter's or a tower's matrices")
    parser.add_argument("--twin", type=Path, help="a folder for the drafter as F32 safetensors")
    arguments = parser.parse_args()
    writers[arguments.what](arguments)


if __name__ == "__main__":
    main()
