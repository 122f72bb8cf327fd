"""`moequant eval` with tasks, against plain lm-eval."""

import json
import shutil
import sqlite3
from contextlib import closing

import datasets
import lm_eval
import numpy as np
import pytest
import torch
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import moequant
from moequant import MoequantError
from moequant.checkpoint.reader import Checkpoint
from moequant.evaluation import backends, tasks
from moequant.evaluation.cache import digest
from moequant.evaluation.harness import SharedPrefixLM
from moequant.evaluation.suites import TaskChoice
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from tests.evaluation.task_rows import PERPLEXITY_TASK, SUBJECTS, write_rows, write_task_data
from tests.tiny import edit_tensors, make_tiny

SMALL = {"samples": 1, "seq_len": 16}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def small_index(include_path=None):
        """lm-eval's whole index takes as long to build as all these tests."""
        return TaskManager(
            include_path=[*tasks._common_index().include_path, *filter(None, [include_path])], include_defaults=False
        )

    tasks._common_index()
    monkeypatch.setattr(tasks, "TaskManager", small_index)
    monkeypatch.setattr(tasks, "_whole_index", tasks._common_index)
    monkeypatch.setattr(HFLM, "max_gen_toks", 8)


@pytest.fixture(scope="module")
def task_data(tmp_path_factory):
    return write_task_data(tmp_path_factory.mktemp("task-data"))


def plain_lm_eval(folder, task_data, monkeypatch, names, **options):
    """Stock transformers under lm-eval's own model class. Only the download is replaced."""

    def download(path, name):
        files = (task_data / path.partition("/")[2]).glob("*.jsonl")
        rows = {file.stem: [json.loads(line) for line in file.read_text().splitlines()] for file in files}
        return {
            split: datasets.Dataset.from_list([r for r in rows[split] if r.get("subject", name) == name])
            for split in rows
        }

    with monkeypatch.context() as patch:
        patch.setattr(datasets, "load_dataset", download)
        patch.setattr(HFLM, "get_model_info", lambda self: {})  # it asks the Hub
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        model = HFLM(str(folder), device="cpu")
        return lm_eval.simple_evaluate(
            model, tasks=names, task_manager=tasks._common_index(), bootstrap_iters=0, **options
        )


def test_scores_and_flips_are_those_of_plain_lm_eval(source, task_data, tmp_path, monkeypatch):
    original = source("mixtral", torch_dtype="float32")
    other = make_tiny(tmp_path / "other", "mixtral", seed=1, torch_dtype="float32")
    (other / "tokenizer.json").write_text("the source's is used")
    names, options = ["mmlu_anatomy", "gsm8k"], {"num_fewshot": 1, "limit": 12}
    result = moequant.evaluate(original, other, tasks=names, task_data=task_data, **SMALL, **options)
    shutil.copy(original / "tokenizer.json", other)

    plain = [plain_lm_eval(folder, task_data, monkeypatch, names, **options) for folder in (original, other)]
    for ours, theirs in zip((result["baseline"], *result["candidates"]), plain, strict=True):
        assert ours["tasks"]["mmlu_anatomy"]["acc"] == pytest.approx(theirs["results"]["mmlu_anatomy"]["acc,none"])
        assert ours["tasks"]["gsm8k"]["acc"] == theirs["results"]["gsm8k"]["exact_match,strict-match"]
    before, after = ([np.argmax([r[0] for r in s["filtered_resps"]]) for s in p["samples"][names[0]]] for p in plain)
    flipped = sum(a != b for a, b in zip(before, after, strict=True))
    assert result["candidates"][0]["tasks"]["mmlu_anatomy"]["flipped"] == flipped > 0

    # Random models score next to nothing, so every answer is compared too, as the cache holds it.
    kept = []
    for file in (tmp_path / "cache").rglob("*.sqlite"):
        with closing(sqlite3.connect(file)) as database:
            kept += [(key, json.loads(value)) for key, value in database.execute("SELECT * FROM results")]
    for theirs in plain:
        for name, kind in zip(names, ("loglikelihood", "generate_until"), strict=True):
            for sample in theirs["samples"][name]:
                for arguments, (answer,) in zip(sample["arguments"], sample["resps"], strict=True):
                    expected = answer if name == "gsm8k" else [pytest.approx(answer[0], abs=2e-4), answer[1]]
                    assert (f"{digest([kind, arguments])}-0", expected) in kept


def test_mmlu_by_subject_from_the_command_line(source, quantized, task_data, run_cli, tmp_path):
    models = source("granitemoe"), quantized("granitemoe")
    flags = ("--tasks", "mmlu", "--limit", 2, "--task-data", task_data, "--samples", 1, "--seq-len", 16)
    ended = run_cli("eval", *models, *flags, "--by-subject", "--json", tmp_path / "eval.json")
    result = json.loads((tmp_path / "eval.json").read_text())
    baseline, candidate = result["baseline"]["tasks"]["mmlu"], result["candidates"][0]["tasks"]["mmlu"]

    assert ended.returncode == 0 and "mmlu, 0-shot, 58 questions" in ended.stdout
    assert all(f"mmlu_{subject} " in ended.stdout for subject in SUBJECTS) and len(SUBJECTS) == 57
    assert candidate["acc"] == pytest.approx(candidate["metrics"]["acc,none"])
    assert candidate["difference"] == pytest.approx(candidate["acc"] - baseline["acc"])
    assert candidate["flipped"] == sum(subject["flipped"] for subject in candidate["subtasks"].values())
    assert baseline["at_chance"] and "is no better than chance (25%)" in ended.stderr
    assert "it/s" not in ended.stderr


def test_an_interrupted_run_resumes_and_the_baseline_is_kept(source, quantized, task_data, tmp_path, monkeypatch):
    counts, loglikelihood = [], SharedPrefixLM.loglikelihood

    def interrupted_in_its_second_call(self, requests, **options):
        counts.append(len(requests))
        if counts == [4 * 32, 4 * 8]:
            raise KeyboardInterrupt
        return loglikelihood(self, requests, **options)

    def run(candidate=None, rows=task_data, **options):
        counts.clear()
        return moequant.evaluate(
            source(), candidate or quantized(), tasks="mmlu_anatomy", task_data=rows, **SMALL, **options
        )

    monkeypatch.setattr(SharedPrefixLM, "loglikelihood", interrupted_in_its_second_call)
    with pytest.raises(KeyboardInterrupt):
        run()
    resumed = run()
    assert counts == [4 * 8, 4 * 32, 4 * 8]
    assert run() == resumed and counts == []
    run(shutil.copytree(quantized(), tmp_path / "another"), limit=3)
    assert counts == [4 * 3]
    run(limit=3, num_fewshot=1)
    assert counts == [4 * 3, 4 * 3]

    edited = shutil.copytree(task_data, tmp_path / "edited")
    rows = [json.loads(line) for line in (edited / "mmlu/test.jsonl").read_text().splitlines()]
    write_rows(edited / "mmlu/test.jsonl", [*rows[:-1], rows[-1] | {"question": "Another?"}])
    run(rows=edited)
    assert counts == [4, 4]


def test_a_suite_with_a_perplexity_task_and_an_unweighted_group(source, quantized, task_data, run_cli, tmp_path):
    pair = {"group": "pair", "task": ["mmlu_anatomy", "mmlu_virology"]}
    pair |= {"aggregate_metric_list": [{"metric": "acc", "weight_by_size": False}]}
    suite = {"text": {"task": str(tmp_path / "prose.yaml")}, "both": {"task": str(tmp_path / "pair.yaml"), "limit": 9}}
    for name, content in {"prose": PERPLEXITY_TASK, "pair": pair, "suite": suite}.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(content))
    flags = ("--suite", tmp_path / "suite.yaml", "--task-data", task_data, "--samples", 1, "--seq-len", 16)
    ended = run_cli("eval", source(), quantized(), *flags, "--json", tmp_path / "eval.json")
    scores = json.loads((tmp_path / "eval.json").read_text())["candidates"][0]["tasks"]

    assert scores["text"]["acc"] is None and "difference" not in scores["text"]
    assert f"{scores['text']['metrics']['bits_per_byte,none']:.4g}" in ended.stdout
    subjects = [subject["acc"] for subject in scores["both"]["subtasks"].values()]
    assert subjects[0] != subjects[1]
    assert scores["both"]["acc"] == pytest.approx(sum(subjects) / 2) == scores["both"]["metrics"]["acc,none"]


def test_probabilities_that_are_nan_are_not_scored(source, task_data, tmp_path):
    broken = shutil.copytree(source(), tmp_path / "broken")
    newline = HFLM(str(source()), device="cpu").tok_encode("\n")[0]
    edit_tensors(broken, lambda tensors: tensors["model.embed_tokens.weight"][newline].fill_(torch.nan))
    (tmp_path / "line.txt").write_text("one line that fidelity finds sound")
    with pytest.raises(MoequantError, match="probabilities on mmlu_virology are not numbers"):
        moequant.evaluate(
            source(), broken, data=tmp_path / "line.txt", tasks="mmlu_virology", task_data=task_data, **SMALL
        )


def test_a_source_too_large_for_memory_is_refused(source, quantized, monkeypatch):
    monkeypatch.setattr(backends, "free_memory", lambda device: 1000)
    with pytest.raises(MoequantError, match="need a whole model in memory"):
        moequant.evaluate(source(), quantized(), tasks="mmlu")


ROW = {"question": "Why?", "subject": "anatomy", "choices": list("wxyz"), "answer": 0}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, r"lacks .*mmlu.test\.jsonl"),
        ("\n", "is empty"),
        (json.dumps(ROW) + "\n{", "line 2: not valid JSON"),
        (json.dumps(ROW) + '\n{"question": "Why?"}', "line 2: every row must be an object with the same keys"),
        (json.dumps(ROW | {"subject": "virology"}), "no rows with the subject anatomy"),
        ('{"question": "Why?"}', r"does not say which; use .*mmlu.anatomy"),
        ('{"subject": "anatomy"}', "cannot prepare mmlu_anatomy .*'question' is undefined"),
    ],
)
def test_faulty_task_data_is_named(task_data, tmp_path, content, cause):
    file = shutil.copytree(task_data, tmp_path / "data") / "mmlu/test.jsonl"
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(MoequantError, match=cause):
        tasks.prepare_task(TaskChoice("mmlu_anatomy", "mmlu_anatomy"), tmp_path / "data")


def test_a_part_may_have_a_folder_of_its_own(tmp_path):
    for split in ("test", "dev"):
        text = json.dumps({key: ROW[key] for key in ("question", "choices", "answer")})
        (tmp_path / "mmlu/anatomy").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"mmlu/anatomy/{split}.jsonl").write_bytes(f"\ufeff{text}\r\n\r\n".encode())
    requests = tasks.prepare_task(TaskChoice("mmlu_anatomy", "mmlu_anatomy"), tmp_path).requests
    assert [request.args[1] for request in requests] == [" A", " B", " C", " D"]
    assert "Why?\nA. w\n" in requests[0].args[0]


@pytest.mark.parametrize(
    ("choice", "cause"),
    [(TaskChoice("mmul", "mmul"), "did you mean mmlu"), (TaskChoice("a", "mmlu_anatomy", 3), "exceeds the 2")],
)
def test_a_task_that_cannot_be_asked_is_named(task_data, choice, cause):
    with pytest.raises(MoequantError, match=cause):
        tasks.prepare_task(choice, task_data)


def test_lm_eval_knows_the_model_by_name(source, quantized, task_data):
    requests = tasks.prepare_task(TaskChoice("a", "mmlu_anatomy", 1, 2), task_data).requests
    packed = get_model("moequant").create_from_arg_string(f"pretrained={quantized()}", {"device": "cpu"})
    dequantized = StreamedModel(StoredModel(Checkpoint(quantized())), torch.device("cpu")).whole()
    expected = HFLM(dequantized, tokenizer=str(source()), softmax_dtype="float32").loglikelihood(requests)
    assert [score for score, _ in packed.loglikelihood(requests)] == pytest.approx([s for s, _ in expected], abs=0.15)
    with pytest.raises(MoequantError, match="takes no peft"):
        get_model("moequant").create_from_arg_string(f"pretrained={quantized()},peft=adapter")
