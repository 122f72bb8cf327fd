import html
import json
import os
import re
import shutil
import subprocess

import pytest

from moequant.benchmark.latency import Case, compare, summarize
from moequant.report.comparison import comparison_page
from moequant.report.curves import Curves
from moequant.report.heat_maps import error_edges, error_map, load_map
from moequant.report.latency import bench_page
from tests.tiny import tiny_config

MARKUP = "<img src=x onerror=\"document.title='run'\">&amp;{{ 7 }}"
CASES = (Case(1, 32), Case(1, 128), Case(4, 32))
# Measures each page, in frames, as the browser lays it out. The pages themselves allow no script.
PROBE = """<script>onload = () => {
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const cells = all(".layer i"), boxes = cells.map(cell => cell.getBoundingClientRect());
    return {
      text: page.body.innerText,
      foreign: all("img, script, link, iframe, [src], [href]").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      verdictFirst: all("table, figure").every(e => page.querySelector("h1").compareDocumentPosition(e) & 4),
      cells: cells.length,
      smallestCell: Math.min(...boxes.flatMap(box => [box.width, box.height])),
      colours: [...new Set(cells.map(cell => frame.contentWindow.getComputedStyle(cell).backgroundColor))],
      curves: all("polyline").map(line => line.getTotalLength()),
    };
  }));
}</script>"""


def bench_result(baseline, candidate):
    """The candidate takes half the time for each token, and twice the time for the first."""

    def timed(name, first, step):
        cases = [summarize(case, [[first * case.prompt_length + step * n for n in range(4)]]) for case in CASES]
        return {"name": str(name), "kernel": "k", "weight_bytes": 2_000_000, "peak_bytes": None, "cases": cases}

    models = [timed(baseline, 0.001, 0.02), timed(candidate, 0.002, 0.01)]
    compare(models[1], models[0])
    return {"hardware": MARKUP, "backend": "hf", "new_tokens": 4, "rounds": 1, "interleaved": True, "models": models}


def eval_result(interval, at_chance=False, failures=(), pruned=0):
    score = {"acc": 0.6, "metric": "acc,none", "metrics": {}, "num_fewshot": 0, "questions": 99, "at_chance": at_chance}
    change = {"difference": sum(interval) / 2, "interval": interval, "flipped": 3, "lost": 2, "gained": 1}
    fidelity = {"tokens": 9, "perplexity": 7.0, "kl": 0.05, "kl_p99": 0.5, "top1_agreement": 0.9}
    common = {"fidelity": {"text": fidelity | {"routing_agreement": [1.0, 0.9]}}, "experts": 8, "pruned_experts": 0}
    pruning = {"experts": 8 - pruned, "pruned_experts": pruned}
    return {
        "baseline": common | {"name": "a", "size": 1000, "tasks": {"mmlu": score}},
        "candidates": [common | pruning | {"name": "b", "size": 300, "tasks": {"mmlu": score | change}}],
        "settings": {"device": "cpu", "dtype": "float32"},
        "warnings": [],
        "failures": list(failures),
    }


@pytest.fixture
def eval_page(source, quantized, run_cli, tmp_path, monkeypatch):
    """Of a candidate and a data file whose names are markup."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    candidate = shutil.copytree(quantized(recipe="per-expert-gptq"), tmp_path / MARKUP)
    text, bench, page = tmp_path / f"{MARKUP}.txt", tmp_path / "bench.json", tmp_path / "eval.html"
    text.write_text("Some text to compare on. " * 9)
    bench.write_text(json.dumps(bench_result(source(), f"{candidate}/")))
    flags = "--data", text, "--samples", 2, "--seq-len", 32, "--fail-above-kl", 0, "--bench", bench, "--html", page
    assert run_cli("eval", source(), candidate, *flags).returncode == 3
    return page


def test_the_eval_page_joins_fidelity_experts_and_speed(eval_page):
    page = eval_page.read_text()
    assert "<img" not in page and MARKUP in html.unescape(page)
    assert re.search("<h1>(.*)</h1>", page)[1].startswith("Failed")
    assert "(ITL), median</th><td>20.0 ms</td><td>10.0 ms</td>" in page
    for part in ("KL, mean", "Tokens per second", "Peak", "error by depth", "calibration tokens of each", "TTFT"):
        assert part in page


@pytest.mark.parametrize(
    ("content", "cause"), [({"rows": []}, "was not written by"), (bench_result("x", "y"), "times none of these")]
)
def test_a_wrong_bench_file_is_refused_before_the_models_are_opened(run_cli, tmp_path, content, cause):
    (tmp_path / "weightless").mkdir()
    (tmp_path / "weightless" / "config.json").write_text("{}")
    (tmp_path / "bench.json").write_text(json.dumps(content))
    flags = "--bench", tmp_path / "bench.json", "--html", tmp_path / "page.html"
    ran = run_cli("eval", tmp_path / "weightless", tmp_path / "absent-too", *flags)
    assert ran.returncode == 1 and cause in ran.stderr


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (eval_result([-0.03, 0.01]), "30% of the source's size, with a mean KL of 0.05. No loss beyond sampling noise"),
        (eval_result([-0.03, -0.01]), "It loses accuracy on mmlu."),
        (eval_result([-0.03, -0.01], at_chance=True), "cannot show a loss"),
        (eval_result([-0.03, 0.01], failures=["too far"]), "Failed"),
        (eval_result([-0.03, 0.01], pruned=2), "KL of 0.05, and has 2 of each layer's 8 experts pruned."),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_show(result, verdict):
    assert verdict in comparison_page(result, {}, None, by_subject=False).verdict


def test_the_bench_page_names_the_cases_that_are_lost():
    page = bench_page(bench_result("a", "b"))
    assert page.verdict == "The candidate is faster than the baseline in 3 of 6 timings."
    assert page.remarks[0].text == "b is 2.00 times as fast in inter-token latency and 0.50 times as fast in TTFT."
    assert "in TTFT at batch 1 with prompt 32, batch 1 with prompt 128, batch 4" in page.remarks[0].advice


def test_bench_writes_a_page_for_one_layer(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("moequant.benchmark.kernel_timing._ceilings", lambda *_: (1e10, 1e11))
    monkeypatch.setattr("moequant.benchmark.kernel_timing._BALLAST_BYTES", 1 << 16)
    (tmp_path / "config.json").write_text(json.dumps(tiny_config("mixtral")))
    flags = "--kernel", "--tokens", "1,8", "--rounds", 1, "--html", tmp_path / "page.html"
    assert run_cli("bench", tmp_path / "config.json", *flags).returncode == 0
    page = (tmp_path / "page.html").read_text()
    assert "of 2 token counts" in page and page.count("<polyline") == 4


def test_colours_follow_the_figures():
    cells = load_map("", {0: [0, 1, 40, 119]}).rows[0]
    assert [cell.colour for cell in cells] == ["none", "load0", "load4", "load6"]
    errors = [0.1 + n / 2000 for n in range(200)] + [50.0]
    colours = [cell.colour for cell in error_map("", {0: errors}, error_edges(errors)).rows[0]]
    assert colours == sorted(colours) and len(set(colours[:-1])) == 8


@pytest.mark.parametrize("points", [[(4, 0.0)], [(1, 0.3), (2, 0.3)], [(n, n**3 / 7) for n in range(1, 62)]])
def test_every_point_lies_inside_its_chart(points):
    chart = Curves("", "", [("", points)], log_x=True)
    assert all(chart.x.start <= chart.x(x) <= chart.x.end for x, _ in points)
    assert all(chart.y.end <= chart.y(y) <= chart.y.start for _, y in points)


def test_pages_in_a_browser(source, eval_page, run_cli, tmp_path):
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not on the PATH")
    pages = []
    for experts in (32, 256):
        folder = source("qwen3_moe", num_experts=experts, hidden_size=32, moe_intermediate_size=32)
        pages.append(tmp_path / f"{experts}.html")
        flags = "--data", tmp_path / f"{MARKUP}.txt", "--seq-len", 64, "--html", pages[-1]
        assert run_cli("inspect", folder, *flags).returncode == 0
    bench_page(bench_result("a", MARKUP)).write(tmp_path / "bench.html")
    pages += [eval_page, tmp_path / "bench.html"]
    frames = "".join(f'<iframe width="1100" srcdoc="{html.escape(page.read_text())}"></iframe>' for page in pages)
    (tmp_path / "probe.html").write_text(f'<!doctype html><meta charset="utf-8">{PROBE}{frames}')

    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    command = [browser, *(f"--{flag}" for flag in flags.split()), "--disable-sync", f"--user-data-dir={tmp_path}/user"]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command += ["--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert [page["cells"] for page in seen] == [2 * 32, 2 * 256, 2 * 2 * 4, 0]
    for page in seen:
        assert MARKUP in page["text"]
        assert (page["foreign"], page["overflow"], page["verdictFirst"]) == (0, 0, True)
        assert min(page["curves"]) > 100
    for page in seen[:3]:
        assert page["smallestCell"] >= 3
        assert len(page["colours"]) > 2 and "rgba(0, 0, 0, 0)" not in page["colours"]
