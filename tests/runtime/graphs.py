"""CUDA graphs for a CPU: torch's operators are noted with their tensors, and repeated without any Python between."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moequant.runtime import packed_model
from moequant.runtime.graph import capture, generation
from moequant.runtime.graph.trial import tried_decoder


class Tape(TorchDispatchMode):
    """As in a real graph, whatever a step does not read from a tensor stays as it was when recorded."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    def __init__(self, device):
        pass

    def record(self, run):
        run()
        with Tape() as tape:
            result = run()
        return lambda: tape.replay() or result


def watch_graphs(monkeypatch, device):
    """Returns a list that gets each new graph's count of replays, but for a trial's. On a CPU the graphs are tapes."""
    replays, recorder = [], capture.Recorder if device.type == "cuda" else TapeRecorder

    class Counting(recorder):
        def record(self, run):
            replay, number = super().record(run), len(replays)
            assert replay is not run
            replays.append(0)

            def counted():
                replays[number] += 1
                return replay()

            return counted

    def uncounted_trial(model):
        before, decoder = len(replays), tried_decoder(model)
        del replays[before:]
        return decoder

    monkeypatch.setattr(generation, "tried_decoder", uncounted_trial)
    monkeypatch.setattr(capture, "Recorder", Counting)
    monkeypatch.setattr(generation, "has_graphs", lambda _: True)
    monkeypatch.setattr(packed_model, "generating", contextlib.nullcontext)  # the CPU's own shortcuts
    return replays
