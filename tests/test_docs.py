"""Every `moequant` command that the docs show runs, on a tiny model."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from moequant.benchmark.engines import Session
from tests.evaluation.task_rows import write_rows, write_task_data

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODELS = {"MODEL", "$MODEL", "ibm-granite/granite-3.1-1b-a400m-instruct", "Qwen/Qwen3-30B-A3B"}
OUTPUTS = ("OUT", "OTHER", "granite-w4", "granite-w4-dense4")
# Less work, where a command does not say how much.
SHORTER = {
    "quantize": {"--samples": 2, "--seq-len": 32},
    "eval": {"--samples": 1, "--seq-len": 16},
    "generate": {"--max-new-tokens": 2},
    "bench": {"--rounds": 1},
}


def commands(page):
    blocks = re.findall(r"^```bash\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    lines = (line.removeprefix("scripts/setup.sh ") for block in blocks for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("moequant ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, source, quantized, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("moequant.benchmark.kernel_timing._ceilings", lambda *_: (1e10, 1e11))
    monkeypatch.setattr("moequant.benchmark.kernel_timing._BALLAST_BYTES", 1 << 16)
    # A process for each model would import torch anew. tests/benchmark/test_latency.py starts real ones.
    monkeypatch.setattr("moequant.benchmark.latency.open_session", lambda at: contextlib.nullcontext(Session(at)))
    model = source("qwen3_moe", max_position_embeddings=32768, num_attention_heads=4, head_dim=32)
    made = tmp_path / "made"
    assert run_cli("quantize", model, "-o", made, "--recipe", "rtn").returncode == 0
    for name in OUTPUTS:
        shutil.copytree(made, name)
    write_rows(tmp_path / "mine.jsonl", [{"text": "The tide comes in, and goes out again. " * 30}])
    for name in ("chinese.txt", "code.txt"):
        (tmp_path / name).write_text(f"{name}: 潮汐每天涨落两次。\n" * 50, encoding="utf-8")

    for words in commands(page):
        words, redirected = (words[:-2], words[-1]) if ">" in words else (words, None)
        if "-o" in words:
            shutil.rmtree(words[words.index("-o") + 1], ignore_errors=True)
        extra = dict(SHORTER.get(words[0], {}))
        if {"--tasks", "--suite"} & {*words}:
            extra |= {"--task-data": write_task_data(tmp_path / "rows"), "--limit": 1}
        added = [word for pair in extra.items() if pair[0] not in words for word in pair]
        run = run_cli(*(model if word in MODELS else word for word in words), *added)
        is_gated = any(word.startswith("--fail-above") for word in words)
        assert run.returncode in ((0, 3) if is_gated else (0,)), (words, run.stderr)
        if redirected:
            Path(redirected).write_text(run.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
