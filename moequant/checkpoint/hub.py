"""Finding a model by folder or Hub name. The config can be had without the weights."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from moequant.errors import MoequantError, brief
from moequant.system.sizes import format_size

# Other copies of the weights, which are neither downloaded nor carried into an output.
OTHER_WEIGHTS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data"),
    *("*.bin.index.json", "consolidated*", "original/*"),
)
_CONFIG_LIMIT = 16_000_000  # bytes; real ones with long `ignore` lists reach a few MB
_JSON_LIMIT = 64_000_000  # the manifest of a model with a trillion weights takes 5 MB
_LONGEST_WAIT = 86_400  # seconds

# People set these to billions to mean "never", and past 24 days opening a connection overflows. Capped on import, so
# that it holds for what transformers, datasets and lm-eval fetch too.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_WAIT)


def read_json(path: Path, limit: int = _JSON_LIMIT) -> dict[str, Any]:
    if not path.is_file():
        raise MoequantError(f"{path} is missing")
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
        if not path.is_file() and path.with_name("adapter_config.json").exists():
            raise MoequantError(f"{model} is an adapter, not a whole model; merge it into its base model first")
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


def local_folder(model: str | Path) -> Path | None:
    """The folder that holds its weights, if they can be read without a download."""
    path = Path(model).expanduser()
    if not path.exists():
        config = huggingface_hub.try_to_load_from_cache(str(model), "config.json")
        path = Path(config).parent if isinstance(config, str) else path
    return path if any(path.glob("*.safetensors*")) else None


def is_at_hand(model: str | Path) -> bool:
    return local_folder(model) is not None


def fetch_file(model: str, name: str) -> Path | None:
    """One file of a Hub model. None if it has no such file, or if the Hub is out of reach and the cache has none."""
    try:
        return _download(huggingface_hub.hf_hub_download, model, filename=name)
    except MoequantError as error:
        if isinstance(error.__cause__, RemoteEntryNotFoundError | LocalEntryNotFoundError | RepositoryNotFoundError):
            return None
        raise


def _download(download: Callable[..., Any], model: str | Path, **options: Any) -> Path:
    try:
        return Path(download(str(model), **options))
    except HFValidationError as error:
        raise MoequantError(f"no such model: {model} is not a folder, and not a Hub name") from error
    except GatedRepoError as error:
        raise MoequantError(f"{model} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except RepositoryNotFoundError as error:
        raise MoequantError(
            f"no such model: {model} is not a folder, and the Hub shows none of that name; if it is private, run "
            "`hf auth login`"
        ) from error
    except RemoteEntryNotFoundError as error:
        raise MoequantError(
            f"{model} has no {options.get('filename', 'such file')} on the Hub; if it is an adapter or a GGUF copy, "
            "use the merged safetensors model"
        ) from error
    except Exception as error:  # those of its HTTP library and of its transfer engine share no narrower class
        raise MoequantError(
            f"{model} is not a folder, and downloading it from the Hub failed ({brief(error)}); files that did arrive "
            "are kept for the next try"
        ) from error
