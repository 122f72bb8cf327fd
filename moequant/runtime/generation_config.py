"""How a checkpoint asks to be sampled."""

import warnings
from typing import Any

from transformers import GenerationConfig

from moequant.checkpoint.hub import read_json
from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError


def read_generation_config(checkpoint: Checkpoint) -> Any:
    """From its generation_config.json. As in transformers, its config stands in if that is absent or is not JSON."""
    try:
        settings = read_json(file) if (file := checkpoint.folder / "generation_config.json").is_file() else None
    except MoequantError as error:
        if not isinstance(error.__cause__, ValueError):
            raise
        warnings.warn(f"{error}; the generation settings in config.json are used", stacklevel=2)
        settings = None
    try:
        if settings is not None:
            return GenerationConfig.from_dict(settings)
        return GenerationConfig.from_model_config(dict(checkpoint.config))
    except (AttributeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise MoequantError(f"the generation settings of {checkpoint.name} are not valid: {reason}") from error
