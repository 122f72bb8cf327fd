"""Tiny checkpoints in the wrappings of real ones: beside a vision tower, or with a multi-token-prediction layer."""

import json

from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from tests.real_configs import REAL_CONFIGS, make_cut_down
from tests.tiny import FAMILIES, add_draft_layer, edit_config, edit_tensors, make_tiny

# As in the real models. On a CPU vLLM takes no other sizes, and strays from transformers without YaRN.
_LATENT_ATTENTION = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 1,
    "out_hidden_size": 128,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [],
}
_LLAMA_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 1,
    "image_size": 56,
    "projector_input_dim": 128,
    "projector_output_dim": 128,
    "vision_output_dim": 128,
}


def _beside_a_vision_tower(folder, model_type, architecture, vision, rename, **changes):
    make_tiny(folder, f"{model_type}_text", **changes)
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    config = {"architectures": [architecture], "text_config": text, "vision_config": vision}
    config |= {"torch_dtype": "bfloat16", "tie_word_embeddings": False}
    whole = AutoModelForImageTextToText.from_config(
        CONFIG_MAPPING[model_type].from_dict(json.loads(json.dumps(config)))
    )
    tower = {name: w.bfloat16() for name, w in whole.state_dict().items() if "language_model" not in name}
    tower.pop("lm_head.weight", None)

    def nest(tensors):
        renamed = {name if "language_model" in name else rename(name): tensors.pop(name) for name in list(tensors)}
        tensors.update(renamed | tower)

    edit_tensors(folder, nest)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    return folder


def qwen3_5_moe(folder, **changes):
    def rename(name):
        return name.replace("model.", "model.language_model.", 1)

    architecture = "Qwen3_5MoeForConditionalGeneration"
    return _beside_a_vision_tower(folder, "qwen3_5_moe", architecture, _QWEN_VISION, rename, **changes)


def llama4(folder, **changes):
    architecture, rename = "Llama4ForConditionalGeneration", "language_model.{}".format
    return _beside_a_vision_tower(folder, "llama4", architecture, _LLAMA_VISION, rename, **changes)


def kimi_k2(folder, **changes):
    make_tiny(folder, "deepseek_v3", n_group=1, **changes)
    edit_config(folder, lambda config: config.update(model_type="kimi_k2"))
    return folder


def glm4_moe_mtp(folder, **changes):
    make_tiny(folder, "glm4_moe", num_hidden_layers=3, num_nextn_predict_layers=1, **changes)
    add_draft_layer(folder)
    return folder


_PREV_OPS = {make.__name__: make for make in (qwen3_5_moe, llama4, kimi_k2, glm4_moe_mtp)}
SOURCES = tuple(dict.fromkeys((*FAMILIES, *_PREV_OPS)))


def family_of(source):
    return REAL_CONFIGS[source]["model_type"] if source in REAL_CONFIGS else source


def make_source(folder, source):
    """`source` is one of SOURCES, or the name of a real config."""
    changes = _LATENT_ATTENTION if source.startswith(("deepseek_v", "kimi")) else {}
    if source in REAL_CONFIGS:
        make_cut_down(folder, source)
    elif source in _PREV_OPS:
        _PREV_OPS[source](folder, **changes)
    else:
        make_tiny(folder, source, **changes)
    if family_of(source) == "phimoe":  # vLLM loads the head's bias and never adds it, quantized or not
        edit_tensors(folder, lambda tensors: tensors["lm_head.bias"].zero_())
    return folder
