"""Is an output whole, and does it still answer like its source? Only the files on disk are believed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moequant.checkpoint.manifest import MANIFEST, file_hashes, read_manifest
from moequant.checkpoint.reader import Checkpoint
from moequant.devices import choose_device
from moequant.errors import MoequantError
from moequant.evaluation.fidelity import Fidelity
from moequant.evaluation.probe import Changes, run_probe
from moequant.models.pruned import Pruned
from moequant.models.stored import StoredModel, expert_modules
from moequant.models.written import as_written
from moequant.progress import SILENT, Progress

_TOKENIZER_SAMPLE = "Tides rise twice a day: 12.4 h apart.\n\n    def f(x): return x['a']  # 潮汐, Größe"
_FREE_CONFIG_KEYS = ("quantization_config", "tie_word_embeddings")  # the weights are checked against these


@dataclass(frozen=True)
class Verification:
    source_tensors: int
    expert_matrices: int  # every one of which is packed; none in a model that is only pruned
    hashed_files: int
    probe: Fidelity


def verify(
    output: str | Path,
    source: str | Path,
    *,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    progress: Progress = SILENT,
) -> Verification:
    """Check a quantized checkpoint against its source. Raises MoequantError, naming the first fault found."""
    return verify_checkpoint(Checkpoint(output), Checkpoint(source), choose_device(device), trust_remote_code, progress)


def verify_checkpoint(
    output: Checkpoint, source: Checkpoint, device: torch.device, trust_remote_code: bool, progress: Progress
) -> Verification:
    output.require_packed()
    candidate, original = StoredModel(output), StoredModel(source)
    manifest = read_manifest(output.folder) or {}
    if not output.is_quantized and not manifest.get("pruned_experts"):
        raise MoequantError(f"{output.name} is not quantized: its config has no 4-bit quantization_config")
    if source.is_quantized:
        raise MoequantError(
            f"--source {source.name} is itself quantized; give the model that {output.name} was made from"
        )
    if not manifest and candidate.architecture.num_experts < original.architecture.num_experts:
        raise MoequantError(
            f"{output.name} has fewer experts than its source, and no {MANIFEST} to say which were kept"
        )
    changes = Changes.of(manifest, original.architecture, output.folder)
    expected = Pruned(as_written(original), changes.dropped) if changes.dropped else as_written(original)
    _check_config(candidate, expected)
    _check_accounting(candidate, expected if changes.dropped else original)
    packed = _count_packed_experts(candidate) if output.is_quantized else 0
    _check_hashes(output.folder, manifest.get("sha256", {}))
    _check_tokenizer(candidate, original, trust_remote_code)
    probe = run_probe(original, candidate, changes, device, trust_remote_code, progress)
    return Verification(len(original.checkpoint.tensors.entries), packed, len(manifest.get("sha256", {})), probe)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    nested = {f"text_config.{key}": value for key, value in (config.get("text_config") or {}).items()}
    flat = {key: value for key, value in config.items() if key != "text_config"} | nested
    flat = {key.replace("torch_dtype", "dtype"): value for key, value in flat.items()}  # transformers renamed it
    return {key: value for key, value in flat.items() if not key.endswith((*_FREE_CONFIG_KEYS, "transformers_version"))}


def _check_config(candidate: StoredModel, written: StoredModel) -> None:
    expected, actual = _settings(written.config), _settings(candidate.config)
    for key in sorted(expected.keys() | actual.keys(), key=lambda key: (key != "model_type", key)):
        if expected.get(key) != actual.get(key):
            raise MoequantError(
                f"the config of {candidate.checkpoint.name} does not match its source: {key} is {actual.get(key)!r}, "
                f"and should be {expected.get(key)!r}"
            )


def _check_accounting(candidate: StoredModel, original: StoredModel) -> None:
    """Both have a whole language model, or listing the rest would fail. The rest must be the same."""
    carried, found = original.carried_tensors(), candidate.carried_tensors()
    for name in sorted(set(found) - set(carried)):
        raise MoequantError(f"{candidate.checkpoint.name} holds {name}, which its source does not account for")
    for name in carried:
        expected, actual = (model.checkpoint.read(name) for model in (original, candidate))
        assert isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)  # no width was given
        if not torch.equal(expected.flatten().view(torch.uint8), actual.flatten().view(torch.uint8)):
            raise MoequantError(f"{name} in {candidate.checkpoint.name} differs from its source")


def _count_packed_experts(candidate: StoredModel) -> int:
    architecture, checkpoint = candidate.architecture, candidate.checkpoint
    modules = [
        f"{candidate.prefix}layers.{index}.{module}"
        for index in architecture.moe_layers
        for expert in range(architecture.num_experts)
        for module in expert_modules(architecture, expert)
    ]
    assert checkpoint.format
    suffixes = [suffix for suffix in checkpoint.format.suffixes if suffix != "g_idx"]  # engines do without that one
    unpacked = [
        module for module in modules if any(f"{module}.{suffix}" not in checkpoint.tensors for suffix in suffixes)
    ]
    if unpacked:
        raise MoequantError(
            f"{len(unpacked):,} of the {len(modules):,} expert matrices of {checkpoint.name} are not wholly packed, "
            f"such as {unpacked[0]}"
        )
    return len(modules)


def _check_hashes(folder: Path, expected: dict[str, str]) -> None:
    found = file_hashes(folder, [name for name in expected if (folder / name).is_file()])
    for name in (name for name in expected if found.get(name) != expected[name]):
        raise MoequantError(f"{folder / name} has changed since it was written")


def _check_tokenizer(candidate: StoredModel, original: StoredModel, trust_remote_code: bool) -> None:
    """transformers picks a tokenizer's class partly by model type, so equal files do not settle this."""
    if not original.checkpoint.has_tokenizer:
        return
    expected, actual = (model.checkpoint.tokenizer(trust_remote_code) for model in (original, candidate))
    same_ids = expected(_TOKENIZER_SAMPLE)["input_ids"] == actual(_TOKENIZER_SAMPLE)["input_ids"]
    if not same_ids or (expected.chat_template, expected.eos_token_id) != (actual.chat_template, actual.eos_token_id):
        raise MoequantError(f"the tokenizer or chat template of {candidate.checkpoint.name} differs from its source's")
