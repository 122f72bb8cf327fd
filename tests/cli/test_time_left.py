import re

import pytest
from rich.console import Console

import moequant
from moequant.cli import terminal
from moequant.progress import Progress


@pytest.fixture
def times_shown(monkeypatch, capsys):
    """times_shown(progress, description, seconds) tracks steps that take those seconds, and reads the bar."""
    clock = [0.0]
    monkeypatch.setattr(terminal, "monotonic", lambda: clock[0])
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    monkeypatch.setattr(terminal, "err", Console(force_terminal=True))

    def track(progress, description, seconds):
        for step in progress.track(seconds, description):
            clock[0] += step
        return re.findall(r"so far, (.*? left(?: in all)?)", capsys.readouterr().err)

    return track


def test_the_time_left_covers_every_pass_and_follows_the_pace(times_shown):
    progress = terminal.TerminalProgress()
    progress.expect([("Resumed past", 50), ("First", 1), ("Second", 3), ("Last", 0.5)], steps=2)
    assert times_shown(progress, "First", [10, 10]) == ["about 01:20 left in all", "about 01:10 left in all"]
    # Twice as slow as expected, so the last pass will be too.
    assert times_shown(progress, "Second", [60, 60]) == [f"about {t} left in all" for t in ("01:10", "01:20", "00:20")]
    assert times_shown(progress, "Unexpected", [5, 5])[1] == "about 00:25 left in all"
    assert times_shown(progress, "Last", [7, 7])[1:] == ["00:07 left", "00:00 left"]


@pytest.mark.parametrize(
    ("recipe", "options"), [("rtn", {}), ("per-expert-awq", {"target_size": "1MB", "samples": 4, "seq_len": 32})]
)
def test_a_run_makes_the_passes_that_it_announces(source, tmp_path, recipe, options):
    announced, made = [], []

    class Recording(Progress):
        def expect(self, passes, steps):
            announced.extend((description, steps) for description, cost in passes if cost > 0)

        def track(self, steps, description):
            made.append((description, len(steps)))
            return steps

    moequant.quantize(source(), tmp_path / "w4", recipe=recipe, progress=Recording(), **options)
    assert announced == made != []
