import shutil

import torch

from moequant.checkpoint.reader import Checkpoint
from moequant.formats.compressed_tensors import FORMAT
from moequant.formats.targets import Targets
from moequant.models.stored import StoredModel
from moequant.models.written import as_written
from moequant.schemes.packing import PackedWeight
from tests.engines.sources import make_source
from tests.tiny import edit_config, edit_tensors


def test_the_tokenizer_of_a_model_type_that_transformers_does_not_know_loads(source, tmp_path):
    kimi, known = (Checkpoint(folder).tokenizer() for folder in (make_source(tmp_path, "kimi_k2"), source()))
    assert kimi("Tides")["input_ids"] == known("Tides")["input_ids"] != []


def test_a_source_is_dequantized_below_the_rewrite_that_scales_its_weights(source, tmp_path):
    folder, module = shutil.copytree(source("granitemoe"), tmp_path / "packed"), "model.layers.0.self_attn.o_proj"
    packed = PackedWeight.from_integers(torch.randint(-8, 8, (128, 128)), torch.rand(128, 1).bfloat16(), 4)
    plain = shutil.copytree(folder, tmp_path / "plain")
    edit_tensors(plain, lambda tensors: tensors.update({f"{module}.weight": packed.dequantize()}))
    edit_tensors(folder, lambda tensors: tensors.pop(f"{module}.weight"))
    edit_tensors(folder, lambda tensors: tensors.update({f"{module}.{k}": v for k, v in FORMAT.encode(packed).items()}))
    targets = Targets({0: packed.scheme}, {"self_attn.o_proj": {0: packed.scheme, 1: None}}, None, [], [], [], [], [])
    edit_config(folder, lambda config: config.update(quantization_config=FORMAT.config(targets)))

    actual, expected = (
        as_written(StoredModel(Checkpoint(each, dequantize=True))).layer(0)["self_attn.o_proj.weight"]
        for each in (folder, plain)
    )
    assert torch.equal(actual, expected) and not torch.equal(actual, packed.dequantize())
