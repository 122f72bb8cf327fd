"""The file formats, by the name that `--format` and a config's `quant_method` give them."""

from moequant.formats.auto_formats import AwqFormat, GptqFormat
from moequant.formats.base import Format
from moequant.formats.compressed_tensors import FORMAT

FORMATS: dict[str, Format] = {each.name: each for each in (FORMAT, AwqFormat(), GptqFormat())}
