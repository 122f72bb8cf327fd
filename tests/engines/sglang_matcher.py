"""SGLang's own code for reading a `quantization_config`, run from the files that scripts/setup_sglang.sh unpacks.

The rest of SGLang needs a GPU, so whatever those files import from it is a blank. Nothing that decides how a module
is matched is among the blanks.
"""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

_PACKAGE = "sglang.srt.layers.quantization"
_COMPRESSED = f"{_PACKAGE}.compressed_tensors"
_REAL = {
    *(f"{_PACKAGE}.{name}" for name in ("base_config", "utils", "gptq.gptq", "awq.awq")),
    *(f"{_COMPRESSED}.{name}" for name in ("utils", "compressed_tensors")),
}


class _Blank:
    def __init__(self, *args, **kwargs):
        pass

    def __bool__(self):  # as the answer to is_hip() and the like
        return False


class _BlankModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (_Blank,), {})


class _Finder:
    def __init__(self, root):
        self._root = Path(root)

    def find_spec(self, name, path=None, target=None):
        if name in _REAL:
            return importlib.util.spec_from_file_location(name, self._root / f"{name.replace('.', '/')}.py")
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.split(".")[0] == "sglang" else None

    def create_module(self, spec):
        return _BlankModule(spec.name)

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def imported_from(root):
    """Yields the modules that hold each format's config class."""
    sys.meta_path.insert(0, finder := _Finder(root))
    try:
        with warnings.catch_warnings(action="ignore"):  # that no GPU was found
            names = {"compressed": "compressed_tensors.compressed_tensors", "gptq": "gptq.gptq", "awq": "awq.awq"}
            modules = {key: importlib.import_module(f"{_PACKAGE}.{name}") for key, name in names.items()}
        yield SimpleNamespace(**modules)
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.split(".")[0] == "sglang"]:
            del sys.modules[name]


def read_config(sglang, quantization, fused):
    """`fused` is the model class's `packed_modules_mapping`, which SGLang's loader adds in this way."""
    classes = {
        "compressed-tensors": sglang.compressed.CompressedTensorsConfig,
        "gptq": sglang.gptq.GPTQConfig,
        "awq": sglang.awq.AWQConfig,
    }
    return classes[quantization["quant_method"]].from_config(quantization | {"packed_modules_mapping": fused})


def expected_scheme(sglang, config, module):
    """The (bits, group size) that SGLang builds a linear layer, the head or a layer's experts for. None is 16 bits."""
    is_experts = module.endswith(".experts")
    if isinstance(config, sglang.compressed.CompressedTensorsConfig):
        found = (config._get_moe_scheme_dict if is_experts else config.get_scheme_dict)(torch.nn.Module(), module)
        return found and (found["weights"].num_bits, found["weights"].group_size)
    if isinstance(config, sglang.gptq.GPTQConfig):
        is_plain = not config.lm_head_quantized if module.endswith("lm_head") else config.is_linear_unquantized(module)
    else:
        names = config.modules_to_not_convert
        is_plain = sglang.awq.is_layer_skipped_awq(module, modules_to_not_convert=names, quant_config=config)
    return None if is_plain else (config.weight_bits, config.group_size)
