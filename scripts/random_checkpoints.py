"""Write a model of any shape with random weights, twice: in bf16 and packed. For timing, where no real one is at hand.

    python scripts/random_checkpoints.py Qwen3-30B-A3B --bf16 /dev/shm/bf16 --packed /tmp/w4

The bf16 weights are the packed ones dequantized, so the two compute the same. Embeddings outweigh what the layers add
and each router is drawn afresh, so tokens spread evenly over the experts. Other matrices repeat, to save the time of
drawing them; every copy has memory of its own once loaded.
"""

import argparse
import functools
import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from moequant.checkpoint.tensor_files import INDEX, TensorFiles
from moequant.formats.compressed_tensors import FORMAT
from moequant.formats.targets import Targets
from moequant.models.architecture import Architecture
from moequant.models.families import OUTPUT_PROJECTIONS
from moequant.models.stored import disk_name, expert_modules
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight

SHAPES = {
    "Qwen3-30B-A3B": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    }
}
SCHEME = IntegerScheme(4, 128)
DISTINCT = 7  # matrices of each shape


def write_checkpoints(config, folders):
    """`folders` maps each output to the bits of its experts and of its dense matrices: 16 or 4."""
    config = config | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    architecture = Architecture(config)
    layers = range(len(architecture.layers))
    shards = [f"model-{number + 1:05d}-of-{len(layers) + 1:05d}.safetensors" for number in range(len(layers) + 1)]

    def write(number):
        weights = dict(_layer(architecture, number - 1) if number else _non_layer(architecture))
        for folder, bits in folders.items():
            save_file(dict(_tensors(weights, *bits)), folder / shards[number], {"format": "pt"})

    for folder in folders:
        folder.mkdir(parents=True)
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        list(pool.map(write, range(len(shards))))
    for folder, (expert_bits, dense_bits) in folders.items():
        files = {name: entry.file for name, entry in TensorFiles(folder, shards).entries.items()}
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
        packing = {"quantization_config": _declaration(architecture, dense_bits)} if expert_bits == 4 else {}
        (folder / "config.json").write_text(json.dumps(config | packing, indent=2))


def _non_layer(architecture):
    for seed, (name, empty) in enumerate(architecture.skeleton.state_dict().items()):
        is_tied_head = name == "lm_head.weight" and architecture.config.tie_word_embeddings
        if not name.startswith("model.layers.") and not is_tied_head:
            yield name, _plain(name, empty.shape, seed)


def _layer(architecture, index):
    """Each weight by its name on disk: a tensor, or a matrix in both forms."""
    prefix, dense = f"model.layers.{index}.", architecture.dense_shapes(index)
    for name, empty in architecture.layers[index].state_dict().items():
        if name.removesuffix(".weight") in dense:
            writes = name.split(".")[-2] in OUTPUT_PROJECTIONS
            yield prefix + disk_name(architecture, name), _matrix(*empty.shape, writes, index % DISTINCT)
        elif name not in (architecture.gate_up, architecture.down):
            yield prefix + disk_name(architecture, name), _plain(name, empty.shape, index)
    width, hidden = architecture.expert_width, architecture.hidden_size
    for expert in range(architecture.num_experts if index in architecture.moe_layers else 0):
        for part, module in enumerate(expert_modules(architecture, expert)):
            shape = (hidden, width) if part == 2 else (width, hidden)
            yield f"{prefix}{module}.weight", _matrix(*shape, part == 2, (index + expert + part) % DISTINCT)


def _plain(name, shape, seed):
    if len(shape) == 1:
        return torch.full(shape, float("bias" not in name), dtype=torch.bfloat16)
    deviation = 1 if "embed_tokens" in name else shape[-1] ** -0.5
    return torch.empty(shape).normal_(std=deviation, generator=torch.Generator().manual_seed(seed)).bfloat16()


@functools.cache
def _matrix(rows, columns, writes_to_stream, seed):
    codes = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)).mul_(2.5).round_().clamp_(-7, 7)
    step = (0.05 if writes_to_stream else 1) / (2.5 * columns**0.5)
    scales = torch.full((rows, columns // SCHEME.group_size), step, dtype=torch.bfloat16)
    packed = PackedWeight.from_integers(codes, scales, SCHEME.bits)
    return packed, packed.dequantize()


def _tensors(weights, expert_bits, dense_bits):
    for name, weight in weights.items():
        if isinstance(weight, torch.Tensor):
            yield name, weight
        elif (expert_bits if re.search(r"\.experts\.\d", name) else dense_bits) == 16:
            yield name, weight[1].clone()  # safetensors refuses tensors that share memory
        else:
            for suffix, part in FORMAT.encode(weight[0]).items():
                yield name.removesuffix("weight") + suffix, part.clone()


def _declaration(architecture, dense_bits):
    dense = defaultdict(dict)
    for index in range(len(architecture.layers) if dense_bits == 4 else 0):
        for module in architecture.dense_shapes(index):
            dense[module][index] = SCHEME
    experts = dict.fromkeys(architecture.moe_layers, SCHEME)
    unnamed = dict.fromkeys(("expert_modules", "plain_modules", "plain_parts", "passthrough_parts"), ())
    return FORMAT.config(Targets(experts, dense, head=None, routers=[architecture.router], **unnamed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", help=f"{', '.join(SHAPES)}, or the path of a config.json")
    parser.add_argument("--layers", type=int, help="fewer than the shape has")
    parser.add_argument("--bf16", type=Path, help="a new folder for the bf16 checkpoint")
    parser.add_argument("--packed", type=Path, help="one for 4-bit experts, as `quantize` writes by default")
    parser.add_argument("--packed-dense", type=Path, help="one for 4-bit attention too, as with --dense-bits 4")
    options = parser.parse_args()
    config = SHAPES.get(options.shape) or json.loads(Path(options.shape).read_text())
    outputs = (options.bf16, (16, 16)), (options.packed, (4, 16)), (options.packed_dense, (4, 4))
    if not (folders := {folder: bits for folder, bits in outputs if folder}):
        parser.error("give --bf16, --packed or --packed-dense")
    write_checkpoints(config | ({"num_hidden_layers": options.layers} if options.layers else {}), folders)


if __name__ == "__main__":
    main()
