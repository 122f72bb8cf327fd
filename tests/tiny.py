"""Small random checkpoints of every family, with the config keys and tensor names of the real ones."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCABULARY = 288
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 12345.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "torch_dtype": "bfloat16",
}
_QWEN = {"num_experts": 8, "moe_intermediate_size": 128, "intermediate_size": 256, "norm_topk_prob": True}
_LINEAR_ATTENTION = {
    "head_dim": 64,
    "shared_expert_intermediate_size": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "partial_rotary_factor": 0.25,
}
_DEEPSEEK = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 128,
    "intermediate_size": 256,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 2,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
CONFIGS = {
    "mixtral": {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4},
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": 8,
        "intermediate_size": 128,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.09,
        "logits_scaling": 1.5,
    },
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], **_QWEN, "head_dim": 64},
    "qwen2_moe": {
        "architectures": ["Qwen2MoeForCausalLM"],
        **_QWEN,
        "norm_topk_prob": False,
        "shared_expert_intermediate_size": 256,
    },
    "qwen3_next": {"architectures": ["Qwen3NextForCausalLM"], **_QWEN, **_LINEAR_ATTENTION},
    "qwen3_5_moe_text": {"architectures": ["Qwen3_5MoeForCausalLM"], **_QWEN, **_LINEAR_ATTENTION},
    "olmoe": {"architectures": ["OlmoeForCausalLM"], "num_experts": 8, "num_key_value_heads": 2},
    "phimoe": {
        "architectures": ["PhiMoEForCausalLM"],
        "num_local_experts": 4,
        "attention_bias": True,
        "lm_head_bias": True,
    },
    "deepseek": {
        "architectures": ["DeepseekForCausalLM"],
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "moe_intermediate_size": 128,
        "intermediate_size": 256,
        "first_k_dense_replace": 1,
        "scoring_func": "softmax",
        "norm_topk_prob": False,
    },
    "deepseek_v2": {
        "architectures": ["DeepseekV2ForCausalLM"],
        **_DEEPSEEK,
        **_LATENT_ATTENTION,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "scoring_func": "softmax",
        "norm_topk_prob": False,
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        **_DEEPSEEK,
        **_LATENT_ATTENTION,
        "q_lora_rank": 128,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
    },
    "glm4_moe": {
        "architectures": ["Glm4MoeForCausalLM"],
        **_DEEPSEEK,
        "head_dim": 64,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": True,
        "norm_topk_prob": True,
    },
    "llama4_text": {
        "architectures": ["Llama4ForCausalLM"],
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 256,
        "head_dim": 64,
        "no_rope_layers": [1, 0],
    },
}
FAMILIES = tuple(CONFIGS)
# transformers has no class for these. Its classes for the others have tensors of the same names and shapes.
_BUILT_AS = {"deepseek": "glm4_moe", "kimi_k2": "deepseek_v3"}


def tiny_config(family, **changes):
    return {"model_type": family, **_COMMON, **CONFIGS.get(family, {}), **changes}


def make_tiny(folder, family="mixtral", seed=0, **changes):
    return make_random(folder, tiny_config(family, **changes), seed)


def make_random(folder, config, seed=0):
    """Write a checkpoint in which every part matters: no norm is all ones, and no bias all zeros."""
    family = config["model_type"]
    torch.manual_seed(seed)
    settings = {key: value for key, value in json.loads(json.dumps(config)).items() if key != "model_type"}
    builder = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = builder.from_config(CONFIG_MAPPING[_BUILT_AS.get(family, family)].from_dict(settings), dtype=torch.float32)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor += 0.2 * torch.randn_like(tensor)
            elif "embed_tokens" in name:  # uneven channels, as in a trained model
                tensor.normal_().mul_(torch.randn(tensor.shape[1]).mul(0.5).exp())
                tensor *= 0.1 if config.get("tie_word_embeddings") else 1
            elif "conv1d" not in name and tensor.numel():
                tensor.normal_(std=(0.3 if re.search("o_proj|down_proj", name) else 1) / tensor.shape[-1] ** 0.5)
    weights = model.to(getattr(torch, config.get("torch_dtype", "bfloat16"))).state_dict()
    if family == "deepseek":
        weights = {name: weight for name, weight in weights.items() if not name.endswith("correction_bias")}
    # Qwen3.5 is published with its experts fused, as transformers holds them.
    model.save_pretrained(folder, state_dict=weights, save_original_format=family != "qwen3_5_moe")
    (Path(folder) / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder)
    return Path(folder)


def add_draft_layer(folder):
    """Make the last decoder layer a draft head, which is how GLM-4.5 and DeepSeek-V3 store theirs."""
    index = json.loads((Path(folder) / "config.json").read_text())["num_hidden_layers"] - 1

    def add(tensors):
        norm = tensors["model.norm.weight"]
        head = {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")} | {
            "eh_proj.weight": (torch.randn(len(norm), 2 * len(norm)) / 16).bfloat16(),
            "embed_tokens.weight": tensors["model.embed_tokens.weight"],
            "shared_head.head.weight": tensors["lm_head.weight"],
        }
        tensors.update({f"model.layers.{index}.{name}": weight for name, weight in head.items()})

    edit_tensors(folder, add)
    edit_config(folder, lambda config: config.update(num_hidden_layers=index))


def write_tokenizer(folder):
    """One token a byte."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"<unused{number}>" for number in range(VOCABULARY - len(symbols))]
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = CHAT_TEMPLATE
    wrapped.save_pretrained(folder)


def read_tensors(folder):
    return {
        name: tensor.clone()
        for file in Path(folder).glob("model*.safetensors")
        for name, tensor in load_file(file).items()
    }


def edit_tensors(folder, edit):
    """Call `edit` on all the tensors by name, and save them back as one file."""
    tensors = read_tensors(folder)
    edit(tensors)
    for file in Path(folder).glob("model*.safetensors*"):
        file.unlink()
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items()},
        Path(folder) / "model.safetensors",
        {"format": "pt"},
    )


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def edit_config(folder, edit):
    edit_json(Path(folder) / "config.json", edit)


def store_in_fp8(folder):
    """The matrices of the decoder layers, with one scale each."""

    def encode(tensors):
        for name in [name for name in tensors if re.search(r"(self_attn|mlp)\..*_proj", name) and "bias" not in name]:
            scale = tensors[name].float().abs().max() / 400
            tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale.view(1)}

    edit_tensors(folder, encode)
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    return folder


def random_ids(rows=2, length=48, seed=0):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
