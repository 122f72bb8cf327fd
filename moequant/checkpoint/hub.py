"""Finding a model by folder or Hub name. The config can be had without the weights."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError

from moequant.errors import MoequantError
from moequant.sizes import format_size

# Other copies of the weights, which are neither downloaded nor carried into an output.
OTHER_WEIGHTS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data"),
    *("*.bin.index.json", "consolidated*", "original/*"),
)
_CONFIG_LIMIT = 16_000_000  # bytes; real ones with long `ignore` lists reach a few MB
_JSON_LIMIT = 64_000_000  # the manifest of a model with a trillion weights takes 5 MB


def read_json(path: Path, limit: int = _JSON_LIMIT) -> dict[str, Any]:
    if path.stat().st_size > limit:
        raise MoequantError(f"{path} is past the limit of {format_size(limit)} for such a file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise MoequantError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise MoequantError(f"{path} must hold a JSON object")
    return content


def fetch_config(model: str | Path) -> dict[str, Any]:
    """The config of a folder, a Hub name or a bare config file."""
    path = Path(model).expanduser()
    if path.suffix == ".gguf":
        raise MoequantError(f"{model} is a GGUF file, which is already converted; use the safetensors original")
    if path.is_dir():
        path = path / "config.json"
        if not path.is_file():
            raise MoequantError(f"{model} has no config.json: it is not a model, or its run did not finish")
    elif not path.is_file():
        path = _download(huggingface_hub.hf_hub_download, model, filename="config.json")
    if path.stat().st_size > _CONFIG_LIMIT:
        raise MoequantError(f"{path} is too large to be a config (over 16 MB); give the model's folder")
    return read_json(path)


def fetch_folder(model: str | Path) -> Path:
    """The folder that holds the model, downloaded if need be."""
    path = Path(model).expanduser()
    if path.is_file():
        raise MoequantError(f"{model} is a file; give the folder that holds the config and the weights")
    if path.is_dir():
        return path
    return _download(huggingface_hub.snapshot_download, model, ignore_patterns=list(OTHER_WEIGHTS))


def is_at_hand(model: str | Path) -> bool:
    """Whether its weights can be read without a download."""
    path = Path(model).expanduser()
    if not path.exists():
        config = huggingface_hub.try_to_load_from_cache(str(model), "config.json")
        path = Path(config).parent if isinstance(config, str) else path
    return any(path.glob("*.safetensors"))


def _download(download: Callable[..., Any], model: str | Path, **options: Any) -> Path:
    try:
        return Path(download(str(model), **options))
    except HFValidationError as error:
        raise MoequantError(f"no such model: {model} is not a folder, and not a Hub name") from error
    except GatedRepoError as error:
        raise MoequantError(f"{model} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except OSError as error:  # every HTTP and connection error of the Hub client is one
        reason = str(error).strip().splitlines()[0]
        raise MoequantError(
            f"no such model: {model} is not a folder, and the Hub did not give it ({reason})"
        ) from error
