"""A checkpoint of any shape with random weights, and random tokens to calibrate it on."""

import copy
import json
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save_file

from moequant.checkpoint.tensor_files import INDEX
from moequant.data.windows import DEFAULT_SEQ_LEN
from moequant.models.architecture import Architecture
from moequant.models.source import EMBEDDING
from moequant.models.stored import disk_name, expert_modules
from moequant.planning.plan import token_budget

_SHARD_ELEMENTS = 1 << 29
_OUTPUT_PROJECTIONS = 4


def write_random_model(folder, config, samples=None, device="cpu"):
    """Returns the options that calibrate it."""
    architecture = Architecture(config.to_dict())
    write_random_weights(folder, architecture, device)
    return random_calibration(folder.with_name(f"{folder.name}-ids.jsonl"), architecture, samples)


def write_random_weights(folder, architecture, device):
    """They are drawn on `device` a shard at a time, so the model need not fit in memory. The config comes last."""
    config = copy.deepcopy(architecture.config)
    config.dtype = torch.bfloat16
    folder.mkdir(parents=True, exist_ok=True)

    def write_shard(number, shapes):
        generator = torch.Generator(device).manual_seed(number)
        weights = {name: _random_weight(name, shape, config.initializer_range, generator) for name, shape in shapes}
        save_file(weights, folder / (file := f"model-{number + 1:05d}.safetensors"), {"format": "pt"})
        return dict.fromkeys(weights, file)

    shards = list(_shards(_shapes_on_disk(architecture)))
    with ThreadPoolExecutor(_OUTPUT_PROJECTIONS) as pool:
        files = dict(ChainMap(*pool.map(write_shard, range(len(shards)), shards)))
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)


def random_calibration(file, architecture, samples=None):
    """The options of `quantize` for random tokens: by default as many as a trained model of that shape gets."""
    shape = samples or token_budget(architecture) // DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN
    rows = torch.randint(architecture.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    file.write_text("\n".join(json.dumps({"input_ids": row}) for row in rows.tolist()))
    return {"data": file, "samples": len(rows), "seq_len": DEFAULT_SEQ_LEN}


def _shapes_on_disk(architecture):
    """Names and shapes, with the experts one by one as models are published."""
    non_layer = {
        name: w for name, w in architecture.skeleton.state_dict().items() if not name.startswith("model.layers.")
    }
    if architecture.config.tie_word_embeddings:
        del non_layer["lm_head.weight"]
    yield from ((name, weight.shape) for name, weight in non_layer.items())
    inward = architecture.expert_width, architecture.hidden_size
    for index, layer in enumerate(architecture.layers):
        shapes = {
            disk_name(architecture, name): weight.shape
            for name, weight in layer.state_dict().items()
            if name not in (architecture.gate_up, architecture.down)
        }
        for expert in range(architecture.num_experts) if index in architecture.moe_layers else ():
            names = (f"{module}.weight" for module in expert_modules(architecture, expert))
            shapes |= dict(zip(names, (inward, inward, inward[::-1]), strict=True))
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in shapes.items())


def _shards(shapes):
    shard, elements = [], 0
    for name, shape in shapes:
        if elements > _SHARD_ELEMENTS:
            yield shard
            shard, elements = [], 0
        shard.append((name, shape))
        elements += torch.Size(shape).numel()
    yield shard


def _random_weight(name, shape, deviation, generator):
    if len(shape) == 1:
        return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, dtype=torch.bfloat16)
    weight = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    # A large embedding keeps the tokens apart, so that they reach every expert.
    return weight.normal_(std=1.0 if name == EMBEDDING else deviation, generator=generator).cpu()
