"""The docs' commands run on a tiny model, what they name exists, and their figures are the measured ones."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path
from statistics import geometric_mean

import pytest
import yaml

from moequant.benchmark.engines import Session
from moequant.recipe import load_recipe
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


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def table_rows(page):
    lines = page.read_text(encoding="utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


def commands(page):
    lines = (line.removeprefix("scripts/setup.sh ") for block in blocks(page, "bash") for line in block.splitlines())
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


def test_the_readme_lists_every_page():
    linked = re.findall(r"^\|.*", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE)
    assert {*re.findall(r"\(docs/([\w-]+\.md)\)", "".join(linked))} == {page.name for page in PAGES[1:]}


def test_the_files_that_the_docs_name_exist():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    files = re.findall(r"(?<![\w/])(?:moequant|scripts|tests|eval)/[\w./-]*[\w/]", text)
    modules = re.findall(r"python -m ([\w.]+)", text)
    assert files and modules
    named = [*files, *(f"{module.replace('.', '/')}.py" for module in modules)]
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in ("moequant", "scripts") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_imports_work():
    lines = [line for page in PAGES for block in blocks(page, "python") for line in block.splitlines()]
    names = {}
    exec("\n".join(line for line in lines if line.startswith(("from ", "import "))), names)
    assert {"moe_forward", "prepare_experts", "prepare_linear", "Routing"} <= names.keys()


def test_the_reference_has_every_recipe_key_and_its_default(tmp_path):
    rows = [row for row in table_rows(ROOT / "docs/recipes.md") if row[-3] != "Key"]
    documented = {"stages": {}}
    section = documented
    for *stage, keys, defaults, _ in rows:
        if any(stage):
            section = documented["stages"].setdefault(stage[0].split("`")[1], {})
        values = [yaml.safe_load(value.strip("`")) if value else "" for value in defaults.split(", ")]
        section.update(zip(keys.replace("`", "").split(", "), values, strict=True))
    (tmp_path / "all.yaml").write_text(yaml.safe_dump({"stages": dict.fromkeys(documented["stages"])}))
    assert load_recipe(tmp_path / "all.yaml").as_dict() == documented
    assert load_recipe("max-quality").as_dict()["stages"].keys() <= documented["stages"].keys()


@pytest.mark.parametrize("name", ["README.md", "docs/results.md"])
def test_each_row_of_kl_is_a_measured_run(name):
    runs = json.loads((ROOT / "eval/results/accuracy.json").read_text())["runs"].values()
    measured = [[run["kl"][text] for text in ("wiki", "chat", "zh")] for run in runs]
    measured = [pytest.approx([*kl, geometric_mean(kl)], abs=0.00051) for kl in measured]
    rows = [[float(cell) for cell in row if re.fullmatch(r"\d\.\d{3}", cell)] for row in table_rows(ROOT / name)]
    shown = [row[:4] for row in rows if len(row) >= 4]
    assert shown
    assert [row for row in shown if row not in measured] == []
