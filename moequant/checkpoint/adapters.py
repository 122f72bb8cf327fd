"""Fine-tunes that have not been merged. Reading only the base weights would drop them in silence."""

import re
from pathlib import Path

from moequant.checkpoint.tensor_files import TensorFiles
from moequant.errors import MoequantError

_WEIGHT_FILES = ("adapter*.safetensors", "adapter*.bin", "adapter*.pt", "*lora*.safetensors", "*lora*.bin", "*lora*.pt")
_TENSOR = re.compile(
    r"\.(lora_(a|b|up|down|embedding\w+|magnitude\w+)|base_layer|modules_to_save|ia3_l)(\.|$)", re.IGNORECASE
)
_REMEDY = "merge it first, with peft's merge_and_unload() and then save_pretrained() to a new folder"


def require_merged(tensors: TensorFiles, model: str, is_from_hub: bool) -> None:
    if name := next(filter(_TENSOR.search, tensors.entries), None):
        raise MoequantError(f"{model} holds an adapter among its weights, such as {name}; {_REMEDY}")
    # Pickled files are not downloaded, so on the Hub the adapter's config must speak for them.
    patterns = (*_WEIGHT_FILES, "adapter_config.json") if is_from_hub else _WEIGHT_FILES
    files = [path.name for pattern in patterns for path in sorted(tensors.folder.glob(pattern))]
    files += [file for file, entries in tensors.unread_files().items() if any(map(_TENSOR.search, entries))]
    for file in files:
        if file not in tensors.files:
            raise MoequantError(
                f"{model} holds an adapter beside its weights ({file}), and the fine-tune would be lost; {_REMEDY}. "
                "If the weights already include it, move that file out of the folder"
            )


def adapter_folders(folder: Path) -> list[str]:
    """Subfolders with an adapter, such as a trainer's checkpoints. No engine applies them unasked."""
    return sorted(path.parent.name for path in folder.glob("*/adapter_config.json"))
