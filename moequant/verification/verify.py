"""Is an output whole, and does it still answer like its source? Only the files on disk are believed."""

from dataclasses import dataclass
from pathlib import Path

import torch

from moequant.checkpoint.manifest import MANIFEST, file_hashes, read_manifest
from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.evaluation.fidelity import Fidelity
from moequant.models.stored import StoredModel, expert_modules
from moequant.progress import SILENT, Progress
from moequant.system.devices import choose_device
from moequant.verification.changes import Changes
from moequant.verification.config_check import check_config, check_quantization_config
from moequant.verification.copy_check import check_passthrough_tensors, check_side_files
from moequant.verification.probe import run_probe

_TOKENIZER_SAMPLE = "Tides rise twice a day: 12.4 h apart.\n\n    def f(x): return x['a']  # 潮汐, Größe"


@dataclass(frozen=True)
class Verification:
    source_tensors: int
    expert_matrices: int  # every one of which is packed; none in a model that is only pruned
    hashed_files: int
    probe: Fidelity
    source_checksums: list[str]  # of each layer, and then of the rest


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
    if not manifest and original.is_tied and not candidate.is_tied:
        raise MoequantError(f"{output.name} has a head of its own, and no {MANIFEST} to say how it was rotated")
    written = changes.apply(original, device)
    check_config(candidate, written)
    check_passthrough_tensors(candidate, written)
    packed = _count_packed_experts(candidate) if output.is_quantized else 0
    _check_hashes(output, manifest.get("sha256", {}))
    check_quantization_config(candidate, manifest)
    check_side_files(output, source)
    _check_tokenizer(candidate, original, trust_remote_code)
    recorded = manifest.get("source_checksums")
    probe, checksums = run_probe(original, candidate, changes, recorded, device, trust_remote_code, progress)
    return Verification(len(source.tensors.entries), packed, len(manifest.get("sha256", {})), probe, checksums)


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


def _check_hashes(output: Checkpoint, expected: dict[str, str]) -> None:
    folder = output.folder
    found = file_hashes(folder, [name for name in expected if (folder / name).is_file()])
    for name in (name for name in expected if found.get(name) != expected[name]):
        raise MoequantError(f"{folder / name} has changed since it was written")
    for name in (name for name in output.tensors.files if expected and name not in expected):
        raise MoequantError(f"{folder / name} is not one of the files that were written, and engines would read it")


def _check_tokenizer(candidate: StoredModel, original: StoredModel, trust_remote_code: bool) -> None:
    """transformers picks a tokenizer's class partly by model type, so equal files do not settle this."""
    if not original.checkpoint.has_tokenizer:
        return
    expected, actual = (model.checkpoint.tokenizer(trust_remote_code) for model in (original, candidate))
    same_ids = expected(_TOKENIZER_SAMPLE)["input_ids"] == actual(_TOKENIZER_SAMPLE)["input_ids"]
    if not same_ids or (expected.chat_template, expected.eos_token_id) != (actual.chat_template, actual.eos_token_id):
        raise MoequantError(f"the tokenizer or chat template of {candidate.checkpoint.name} differs from its source's")
