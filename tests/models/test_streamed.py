import shutil

import pytest
import torch

from moequant.checkpoint.reader import Checkpoint
from moequant.errors import MoequantError
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.models.written import as_written
from tests.reference import stock_logits
from tests.tiny import FAMILIES, edit_tensors, random_ids

CPU = torch.device("cpu")


def streamed_logits(stored, ids):
    model = StreamedModel(stored, CPU)
    hidden = model.embed(ids)
    for index in range(len(stored.architecture.layers)):
        model.layer(index).advance(hidden)
    return model.logits(hidden)


@pytest.mark.parametrize("family", FAMILIES)
def test_streaming_equals_stock_transformers(source, family):
    folder, ids = source(family, torch_dtype="float32"), random_ids(rows=3)
    actual = streamed_logits(as_written(StoredModel(Checkpoint(folder))), ids)
    torch.testing.assert_close(actual, stock_logits(folder, ids), atol=2e-4, rtol=1e-4)


def test_a_sliding_window_is_honoured(source):
    folder, ids = source("mixtral", torch_dtype="float32", sliding_window=8), random_ids(rows=3)
    actual = streamed_logits(StoredModel(Checkpoint(folder)), ids)
    torch.testing.assert_close(actual, stock_logits(folder, ids), atol=2e-4, rtol=1e-4)


def test_routing_is_computed_in_fp32(source):
    layer = StreamedModel(StoredModel(Checkpoint(source("qwen3_moe"))), CPU).layer(0)
    router, hidden = layer.module.mlp.gate, torch.randn(5, 128).bfloat16()
    logits, gates, _ = router(hidden)
    assert gates.dtype == torch.float32
    torch.testing.assert_close(logits.double(), hidden.double() @ router.weight.double().T, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("width", [64, 128, 256])  # gate_up is square at 64, and down at 128
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_read_like_separate_ones(source, tmp_path, width, transposed):
    folder = source("qwen3_moe", moe_intermediate_size=width)
    expected = StoredModel(Checkpoint(folder))

    def fuse(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        for index in range(2):
            for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
                stack = expected.layer(index)[name]
                tensors[f"model.layers.{index}.{name}"] = stack.mT if transposed else stack

    edit_tensors(shutil.copytree(folder, tmp_path / "fused"), fuse)
    torch.testing.assert_close(StoredModel(Checkpoint(tmp_path / "fused")).layer(1), expected.layer(1), atol=0, rtol=0)


def test_a_tensor_of_the_wrong_shape_is_named(source, tmp_path):
    name = "model.layers.1.self_attn.k_proj.weight"
    edit_tensors(
        shutil.copytree(source(), tmp_path / "model"), lambda tensors: tensors.update({name: tensors[name][:5]})
    )
    with pytest.raises(MoequantError, match=r"k_proj.weight is \[5, 128\]"):
        StoredModel(Checkpoint(tmp_path / "model")).layer(1)
