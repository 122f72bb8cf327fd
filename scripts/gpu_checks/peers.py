"""The peers, each as a whole routed layer: sort, gate and up, SwiGLU, down, weighted sum."""

import functools
import json
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch.nn.functional import embedding_bag

from moequant.kernels.gpu import tiles
from moequant.kernels.gpu.grouped import weighted_sum
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs
from moequant.kernels.gpu.sorting import sort_pairs
from moequant.schemes.packing import PackedWeight
from scripts.gpu_checks import vllm_files
from scripts.gpu_checks.vllm_files import call_with_known


def silu_and_mul(gate_up):
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    options = overlap_options(tiles.describe(out.device))
    _silu_and_mul[(triton.cdiv(out.numel(), 1024),)](gate_up, out, out.numel(), out.shape[1], **options)
    return out


@triton.jit
def _silu_and_mul(gate_up, out, size, INNER: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_inputs(OVERLAP)
    place = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    gate_at = gate_up + place + place // INNER * INNER
    gate, up = tl.load(gate_at, place < size).to(tl.float32), tl.load(gate_at + INNER, place < size).to(tl.float32)
    tl.store(out + place, gate * tl.sigmoid(gate) * up, place < size)


class TorchBf16:
    notes = "torch._grouped_mm after our sort"

    def __init__(self, gate_up, down, vllm):
        self.gate_up, self.down = gate_up.dequantize().mT, down.dequantize().mT
        self.experts = torch.arange(len(self.down), dtype=torch.int32, device=self.down.device)

    def variants(self, tokens, top_k):
        return {"default": self._run}

    def _run(self, hidden, ids, weights):
        order, _ = sort_pairs(ids, len(self.experts), 128, parts=8, overlaps=True)
        ends = torch.searchsorted(ids.flatten()[order], self.experts, right=True, out_int32=True)
        inner = silu_and_mul(torch._grouped_mm(hidden.index_select(0, order // ids.shape[1]), self.gate_up, ends))
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), dtype=order.dtype, device=order.device)
        answers = torch._grouped_mm(inner, self.down, ends)
        return embedding_bag(places.view_as(ids), answers, mode="sum", per_sample_weights=weights.to(answers.dtype))


class BlockAligned:
    """A peer that takes its pairs as vLLM sorts them, with each expert's run padded to whole blocks."""

    def __init__(self, gate_up, down, vllm):
        self.vllm, (self.experts, self.hidden, self.inner) = vllm, down.shape
        try:
            self.align_into = vllm_files.operators(vllm).moe_align_block_size
            self.notes = "sorted by vLLM's kernel"
        except OSError:
            self.align_into = align_in_torch
            self.notes = "sorted in plain torch for want of vLLM's library, which is unfair at few tokens"
        self.weights = self.prepare(gate_up), self.prepare(down)

    def variants(self, tokens, top_k):
        return {str(setting): functools.partial(self._run, setting) for setting in self.settings(tokens * top_k)}

    def _run(self, setting, hidden, ids, weights):
        align = functools.cache(functools.partial(self._align, ids))  # once, if both matmuls use one block size
        gate_up, answers = hidden.new_empty(ids.numel(), 2 * self.inner), hidden.new_empty(ids.numel(), self.hidden)
        self.matmul(setting, self.weights[0], hidden, gate_up, align, weights)
        self.matmul(setting, self.weights[1], silu_and_mul(gate_up), answers, align, weights)
        return weighted_sum(answers, weights, overlaps=True)

    def _align(self, ids, block):
        blocks = min(ids.numel(), triton.cdiv(ids.numel() + self.experts * (block - 1), block))
        pairs, block_experts, length = ids.new_empty(blocks * block), ids.new_empty(blocks), ids.new_empty(1)
        self.align_into(ids, self.experts, block, pairs, block_experts, length)
        return pairs, block_experts, length

    def near(self, pairs, blocks):
        """The block sizes around an average expert's number of tokens."""
        fit = next((block for block in blocks if pairs / self.experts < 0.9 * block), blocks[-1])
        return [block for block in blocks if fit / 2 <= block <= 2 * fit]


def align_in_torch(ids, experts, block, pairs, block_experts, length):
    expert, pair = ids.flatten().long().sort(stable=True)
    counts = expert.new_zeros(experts).index_add_(0, expert, torch.ones_like(expert))
    padding = -counts % block
    ends = (counts + padding).cumsum(0)
    places = torch.arange(len(pair), device=ids.device) + (padding.cumsum(0) - padding)[expert]
    pairs.fill_(len(pair)).index_copy_(0, places, pair.int())
    starts = torch.arange(len(block_experts), device=ids.device) * block
    block_experts.copy_(torch.searchsorted(ends, starts, right=True))
    length.copy_(ends[-1:])


class Marlin(BlockAligned):
    SYMMETRIC_INT4 = SimpleNamespace(id=1125899907892224)
    FOLDER = "model_executor/layers/quantization/utils/"

    def prepare(self, weight):
        self.gemm = vllm_files.operators(self.vllm).moe_wna16_marlin_gemm
        self.locks = weight.words.new_zeros(4096)  # at least four for each CPU
        codes = vllm_files.functions(
            self.vllm, self.FOLDER + "marlin_utils_test.py", "marlin_permute_weights", "get_weight_perm"
        )
        scales = vllm_files.functions(
            self.vllm, self.FOLDER + "marlin_utils.py", "marlin_permute_scales", "get_scale_perms"
        )
        (experts, n, k), order = weight.shape, codes.get_weight_perm(4).to(weight.words.device)
        parts = [
            PackedWeight.from_integers(
                codes.marlin_permute_weights(weight[e].levels().T, k, n, order),
                scales.marlin_permute_scales(weight.scales[e].T, k, n, weight.scheme.group_size),
                bits=4,
            )[None]
            for e in range(experts)
        ]
        return PackedWeight.cat(parts)

    def settings(self, pairs):
        return self.near(pairs, (8, 16, 32, 48, 64))

    def matmul(self, block, weight, x, out, align, weights):
        pairs, block_experts, length = align(block)
        unused = dict.fromkeys(("b_bias", "a_scales", "global_scale", "b_qzeros", "g_idx", "perm"))
        call_with_known(
            self.gemm, input=x, output=out, b_qweight=weight.words, b_scales=weight.scales, workspace=self.locks,
            sorted_token_ids=pairs, expert_ids=block_experts, num_tokens_past_padded=length, topk_weights=weights,
            moe_block_size=block, top_k=len(out) // len(x), mul_topk_weights=False, b_q_type=self.SYMMETRIC_INT4,
            size_m=len(x), size_n=out.shape[1], size_k=x.shape[1], is_k_full=True, use_atomic_add=False,
            use_fp32_reduce=True, is_zp_float=False, **unused,
        )  # fmt: skip


class Humming(BlockAligned):
    """Its indexed matmul with its own heuristics, as vLLM runs it."""

    def prepare(self, weight):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        experts, n, k = weight.shape
        scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized", "type": "int", "num_bits": 4}
        scheme |= {"strategy": "group", "group_size": weight.scheme.group_size, "symmetric": True}
        layer = HummingLayer(
            n, k, scheme, pad_n_to_multiple=256, pad_k_to_multiple=128, num_experts=experts,
            torch_dtype=weight.scales.dtype,
        ).to(weight.words.device)  # fmt: skip
        layer.load_from_tensors({"weight_packed": weight.words, "weight_scale": weight.scales})
        layer.transform()
        return layer, get_heuristics_config(layer.humming_config, gemm_type="indexed")

    def settings(self, pairs):
        """Where its two matmuls want different blocks, each block is also tried for both, which saves a sort."""
        blocks = {self._tuning(heuristics, pairs)["block_shape"][0] for _, heuristics in self.weights}
        shared = [block for block in blocks if all(self._tuning(each, pairs, block) for _, each in self.weights)]
        return [None, *shared] if len(blocks) > 1 else [None]

    def _tuning(self, heuristics, pairs, block=None):
        fitting = [row for row in heuristics if block in (None, row[2]["block_shape"][0])]
        return min(fitting, key=lambda row: max(row[0] + 1 - pairs, pairs - row[1]), default=[None] * 3)[2]

    def matmul(self, block, weight, x, out, align, weights):
        layer, heuristics = weight
        tuning = self._tuning(heuristics, len(out), block)
        pairs, block_experts, length = align(tuning["block_shape"][0])
        layer(
            x, outputs=out, sorted_ids=pairs, expert_ids=block_experts, num_tokens_padded=length,
            top_k=len(out) // len(x), valid_shape_m=len(out), compute_config=json.dumps({"gemm_type": "indexed"}),
            tuning_config=json.dumps(tuning),
        )  # fmt: skip


class VllmBf16(BlockAligned):
    KERNEL = "fused_moe_kernel"
    # For each number of tokens in a block: (weight rows, columns, warps, stages).
    TILES = (
        (16, (64, 128, 4, 4)),
        (16, (64, 256, 4, 3)),
        (32, (128, 128, 4, 3)),
        (64, (128, 64, 4, 4)),
        (128, (128, 64, 8, 3)),
        (128, (256, 64, 8, 4)),
    )

    def prepare(self, weight):
        file = "model_executor/layers/fused_moe/fused_moe.py"
        self.kernel = getattr(vllm_files.functions(self.vllm, file, self.KERNEL, "write_zeros_to_output"), self.KERNEL)
        return self.weight_arguments(weight)

    def weight_arguments(self, weight):
        matrix = weight.dequantize()
        absent = dict.fromkeys(("b_bias_ptr", "a_scale_ptr", "b_scale_ptr"))
        zeros = ("stride_asm", "stride_ask", "stride_bse", "stride_bsk", "stride_bsn", "stride_bbe", "stride_bbn")
        return {"b_ptr": matrix, **absent, **dict.fromkeys((*zeros, "group_n", "group_k"), 0)}

    def settings(self, pairs):
        return [tile for tile in self.TILES if tile[0] in self.near(pairs, (16, 32, 64, 128))]

    def matmul(self, setting, weight, x, out, align, weights):
        block, (rows, columns, warps, stages) = setting
        pairs, block_experts, length = align(block)
        grid = (len(block_experts) * triton.cdiv(out.shape[1], rows),)
        off = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "per_channel_quant", "naive_block_assignment")
        hopper = x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)
        call_with_known(
            self.kernel, functools.partial(self.kernel[grid], num_warps=warps, num_stages=stages),
            a_ptr=x, c_ptr=out, topk_weights_ptr=weights, sorted_token_ids_ptr=pairs, expert_ids_ptr=block_experts,
            num_tokens_post_padded_ptr=length, N=out.shape[1], K=x.shape[1], EM=len(pairs), num_valid_tokens=len(out),
            stride_am=x.stride(0), stride_ak=1, stride_cm=out.stride(0), stride_cn=1,
            stride_be=weight["b_ptr"].stride(0), stride_bn=weight["b_ptr"].stride(1), stride_bk=1,
            BLOCK_SIZE_M=block, BLOCK_SIZE_N=rows, BLOCK_SIZE_K=columns, GROUP_SIZE_M=8 if block == 128 else 1,
            SPLIT_K=1, SWAP_AB=hopper and block < 64, block_k_diviable=x.shape[1] % columns == 0,
            top_k=len(out) // len(x), compute_type=tl.bfloat16, MUL_ROUTED_WEIGHT=False, HAS_BIAS=False,
            **dict.fromkeys(off, False), **weight,
        )  # fmt: skip


class VllmInt4(VllmBf16):
    KERNEL = "fused_moe_kernel_gptq_awq"
    TILES = (
        (16, (32, 64, 4, 3)),
        (16, (64, 128, 4, 3)),
        (32, (64, 64, 4, 3)),
        (64, (64, 64, 4, 3)),
        (128, (128, 64, 8, 3)),
    )

    def weight_arguments(self, weight):
        strides = dict(zip(("stride_bse", "stride_bsn", "stride_bsk"), weight.scales.stride(), strict=True))
        no_zero_points = {"b_zp_ptr": None, "has_zp": False, "stride_bze": 0, "stride_bzk": 0, "stride_bzn": 0}
        packed = {"b_ptr": weight.words.view(torch.uint8), "b_scale_ptr": weight.scales, "use_int4_w4a16": True}
        return {"group_size": weight.scheme.group_size, **packed, **strides, **no_zero_points}
