import functools
import os
import subprocess
import sys

import pytest

import moequant
from tests.tiny import make_tiny


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """source(family, **config) is the folder of a tiny checkpoint. It is shared: copy it before changing it."""

    @functools.cache
    def make(family="mixtral", **changes):
        return make_tiny(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def quantized(source, tmp_path_factory):
    """quantized(family, **options) is the folder of `source(family)` after `moequant.quantize`. It is shared too."""

    @functools.cache
    def make(family="mixtral", recipe="rtn", **options):
        output = tmp_path_factory.mktemp(f"{family}-w4")
        calibration = {} if recipe == "rtn" else {"samples": 16, "seq_len": 64}
        return moequant.quantize(source(family), output, recipe=recipe, **calibration | options).path

    return make


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command in this process, and return it as `subprocess.run` would."""
    from moequant.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moequant", *map(str, arguments)])
        monkeypatch.setattr(os, "environ", os.environ.copy())
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capsys.readouterr())

    return run
