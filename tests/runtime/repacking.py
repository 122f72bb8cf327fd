import copy
import re
import shutil

from moequant.checkpoint.reader import Checkpoint
from moequant.formats.compressed_tensors import FORMAT
from moequant.schemes.packing import PackedWeight
from tests.tiny import edit_config, edit_tensors


def repacked(checkpoint, folder, bits):
    """A copy in which the named modules, which must be 128 wide, are rounded to these bits."""
    shutil.copytree(checkpoint, folder)

    def pack(tensors):
        source = Checkpoint(checkpoint)
        for module, width in bits.items():
            weight = source.read(f"{module}.weight", 128)
            weight = weight.dequantize() if isinstance(weight, PackedWeight) else weight
            scales = weight.abs().amax(1, keepdim=True) / (2 ** (width - 1) - 1.5)
            packed = PackedWeight.from_integers((weight.float() / scales).round(), scales, width)
            tensors.pop(f"{module}.weight", None)
            tensors.update({f"{module}.{suffix}": part for suffix, part in FORMAT.encode(packed).items()})

    def declare(config):
        quantization, groups = config["quantization_config"], {}
        for module, width in bits.items():
            groups[module] = copy.deepcopy(quantization["config_groups"]["group_0"]) | {"targets": [module]}
            groups[module]["weights"].update(num_bits=width, group_size=128)
        quantization["config_groups"] = groups | quantization["config_groups"]
        quantization["ignore"] = [
            each
            for each in quantization["ignore"]
            if not any(re.match(each.removeprefix("re:"), name) for name in bits)
        ]

    edit_tensors(folder, pack)
    edit_config(folder, declare)
    return folder
