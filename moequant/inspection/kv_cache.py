"""What attention remembers of a sequence, as vLLM stores it."""

from collections import Counter
from dataclasses import dataclass

from moequant.inspection.structure import Structure

CACHE_ITEMSIZE = 2  # vLLM serves in 16 bits, even an fp32 checkpoint
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class Attention:
    """The layers of one kind. Sizes are bytes, for one layer and one sequence."""

    kind: str  # full, latent, sliding, chunked or linear
    layers: int
    heads: int  # the most GPUs that its cache divides over; any more hold copies
    token_size: int = 0
    state_size: int = 0  # whatever the length
    window: int | None = None

    def size(self, context: int, batch: int, gpus: int = 1) -> int:
        """On each GPU."""
        sequence = self.state_size + self.token_size * min(context, self.window or context)
        return self.layers * batch * sequence // min(gpus, self.heads)

    def splits_over(self, gpus: int) -> bool:
        return self.heads % gpus == 0 or (self.kind != "linear" and gpus % self.heads == 0)


def attention_kinds(structure: Structure) -> list[Attention] | None:
    """None if any layer is of a kind that is not counted, such as Mamba."""
    if not structure.architecture or not structure.number("num_attention_heads"):
        return None
    config = structure.architecture.config
    # transformers' own rule for a config that lists no kinds.
    uniform = next((kind for kind, key in _WINDOWS.items() if getattr(config, key, None)), "full_attention")
    types = getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers
    kinds = [_attention(structure, layer_type, count) for layer_type, count in Counter(types).items()]
    return [kind for kind in kinds if kind] if all(kinds) else None


def _attention(structure: Structure, layer_type: str, layers: int) -> Attention | None:
    assert structure.architecture
    config = structure.architecture.config
    if layer_type == "linear_attention" and structure.number("linear_num_value_heads"):
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        convolution = (2 * keys + values) * (config.linear_conv_kernel_dim - 1) * CACHE_ITEMSIZE
        itemsize = 4 if structure.setting("mamba_ssm_dtype") == "float32" else CACHE_ITEMSIZE
        state = convolution + values * config.linear_key_head_dim * itemsize
        return Attention("linear", layers, config.linear_num_key_heads, state_size=state)
    if layer_type != "full_attention" and layer_type not in _WINDOWS:
        return None
    if rank := structure.number("kv_lora_rank"):  # one latent and one rotary key serve every head
        return Attention("latent", layers, 1, (rank + config.qk_rope_head_dim) * CACHE_ITEMSIZE)
    heads = structure.number("num_key_value_heads") or config.num_attention_heads
    head_size = structure.number("head_dim") or config.hidden_size // config.num_attention_heads
    window = structure.number(_WINDOWS[layer_type]) if layer_type in _WINDOWS else None
    kind = layer_type.removesuffix("_attention")
    return Attention(kind, layers, heads, 2 * heads * head_size * CACHE_ITEMSIZE, window=window)
