"""What a config's `quantization_config` must look like, and what it quantizes beside the weights."""

import hashlib
import json
import re
from typing import Annotated, Any

from moequant.errors import MoequantError
from moequant.system.validation import Positive, Text, by_name, json_object, list_of, validate, whole_number

_Bits = Annotated[int, *whole_number(1, 32)]
_GROUP_SIZE = Annotated[int, *whole_number(-1, (1 << 31) - 1)] | None, None
_NAME, _NAMES, _BLOCK = (Text | None, None), (list[Text] | None, None), (list[Positive] | None, None)
_WEIGHTS = json_object(
    num_bits=_Bits,
    type=(Text, None),
    symmetric=(bool, None),
    strategy=_NAME,
    group_size=_GROUP_SIZE,
    block_structure=_BLOCK,
)
_GROUP = json_object(targets=list[Text], format=_NAME, weights=(_WEIGHTS | None, None))
_TRANSFORM = json_object(apply=list_of(json_object(location=Text)))
_BY_METHOD = {
    "compressed-tensors": json_object(
        format=_NAME,
        config_groups=(by_name(_GROUP) | None, None),
        ignore=_NAMES,
        sparsity_config=(json_object() | None, None),
        transform_config=(json_object(config_groups=(by_name(_TRANSFORM), None)) | None, None),
    ),
    "awq": json_object(bits=_Bits, group_size=_GROUP_SIZE, modules_to_not_convert=_NAMES),
    "gptq": json_object(
        bits=_Bits,
        group_size=_GROUP_SIZE,
        modules_in_block_to_quantize=(list[list[Text]] | None, None),
        dynamic=(by_name(json_object()) | None, None),
    ),
    **dict.fromkeys(("fp8", "fbgemm_fp8"), json_object(weight_block_size=_BLOCK)),
}


def require_well_formed(quantization: Any, model: str) -> None:
    if not isinstance(quantization, dict):
        raise MoequantError(f"the quantization_config of {model} must be a JSON object")
    try:
        method = validate(json_object(quant_method=_NAME), quantization).quant_method
        validate(_BY_METHOD.get(method, Any), quantization)
        for pattern in _patterns(quantization):
            re.compile(pattern)
        if any(len(block) != 2 for block in block_shapes(quantization)):
            raise MoequantError("a block must have two sides")
    except (MoequantError, re.error) as error:
        raise MoequantError(f"the quantization_config of {model} is not valid: {error}") from error


def config_groups(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of a compressed-tensors config. No other method has any."""
    is_grouped = quantization.get("quant_method") == "compressed-tensors"
    return list((quantization.get("config_groups") or {}).values()) if is_grouped else []


def quantization_hash(quantization: dict[str, Any] | None) -> str:
    """The same however the JSON is laid out, but for the order of the groups, which engines go by."""
    order = list((quantization or {}).get("config_groups") or ())
    return hashlib.sha256(json.dumps([quantization or None, order], sort_keys=True).encode()).hexdigest()


def block_shapes(quantization: dict[str, Any]) -> list[list[int]]:
    """Each [rows, columns] of weights that are said to share a scale."""
    if quantization.get("quant_method") in ("fp8", "fbgemm_fp8"):
        shapes = [quantization.get("weight_block_size")]
    else:
        shapes = [(group.get("weights") or {}).get("block_structure") for group in config_groups(quantization)]
    return [shape for shape in shapes if shape]


def needs_more_than_weights(quantization: dict[str, Any]) -> str | None:
    """Why decoded weights in the plain model would compute something else altogether, if they would."""
    transforms = (quantization.get("transform_config") or {}).get("config_groups", {}).values()
    if any(not step["location"].startswith("weight_") for each in transforms for step in each["apply"]):
        return "it needs run-time transforms, which moequant does not run"
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "its weights are stored sparse"
    return None


def quantized_at_run_time(quantization: dict[str, Any]) -> list[str]:
    """What an engine rounds as it serves the model, and moequant does not: "activations", "KV cache"."""
    groups = config_groups(quantization)
    activations = quantization.get("quant_method") in ("fp8", "fbgemm_fp8") or any(
        group.get("input_activations") or group.get("output_activations") for group in groups
    )
    return ["activations"] * activations + ["KV cache"] * bool(quantization.get("kv_cache_scheme"))


def _patterns(quantization: dict[str, Any]) -> list[str]:
    if quantization.get("quant_method") == "gptq":
        return [rule.removeprefix("-:").removeprefix("+:") for rule in quantization.get("dynamic") or ()]
    groups = config_groups(quantization)
    names = [name for group in groups for name in group["targets"]]
    names += (groups and quantization.get("ignore")) or []
    return [name[3:] for name in names if name.startswith("re:")]
