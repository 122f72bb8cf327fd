"""A damaged or hostile manifest gets one line from every command that reads it."""

import functools
import json
import operator
import os
import shutil

import pytest

from tests.cli.test_quantize import assert_refused
from tests.tiny import edit_json

ABSENT = object()
EXPERTS = ("layers", 1, "experts")


@pytest.fixture
def folder(quantized, tmp_path):
    return shutil.copytree(quantized("mixtral", "per-expert-gptq", prune=0.25), tmp_path / "out")


def assert_every_reader_says(message, run_cli, folder, model):
    short = "--samples", 1, "--seq-len", 8, "--no-cache"
    page = "--html", folder.parent / "page.html"
    commands = ("verify", folder, "--source", model), ("inspect", folder, *page), ("eval", model, folder, *short)
    for arguments in (*commands, (*commands[-1], *page)):
        assert_refused(run_cli(*arguments), message)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("format_version",), "1", "`format_version` must be a whole number"),
        (("sha256",), ["a"], "`sha256` must be an object"),
        (("sha256", "../elsewhere"), "0", "a file outside its folder"),
        (("sha256", "/elsewhere"), "0", "a file outside its folder"),
        (("rotation_seed",), 10**30, "`rotation_seed` must be a whole number"),
        (("pruned_experts",), "many", "`pruned_experts` must be"),
        (("recipe_name",), "\ud800", "`recipe_name` must be text"),
        (("recipe", "stages"), ABSENT, "`recipe.stages` is missing"),
        (("schemes", "parts"), {"lm_head": 4}, "`schemes.parts.lm_head` must be an object"),
        (("data", 0, "rows"), 0, "`data[0].rows` must be a whole number from 1"),
        (("data", 0, "tokens"), 1, "fewer tokens than rows"),
        (("layers",), [], "do not each report on every expert"),
        (("layers", 0, "index"), 1, "not numbered in order"),
        ((*EXPERTS, "error", "down", 0), float("nan"), "must be a finite number"),
        ((*EXPERTS, "tokens"), [1], "do not each report on every expert"),
        ((*EXPERTS, "starved"), [99], "`starved` lists an expert that does not exist"),
    ],
)
def test_a_wrong_value_is_named(run_cli, folder, source, path, value, message):
    def edit(manifest):
        owner = functools.reduce(operator.getitem, path[:-1], manifest)
        owner.pop(path[-1]) if value is ABSENT else operator.setitem(owner, path[-1], value)

    edit_json(folder / "moequant.json", edit)
    assert_every_reader_says(message, run_cli, folder, source())


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "not valid JSON"), ("[" * 100_000, "not valid JSON"), ("[]", "must hold a JSON object"), (None, "64 MB")],
    ids=["empty", "deep", "list", "huge"],
)
def test_a_file_that_is_no_manifest(run_cli, folder, source, content, message):
    (folder / "moequant.json").write_text(content or "")
    if content is None:
        os.truncate(folder / "moequant.json", 10**10)
    assert_every_reader_says(message, run_cli, folder, source())


def test_the_weights_run_whatever_the_manifest_says(run_cli, folder):
    arguments = "generate", folder, "Hi", "--max-new-tokens", 3, "--expert-cache", "60kB"
    expected = run_cli(*arguments)
    (folder / "moequant.json").write_text(json.dumps({"format_version": 1, "layers": [{"experts": 3}]}))
    actual = run_cli(*arguments)
    assert (actual.returncode, actual.stdout) == (0, expected.stdout)
