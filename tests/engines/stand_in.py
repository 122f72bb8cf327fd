"""The int4 arithmetic in plain torch, for where vLLM has no kernel on a CPU.

On any CPU those are grouped routing (DeepSeek, GLM), one expert a token (Llama-4) and the awq format; without AVX-512
it has none at all. vLLM still reads the config, matches the names, lays out and loads the parameters, routes, and runs
everything around the packed matrices.
"""

import torch
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as compressed,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.scalar_type import scalar_types


def unpack(words, axis):
    return unpack_quantized_values_into_int32(words, scalar_types.uint4, axis)


def unpack_awq(words):
    return unpack(words, 2).unflatten(2, (-1, 8))[..., auto_awq._REVERSE_AWQ_PACK_ORDER].flatten(2)


def expand(codes, zeros, scales):
    """codes [E, K, N], with zeros and scales [E, K / g, N], to weights [E, K, N]."""
    groups = codes.unflatten(1, (scales.shape[1], -1)).movedim(2, 0)
    return ((groups - zeros) * scales.float()).movedim(0, 2).flatten(1, 2)


def from_compressed(part):
    return expand(unpack(part("weight_packed"), 2).mT, 8, part("weight_scale").mT)


def from_gptq(part):
    return expand(unpack(part("qweight"), 1), 8, part("scales"))


def from_awq(part):
    return expand(unpack_awq(part("qweight")), unpack_awq(part("qzeros")), part("scales"))


def apply(method, layer, x, topk_weights, topk_ids, **_):
    gate_up, down = (method.read(lambda name, w=stack: getattr(layer, f"{w}_{name}")) for stack in ("w13", "w2"))
    output = torch.zeros(x.shape)
    for expert in range(len(down)):
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        weights = topk_weights[tokens, slots, None].float()
        before, after = (weights, 1) if layer.apply_router_weight_on_input else (1, weights)
        gate, up = ((x[tokens].float() * before) @ gate_up[expert]).chunk(2, dim=-1)
        output.index_add_(0, tokens, (torch.nn.functional.silu(gate) * up) @ down[expert] * after)
    return output.to(x.dtype)


def apply_linear(kernel, layer, x, bias=None):
    """Every zero point of ours is 8."""
    words, scales = getattr(layer, kernel.w_q_name), getattr(layer, kernel.w_s_name)
    codes = unpack(words, words.packed_dim)
    weight = expand(codes.movedim(words.input_dim, 0)[None], 8, scales.movedim(scales.output_dim, 1)[None])[0]
    return (x.float() @ weight + (0 if bias is None else bias)).to(x.dtype)


def install():
    CPUWNA16LinearKernel.process_weights_after_loading = lambda *_: None
    CPUWNA16LinearKernel.apply_weights = apply_linear
    for module, method, read in (
        (compressed, compressed.CompressedTensorsWNA16MoEMethod, from_compressed),
        (auto_gptq, auto_gptq.AutoGPTQMoEMethod, from_gptq),
        (auto_awq, auto_awq.AutoAWQMoEMethod, from_awq),
    ):
        module.select_wna16_moe_backend = lambda *_, **__: (None, None)
        method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda *_: None
        method.is_monolithic, method.read, method.apply = False, staticmethod(read), apply
