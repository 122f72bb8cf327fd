"""How a checkpoint asks to be sampled."""

from typing import Any

from transformers import GenerationConfig

from moequant.checkpoint.hub import read_json
from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError


def read_generation_config(checkpoint: Checkpoint) -> Any:
    """From its generation_config.json, or else from its config."""
    file = checkpoint.folder / "generation_config.json"
    try:
        if file.is_file():
            return GenerationConfig.from_dict(read_json(file))
        return GenerationConfig.from_model_config(dict(checkpoint.config))
    except (TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise MoequantError(f"the generation settings of {checkpoint.name} are not valid: {reason}") from error
