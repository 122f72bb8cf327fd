"""The streamed backward pass against autograd through transformers' whole model."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from moequant.calibration import backprop, gradients
from moequant.checkpoint.output import OutputFolder
from moequant.models.streamed import StreamedModel
from moequant.pipeline.job import open_source
from moequant.progress import SILENT
from moequant.system.ranks import ALONE
from tests.tiny import random_ids

BLOCK = 64


def output_gradients(folder, ids):
    """By module, [T, N]: of the cross-entropy against labels that are drawn from the model's own predictions."""
    model, outputs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    for name, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
    logits = model(ids).logits[:, 1:].flatten(0, 1)
    draws = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(0))
    labels = (logits.detach().softmax(-1).cumsum(-1) < draws).sum(-1)
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    found = torch.autograd.grad(loss, list(outputs.values()))
    return {name: gradient.flatten(0, -2) for name, gradient in zip(outputs, found, strict=True)}


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
def test_the_output_fisher_is_that_of_the_whole_model(source, tmp_path, monkeypatch, family):
    # Several blocks to a module, several pieces to a row, and several batches to a layer.
    monkeypatch.setattr(gradients, "_LARGEST_BLOCK", BLOCK)
    monkeypatch.setattr(backprop, "_POSITIONS_AT_ONCE", 20)
    monkeypatch.setattr(backprop, "_TOKENS_AT_ONCE", 96)
    path, ids = source(family, torch_dtype="float32"), random_ids(rows=3, length=48)
    model, expected = StreamedModel(open_source(path), torch.device("cpu")), output_gradients(path, ids)
    folder = OutputFolder(tmp_path)
    folder.work.mkdir()
    gradients.write_fishers(backprop.Backprop(model, ids, folder, ALONE, False, SILENT), dense=True)
    layers = [load_file(gradients.fisher_file(folder, index)) for index in range(2)]

    assert {"self_attn.o_proj", "mlp.experts"} < layers[1].keys()
    for index, fishers in enumerate(layers):
        for name, blocks in fishers.items():
            rows = expected[f"{index}.{name}"].double()
            rows = rows[rows.norm(dim=1) > 1e-12]
            weights = 1 / rows.norm(dim=1)
            wanted = torch.stack([part.T * weights @ part for part in rows.split(blocks.shape[1], 1)])
            assert (blocks / blocks.norm() - wanted / wanted.norm()).norm() < 1e-3, (index, name)
            # A row's first query has a gradient of mere rounding noise, whose weight swamps the mean's divisor.
            if not name.startswith("self_attn.q_"):
                assert blocks.norm() == pytest.approx((wanted / weights.sum()).norm().item(), rel=1e-3)
