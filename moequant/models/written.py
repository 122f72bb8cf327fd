"""Families that stock engines load only as another one."""

from moequant.models.deepseek_moe import DeepseekAsQwen2
from moequant.models.granite import GraniteAsMixtral
from moequant.models.stored import StoredModel


def as_written(source: StoredModel) -> StoredModel:
    """The source, in the family that its quantized copy is written as."""
    view = {"granitemoe": GraniteAsMixtral, "deepseek": DeepseekAsQwen2}.get(source.config["model_type"])
    return view(source) if view else source
