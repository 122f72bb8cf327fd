"""Does an output's config describe its source's model, and tell every engine what the files hold?"""

from collections.abc import Iterator, Mapping
from typing import Any

from moequant.errors import MoequantError
from moequant.formats.declarations import misstatements, suits_transformers_experts
from moequant.formats.quantization_config import quantization_hash
from moequant.formats.targets import HEAD
from moequant.models.source import ModelSource
from moequant.models.stored import StoredModel

_NESTED = "text_config."


def check_config(candidate: StoredModel, written: ModelSource) -> None:
    """All but the `quantization_config` must be that of `written`: the source, as it is written."""
    expected, actual = _settings(written.config), _settings(candidate.config)
    for key in sorted(expected.keys() | actual.keys(), key=lambda key: (key != "model_type", key)):
        wanted, found = expected.get(key), actual.get(key)
        if wanted is found is None:  # a key that is left out takes its default, which need not be null
            name = key.removeprefix(_NESTED)
            wanted, found = (getattr(model.architecture.config, name, None) for model in (written, candidate))
        if wanted != found:
            raise MoequantError(
                f"the config of {candidate.checkpoint.name} does not match its source: {key} is {found!r}, "
                f"and should be {wanted!r}"
            )


def check_quantization_config(candidate: StoredModel, manifest: Mapping[str, Any]) -> None:
    """It must be true of the tensors and, if the manifest has its hash, be as it was written."""
    for fault in _quantization_faults(candidate, manifest):
        raise MoequantError(f"the quantization_config of {candidate.checkpoint.name} {fault}")


def _quantization_faults(candidate: StoredModel, manifest: Mapping[str, Any]) -> Iterator[str]:
    checkpoint = candidate.checkpoint
    if (candidate.config.get("text_config") or {}).get("quantization_config") not in (None, checkpoint.quantization):
        yield "has another under text_config, and engines differ on which they read"
    if checkpoint.format:
        packed, plain = _matrices(candidate, checkpoint.format.marker)
        yield from misstatements(checkpoint.format, checkpoint.quantization, packed, plain)
        for norm in (
            name.removesuffix(".weight") for name in checkpoint.tensors.entries if name.endswith("norm.weight")
        ):
            if checkpoint.format.declared(checkpoint.quantization, norm, by_class=False):
                yield f"takes in {norm}, which is no matrix"
        are_linears = candidate.architecture.family.scales_expert_input  # transformers does not stack Llama-4's
        if not are_linears and not suits_transformers_experts(checkpoint.quantization, packed):
            yield "would make transformers read the experts in the scheme of other matrices"
    elif checkpoint.quantization:
        yield "should not be there, since its weights are not quantized"
    if manifest.get("quantization_sha256") not in (None, quantization_hash(checkpoint.quantization)):
        yield "has changed since it was written"


def _matrices(candidate: StoredModel, marker: str) -> tuple[list[str], list[str]]:
    """The modules that are packed, and those that are not and could pass for a Linear, by their names on disk."""
    packed, plain = [], []
    for name, entry in candidate.checkpoint.tensors.entries.items():
        module, _, part = name.rpartition(".")
        if part == marker:
            packed.append(module)
        elif part == "weight" and len(entry.shape) == 2 and "embed" not in module:
            plain.append(module)
    return packed, plain + [HEAD.module] * candidate.is_tied


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    nested = {_NESTED + key: value for key, value in (config.get("text_config") or {}).items()}
    flat = {key: value for key, value in config.items() if key != "text_config"} | nested
    flat = {key.replace("torch_dtype", "dtype"): value for key, value in flat.items()}  # transformers renamed it
    free = ("quantization_config", "transformers_version")
    return {key: value for key, value in flat.items() if key.removeprefix(_NESTED) not in free}
