"""What stock engines need of a family: to be written as another one, or to have its head stored."""

from moequant.models.architecture import Architecture
from moequant.models.deepseek_moe import DeepseekAsQwen2
from moequant.models.granite import GraniteAsMixtral
from moequant.models.source import ModelSource

_NEVER_TIED_IN_SGLANG = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe")


def as_written(source: ModelSource) -> ModelSource:
    """The source, in the family that its quantized copy is written as."""
    view = {"granitemoe": GraniteAsMixtral, "deepseek": DeepseekAsQwen2}.get(source.config["model_type"])
    return view(source) if view else source


def needs_head_copy(architecture: Architecture) -> bool:
    """Whether SGLang would leave a tied head uninitialised, and say nothing, unless the files hold it too.

    The config stays tied, so the copy takes no memory in vLLM, transformers or `moequant.load`.
    """
    config = architecture.config
    return bool(config.tie_word_embeddings) and config.model_type in _NEVER_TIED_IN_SGLANG


def takes_packed_head(architecture: Architecture) -> bool:
    """vLLM builds some families' heads without the quantization config, and SGLang builds Mixtral's so."""
    family = architecture.family
    return family.listed and not family.plain_head and architecture.config.model_type != "mixtral"
