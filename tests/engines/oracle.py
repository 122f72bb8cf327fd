"""Each packed matrix of a checkpoint, as the layers of autoawq or auto-gptq compute with it.

    python -I oracle.py CHECKPOINT RESULT.pt

Their model loaders do not know these families, so each layer is built from the config and given its tensors.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def awq_layer(config, columns, rows):
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM

    parsed = AwqConfig.from_dict(AwqConfig.from_transformers_dict(AwqConfig, config))
    return WQLinear_GEMM(parsed.w_bit, parsed.q_group_size, columns, rows, False, "cpu")


def gptq_layer(config, columns, rows):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    return QuantLinear(config["bits"], config["group_size"], columns, rows, False)


@torch.no_grad()
def main(checkpoint, result):
    config = json.loads((Path(checkpoint) / "config.json").read_text())["quantization_config"]
    tensors = {name: t for file in Path(checkpoint).glob("*.safetensors") for name, t in load_file(file).items()}
    weights = {}
    for module in [name.removesuffix("qweight") for name in tensors if name.endswith(".qweight")]:
        parts = {name.removeprefix(module): tensor for name, tensor in tensors.items() if name.startswith(module)}
        groups, rows = parts["scales"].shape
        columns = groups * config["group_size"]
        layer = {"awq": awq_layer, "gptq": gptq_layer}[config["quant_method"]](config, columns, rows)
        dtypes = [{name: tensor.dtype for name, tensor in each.items()} for each in (parts, layer.state_dict())]
        assert dtypes[0] == dtypes[1], dtypes  # loading checks names and shapes, but casts in silence
        layer.load_state_dict(parts)
        weights[f"{module}weight"] = layer(torch.eye(columns, dtype=torch.float16)[None])[0].T.float()
    torch.save(weights, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
