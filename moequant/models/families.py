"""What differs between model families and cannot be read off transformers' own modules."""

from dataclasses import dataclass, replace
from typing import Any

from moequant.kernels.activation import SWIGLU, Activation
from moequant.models.wiring import Site

OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj")  # the matrices whose output is added to the residual stream
VALUES = "self_attn.v_proj"
_MLPS = ("{block}", "{block}.shared_expert", "{block}.shared_experts")

# Of layers that are norm, attention, add, norm, gated MLPs, add. A layer has those entries whose modules it has.
_PRE_NORM_SITES = (
    Site(
        "input_layernorm",
        (
            *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")),
            *(f"linear_attn.in_proj_{name}" for name in ("qkvz", "qkv", "z")),
        ),
        unquantized=tuple(f"linear_attn.in_proj_{name}" for name in ("ba", "b", "a")),
        feeds="attention",
    ),
    Site("self_attn.q_a_layernorm", ("self_attn.q_b_proj",)),
    Site("self_attn.kv_a_layernorm", ("self_attn.kv_b_proj",)),
    Site(VALUES, ("self_attn.o_proj",)),
    Site(None, ("linear_attn.out_proj",)),
    Site(
        "post_attention_layernorm",
        tuple(f"{mlp}.{name}" for mlp in _MLPS for name in ("gate_proj", "up_proj")),
        unquantized=("{router}", "{block}.shared_expert_gate"),
        feeds="mlp",
    ),
    *(Site(f"{mlp}.up_proj", (f"{mlp}.down_proj",)) for mlp in _MLPS),
)


@dataclass(frozen=True)
class Family:
    name: str
    # Pairs of (transformers' name, the name on disk) for parts of a decoder layer.
    renames: tuple[tuple[str, str], ...] = ()
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # of one expert, on disk; down is last
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")  # of all experts at once, on disk
    norm_offset: float = 0.0  # its norms multiply by (offset + weight)
    gated_attention: bool = False  # each channel of attention's output is gated, so values cannot be rotated
    scales_expert_input: bool = False  # the routing weight multiplies an expert's input, not its output
    reordered_heads: bool = False  # vLLM reorders the rows of q_proj and k_proj as it loads them
    misrouted_in_gptq: bool = False  # in that format vLLM's kernel for AMD CPUs drops its routing function
    plain_head: bool = False  # vLLM builds its output head without the quantization config
    plain_experts_transposed: bool = False  # unquantized, they load only fused, as [E, in, out]
    native_type: str | None = None  # the transformers class that runs it, if not its own model_type
    native_defaults: tuple[tuple[str, Any], ...] = ()  # its config's defaults, where that class has others
    softmax_router: bool = False  # in place of that class's own router
    activation: Activation = SWIGLU  # of the routed experts
    sites: tuple[Site, ...] = _PRE_NORM_SITES
    adds_to_residual: bool = True  # nothing, such as a norm, lies between a block's last matmul and the residual stream
    listed: bool = True  # in FAMILIES: how it routes, and how engines load it, is known


_MIXTRAL_RENAMES = (("mlp.", "block_sparse_moe."),)
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")

FAMILIES = {
    "mixtral": Family("Mixtral", _MIXTRAL_RENAMES, _MIXTRAL_PROJECTIONS),
    "phimoe": Family(
        "Phi-3.5-MoE",
        (("mlp.router.", "mlp.gate."), *_MIXTRAL_RENAMES),
        _MIXTRAL_PROJECTIONS,
        misrouted_in_gptq=True,
        plain_head=True,
    ),
    "granitemoe": Family(
        "GraniteMoE",
        renames=(("router.weight", "router.layer.weight"),),
        fused=("input_linear.weight", "output_linear.weight"),
    ),
    "qwen2_moe": Family("Qwen2-MoE"),
    "qwen3_moe": Family("Qwen3-MoE"),
    "qwen3_next": Family("Qwen3-Next", norm_offset=1.0, gated_attention=True, plain_head=True),
    "qwen3_5_moe": Family("Qwen3.5-MoE", norm_offset=1.0, gated_attention=True),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", norm_offset=1.0, gated_attention=True),
    "deepseek": Family(
        "DeepSeekMoE",
        native_type="glm4_moe",
        native_defaults=(
            *(("partial_rotary_factor", 1.0), ("rms_norm_eps", 1e-6), ("norm_topk_prob", False)),
            *(("first_k_dense_replace", 0), ("n_shared_experts", 0), ("num_mtp_layers", 0)),
        ),
        softmax_router=True,
    ),
    "deepseek_v2": Family("DeepSeek-V2"),
    "deepseek_v3": Family("DeepSeek-V3"),
    "kimi_k2": Family("Kimi-K2", native_type="deepseek_v3"),
    "glm4_moe": Family("GLM-4.5"),
    "olmoe": Family("OLMoE"),
    "llama4": Family("Llama-4", scales_expert_input=True, reordered_heads=True, plain_experts_transposed=True),
    "llama4_text": Family("Llama-4", scales_expert_input=True, reordered_heads=True, plain_experts_transposed=True),
}


def unlisted_family(model_type: str, disk_patterns: str) -> Family | None:
    """A family that is not in the table, if transformers' loading rules know its experts one by one."""
    unknown = Family(model_type, sites=(), adds_to_residual=False, listed=False)
    if "experts.*.w1." in disk_patterns:
        return replace(unknown, renames=_MIXTRAL_RENAMES, projections=_MIXTRAL_PROJECTIONS)
    return unknown if "experts.*.gate_proj." in disk_patterns else None
