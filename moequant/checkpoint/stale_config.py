"""What training and merging leave in a config although the weights beside it say otherwise."""

import copy
import re
from typing import Any

import torch

from moequant.checkpoint.tensor_files import TensorFiles
from moequant.formats.quantization_config import needs_more_than_weights

HEADS = ("lm_head.weight", "language_model.lm_head.weight")
PREFIXES = ("model.", "model.language_model.", "language_model.model.")  # of the language model, on disk
PLAIN_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# These only store weights otherwise, so plain ones are the model itself. BitNet's, say, are not.
_STORAGE_METHODS = (
    *(None, "bitsandbytes", "awq", "gptq", "auto-round", "compressed-tensors", "modelopt", "mxfp4"),
    *("eetq", "hqq", "quanto", "quark", "torchao"),
)
_QUANTIZED_PART = re.compile(r"weight[._]+(scale|packed|absmax|quant_)|[._](scales|qweight|SCB|W_q)$")


def is_leftover(quantization: dict[str, Any], tensors: TensorFiles) -> bool:
    """Whether a quantization_config describes weights that have since been saved plain, as after a QLoRA merge."""
    if quantization.get("quant_method") not in _STORAGE_METHODS or needs_more_than_weights(quantization):
        return False
    return not any(
        _QUANTIZED_PART.search(name) or (len(entry.shape) > 1 and entry.dtype not in PLAIN_DTYPES)
        for name, entry in tensors.entries.items()
    )


def has_own_head(tensors: TensorFiles) -> bool:
    """Whether a head is stored that differs from the embedding. transformers then leaves the two untied."""
    embeddings = [name for prefix in PREFIXES if (name := f"{prefix}embed_tokens.weight") in tensors]
    heads = [name for name in HEADS if name in tensors]
    if not embeddings or not heads:
        return False
    embedding = tensors[embeddings[0]]
    return not torch.equal(tensors[heads[0]].to(embedding.dtype), embedding)


def with_setting(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy with that key changed wherever it stands, or removed for a value of None."""
    config = copy.deepcopy(config)
    for level in (config, config.get("text_config") or {}):
        if value is None:
            level.pop(key, None)
        elif key in level:
            level[key] = value
    return config
