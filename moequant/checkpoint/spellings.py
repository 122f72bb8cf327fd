"""Names that transformers takes for a tensor as well as the usual one. Engines may not, so outputs get the latter."""

from moequant.checkpoint.stale_config import PREFIXES
from moequant.checkpoint.tensor_files import TensorFiles
from moequant.formats.fp8 import OTHER_SCALE_NAMES, SCALE_SUFFIXES

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BASE_MODEL = ("embed_tokens.", "layers.", "norm.")


def use_usual_names(tensors: TensorFiles, is_tied: bool) -> None:
    if not any(f"{prefix}norm.weight" in tensors for prefix in PREFIXES):  # else such names are of other parts
        for stored in list(tensors.entries):
            if (name := _with_usual_prefix(stored)) not in tensors:
                tensors.rename(stored, name)
    for stored in list(tensors.entries):
        module, _, last = stored.rpartition(".")
        if last in OTHER_SCALE_NAMES and (weight := tensors.entries.get(f"{module}.weight")) and weight.is_fp8:
            # Beside a scale of the usual name it takes another, and the weight is refused for having two.
            free = (name for suffix in SCALE_SUFFIXES if (name := f"{module}.weight{suffix}") not in tensors)
            tensors.rename(stored, next(free, stored))
    # Of two tied tensors, safetensors' own `save_model` keeps the first by name, which is the head.
    if is_tied and _HEAD in tensors and not any("embed" in name for name in tensors.entries):
        tensors.rename(_HEAD, _EMBEDDING)


def is_base_model(tensors: TensorFiles) -> bool:
    """Whether it was saved from `AutoModel`, without the class that adds the head."""
    return tensors.stored_name(_EMBEDDING).startswith(_BASE_MODEL)


def _with_usual_prefix(name: str) -> str:
    """`AutoModel` saves without "model.", and a trainer's wrapper may add another."""
    if name.startswith(_BASE_MODEL):
        return f"model.{name}"
    return name.removeprefix("model.") if name.startswith(("model.model.", "model.lm_head.")) else name
