"""Small random checkpoints cut down from real models' configs, which are read from $MOEQUANT_DATA/configs.

Only sizes change. Every other key stays as published: head sizes, rotary scaling, routing, the pattern of layers.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from moequant.models.families import FAMILIES
from tests.tiny import VOCABULARY, add_draft_layer, edit_tensors, make_random

FOLDER = Path(os.environ["MOEQUANT_DATA"]) / "configs" if "MOEQUANT_DATA" in os.environ else None
_FILES = sorted(FOLDER.glob("*.json")) if FOLDER else []
REAL_CONFIGS = {
    file.stem: config for file in _FILES if (config := json.loads(file.read_text())).get("model_type") in FAMILIES
}
needs_real_configs = pytest.mark.skipif(
    not FOLDER, reason="set MOEQUANT_DATA to a folder whose configs/ holds real models' configs"
)

_LAYERS = 4  # enough for DeepSeek-V3's first experts, Qwen3-Next's full attention and Llama-4's unrotated layer
_TEXT_LIMITS = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": _LAYERS,
    "hidden_size": 256,  # two heads of 128
    "num_attention_heads": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 1,
    "max_position_embeddings": 262144,
    "bos_token_id": 0,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "q_lora_rank"), 128),
    **dict.fromkeys(("intermediate_size_mlp", "shared_expert_intermediate_size"), 256),
}
_VISION_LIMITS = {
    **dict.fromkeys(("depth", "num_hidden_layers", "num_heads", "num_attention_heads"), 1),
    **dict.fromkeys(("out_hidden_size", "intermediate_size"), 256),
    **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 128),
    "hidden_size": 64,
    "image_size": 56,
    "num_position_embeddings": 16,
}


def cut_down(real):
    config = json.loads(json.dumps(real))
    text = config.get("text_config", config)
    shares_keys = text["num_key_value_heads"] < text["num_attention_heads"]
    experts = max(16, 4 * text.get("n_group", 1))  # so that the choice within the kept groups is a real one
    limits = _TEXT_LIMITS | dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts)
    for level, most in ((text, limits), (config.get("vision_config", {}), _VISION_LIMITS)):
        level.update({key: min(level[key], most[key]) for key in most if level.get(key)})
    text.update(num_key_value_heads=1 if shares_keys else 2, eos_token_id=1)
    if text.get("pad_token_id"):
        text["pad_token_id"] = VOCABULARY - 1
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:_LAYERS]
    return config


def make_cut_down(folder, name):
    """With the draft layer and in the FP8 that its config announces."""
    config = cut_down(REAL_CONFIGS[name])
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    drafts = config.get("num_nextn_predict_layers", 0)
    make_random(folder, plain | {"num_hidden_layers": _LAYERS + drafts} if drafts else plain)
    if drafts:
        add_draft_layer(folder)
    if "quantization_config" in config:
        edit_tensors(folder, _to_fp8)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _to_fp8(tensors):
    """As DeepSeek does: a scale for each block of 128 x 128, in every projection but the draft head's."""
    for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
        weight = tensors[name].float()
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        spread = scales.kron(torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
        tensors |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
