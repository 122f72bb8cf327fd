"""Checkpoints as other tools write them, by the compressed-tensors package's own code.

    python -I other_tool.py SOURCE RESULTS

RESULTS/KIND gets a checkpoint for each kind that this release of the package can write, and in `dequantized.pt` the
matrices that the package reads back from it.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

PROJECTIONS = ["re:.*_proj$"]


def scheme(format, targets=PROJECTIONS, **weights):
    return QuantizationScheme(targets=targets, weights=QuantizationArgs(**weights), format=format)


def preset(format, name):
    return preset_name_to_scheme(name, PROJECTIONS).model_copy(update={"format": format})


def packed(targets=PROJECTIONS, **changes):
    return scheme("pack-quantized", targets, **{"num_bits": 4, "strategy": "group", "group_size": 32} | changes)


def kinds():
    yield "symmetric", [packed(["Linear"])]
    yield "asymmetric", [packed(symmetric=False)]
    yield "per-channel", [packed(strategy="channel", group_size=None, num_bits=8)]
    yield "asymmetric-per-channel", [packed(strategy="channel", group_size=None, num_bits=8, symmetric=False)]
    yield "per-tensor", [packed(strategy="tensor", group_size=None, symmetric=False)]
    for bits in (2, 3, 5, 6, 7):
        yield f"{bits}-bit", [packed(num_bits=bits, symmetric=bits % 2 == 0)]
    yield "experts-differ", [packed([r"re:.*experts\.3\.up_proj$"], num_bits=8), packed()]
    yield "int-quantized", [scheme("int-quantized", num_bits=8, strategy="channel", symmetric=False)]
    yield "fp8", [scheme("float-quantized", type="float", strategy="channel")]
    yield "fp8-groups", [scheme("float-quantized", type="float", strategy="group", group_size=32)]
    blocks = scheme(
        "float-quantized", ["re:.*self_attn.*_proj$"], type="float", strategy="block", block_structure=[32, 64]
    )
    yield "fp8-and-int4", [blocks, packed()]
    yield "nvfp4", [preset("nvfp4-pack-quantized", "NVFP4A16")]
    yield "mxfp4", [preset("mxfp4-pack-quantized", "MXFP4A16")]
    yield "W8A8", [preset("int-quantized", "W8A8")]
    yield "FP8_DYNAMIC", [preset("float-quantized", "FP8_DYNAMIC")]
    if "g_idx" in Path(sys.modules[QuantizationArgs.__module__].__file__).read_text():  # later releases dropped it
        yield "act-order", [packed(actorder="group", symmetric=False)]


def with_scales(weight, settings):
    """A module's tensors as calibration leaves them."""
    state, (rows, columns) = {"weight": weight}, weight.shape
    if settings.actorder == "group":
        order = torch.randperm(columns)
        state["weight_g_idx"], weight = (order.argsort() // settings.group_size).int(), weight[:, order]
    height, width = settings.block_structure or (1, settings.group_size or columns)
    blocks = weight.view(rows // height, height, -1, width).transpose(1, 2).flatten(2)
    low, high = (weight.flatten()[None] if settings.strategy == "tensor" else blocks).aminmax(dim=-1)
    if settings.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(low, high, settings, state.get("weight_global_scale"))
    return state | {"weight_scale": scales.to(weight.dtype), "weight_zero_point": zeros}


def write(source, folder, schemes):
    shutil.copytree(source, folder)
    tensors, dequantized = load_file(source / "model.safetensors"), {}
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        own = next(each for each in schemes if each.targets == ["Linear"] or re.match(each.targets[0][3:], module))
        compressor = BaseCompressor.get_value_from_registry(own.format)
        parts = compressor.compress(with_scales(tensors.pop(f"{module}.weight"), own.weights), own)
        tensors |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
        dequantized[f"{module}.weight"] = compressor.decompress(parts, own)["weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    torch.save(dequantized, folder / "expanded.pt")
    formats = {each.format for each in schemes}
    quantization = QuantizationConfig(
        config_groups={f"group_{number}": each for number, each in enumerate(schemes)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head", "re:.*mlp.gate$"],
    )
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization.model_dump(mode="json")})
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    for kind, schemes in kinds():
        write(Path(sys.argv[1]), Path(sys.argv[2]) / kind, schemes)
