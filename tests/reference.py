"""Slow, obvious readings of a checkpoint that share no code with moequant."""

import shutil

import torch
from transformers import AutoModelForCausalLM

from tests.tiny import edit_config, edit_tensors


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
    """A plain fp32 checkpoint with the weights that a packed one stands for."""

    def expand(tensors):
        for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]:
            parts = (tensors.pop(f"{module}.weight_{part}") for part in ("packed", "scale", "shape"))
            tensors[f"{module}.weight"] = unpack(*parts)
        for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
            parts = (tensors.pop(f"{module}.{part}", None) for part in ("qweight", "qzeros", "scales", "g_idx"))
            tensors[f"{module}.weight"] = unpack_auto(*parts)
        for block in {name.split(".experts.")[0] for name in tensors if ".feed_forward.experts." in name}:
            _fuse_llama4(tensors, f"{block}.experts")

    shutil.copytree(checkpoint, folder)
    edit_tensors(folder, expand)
    edit_config(folder, lambda config: config.pop("quantization_config"))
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
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    return model(ids).logits


def distance(actual, expected):
    """Between log-probabilities: the mean over the vocabulary, then the median over tokens."""
    return (actual - expected).abs().mean(-1).median().item()
