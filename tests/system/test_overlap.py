import threading
import weakref

import pytest
import torch

from moequant import MoequantError
from moequant.checkpoint import output
from moequant.pipeline import loop as pipeline
from moequant.system.overlap import Background
from tests.pipeline.test_pipeline import files, run


@pytest.mark.parametrize(("enabled", "ahead"), [(False, 0), (True, 1)])
def test_reading_stays_one_ahead_and_keeps_nothing(enabled, ahead):
    asked = []
    with Background(enabled) as background:
        values = background.read_ahead(lambda index: asked.append(index) or torch.tensor(index), range(4))
        for index in range(4):
            value = next(values)
            background.start(int)  # behind every read that has been asked for
            background.wait()
            assert (value.item(), asked[-1]) == (index, min(3, index + ahead))
            alive = weakref.ref(value)
            del value
            assert alive() is None


def test_a_write_that_fails_in_the_background_resumes_to_the_same_bytes(source, tmp_path, monkeypatch):
    model, options = source(num_hidden_layers=3), {"recipe": "per-expert-gptq", "samples": 2}
    expected = files(run(model, tmp_path / "plain", **options).path)
    failing, behind, write = [], [], output.write_atomically

    def write_or_fail(path, *arguments):
        if threading.current_thread() is not threading.main_thread():
            behind.append(path.name)
        if path.name in failing:
            raise MoequantError("no space")
        write(path, *arguments)

    monkeypatch.setattr(pipeline, "can_overlap", lambda _: True)
    monkeypatch.setattr(output, "write_atomically", write_or_fail)
    assert files(run(model, tmp_path / "overlapped", **options).path) == expected
    assert len(behind) == 3 * 2 + 2  # each layer's shard and report, and the stream between layers
    for name in behind.copy():
        failing.append(name)
        with pytest.raises(MoequantError, match="no space"):
            run(model, tmp_path / name, **options)
        failing.clear()
        assert files(run(model, tmp_path / name, **options).path) == expected
