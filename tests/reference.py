"""Slow, obvious readings of a checkpoint that share no code with moequant."""

import functools
import json
import shutil
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.tiny import edit_config, edit_tensors, read_tensors


def unpack(words, scales, shape):
    """compressed-tensors' layout, one shift at a time."""
    rows, columns = shape.tolist()
    bits = 32 * words.shape[1] // columns
    codes = torch.stack([(words >> shift) & (2**bits - 1) for shift in range(0, 32, bits)], dim=-1)
    signed = codes.reshape(rows, columns) - 2 ** (bits - 1)
    return signed * scales.float().repeat_interleave(columns // scales.shape[1], dim=1)


def unpack_auto(qweight, qzeros, scales, g_idx):
    """AutoGPTQ's 4-bit layout, or with no g_idx AutoAWQ's."""

    def nibbles(words, order):
        return torch.stack([(words >> 4 * place) & 15 for place in order], dim=-1).flatten(-2)

    if g_idx is None:
        codes, zeros = (nibbles(words, (0, 4, 1, 5, 2, 6, 3, 7)) for words in (qweight, qzeros))
        g_idx = torch.arange(len(codes)) * len(scales) // len(codes)
    else:
        codes, zeros = nibbles(qweight.T, range(8)).T, nibbles(qzeros, range(8)) + 1
    return ((codes - zeros[g_idx]) * scales[g_idx].float()).T


def dequantized_copy(checkpoint, folder):
    """A plain fp32 checkpoint with the weights that a packed or FP8 one stands for."""

    def expand(tensors):
        for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]:
            parts = (tensors.pop(f"{module}.weight_{part}") for part in ("packed", "scale", "shape"))
            tensors[f"{module}.weight"] = unpack(*parts)
        for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
            parts = (tensors.pop(f"{module}.{part}", None) for part in ("qweight", "qzeros", "scales", "g_idx"))
            tensors[f"{module}.weight"] = unpack_auto(*parts)
        for name in [name.removesuffix("_scale_inv") for name in tensors if name.endswith(".weight_scale_inv")]:
            scales, (rows, columns) = tensors.pop(f"{name}_scale_inv"), tensors[name].shape
            tensors[name] = tensors[name].float() * scales.kron(torch.ones(128, 128))[:rows, :columns]
        for block in {name.split(".experts.")[0] for name in tensors if ".feed_forward.experts.0." in name}:
            _fuse_llama4(tensors, f"{block}.experts")

    def declare(config):
        config.pop("quantization_config", None)
        if config["model_type"] == "kimi_k2":  # which transformers knows only by this name
            config["model_type"] = "deepseek_v3"

    shutil.copytree(checkpoint, folder)
    edit_tensors(folder, expand)
    edit_config(folder, declare)
    return folder


def _fuse_llama4(tensors, experts):
    count = sum(name.startswith(experts) for name in tensors) // 3
    gate, up, down = (
        torch.stack([tensors.pop(f"{experts}.{expert}.{name}_proj.weight").T for expert in range(count)])
        for name in ("gate", "up", "down")
    )
    tensors |= {f"{experts}.gate_up_proj": torch.cat((gate, up), dim=-1), f"{experts}.down_proj": down}


@torch.no_grad()
def stock_logits(folder, ids):
    """From stock transformers in fp32, which must find every weight."""
    config = json.loads((Path(folder) / "config.json").read_text())
    if config["model_type"] == "deepseek":
        return _deepseek_moe(config, read_tensors(folder))(ids).logits
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    return model(ids).logits


def _deepseek_moe(config, tensors):
    """transformers has no class for it. It is Llama, with shared and routed experts in place of the later MLPs."""
    model = LlamaForCausalLM(LlamaConfig(**{key: value for key, value in config.items() if key != "model_type"}))
    missing, _ = model.load_state_dict(tensors, strict=False)
    assert all(".mlp." in name for name in missing), missing

    def mlp(name, x):
        gate, up, down = (tensors[f"{name}.{each}_proj.weight"].float() for each in ("gate", "up", "down"))
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def moe(block, x):
        scores = (x @ tensors[f"{block}.gate.weight"].float().T).softmax(-1)
        scores = scores * (scores >= scores.topk(config["num_experts_per_tok"]).values[..., -1:])
        scores = scores / scores.sum(-1, keepdim=True) if config["norm_topk_prob"] else scores
        routed = (scores[..., [e]] * mlp(f"{block}.experts.{e}", x) for e in range(config["n_routed_experts"]))
        return sum(routed) + mlp(f"{block}.shared_experts", x)

    for index in range(config["first_k_dense_replace"], config["num_hidden_layers"]):
        model.model.layers[index].mlp.forward = functools.partial(moe, f"model.layers.{index}.mlp")
    return model.eval()


def distance(actual, expected):
    """Between log-probabilities: the median token's mean difference, or half the ninth decile's if that is more.

    One wrong expert spoils too few tokens to move a median. The last tenth is left to those that bf16 reroutes.
    """
    tokens = (actual - expected).abs().mean(-1).float()
    return max(tokens.median().item(), tokens.quantile(0.9, interpolation="lower").item() / 2)
