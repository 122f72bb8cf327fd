"""Outputs give the right logits in stock vLLM and stock transformers, in an environment without moequant.

Set MOEQUANT_ALL_ENGINE_CASES=1 to run every family in every setting.
With MOEQUANT_DATA set, the checkpoints cut down from real configs are run too.
"""

import functools
import json
import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import moequant
from moequant.checkpoint.manifest import read_manifest
from moequant.formats.targets import experts_differ
from tests.engines.sources import SOURCES, family_of, make_source
from tests.planning.test_budget import smallest
from tests.real_configs import REAL_CONFIGS
from tests.reference import dequantized_copy, stock_logits
from tests.tiny import edit_tensors, random_ids
from tests.vllm_environment import VLLM_PYTHON, needs_vllm

IDS = random_ids()
pytestmark = needs_vllm


@dataclass(frozen=True)
class Case:
    source: str
    dense_bits: int | None = 16
    recipe: str = "rtn"
    group_size: int | None = None
    format: str = "compressed-tensors"
    prune: float | None = None
    expert_bits: int | None = None
    spare_bytes: int | None = None  # over the smallest --target-size
    mixed_experts: bool = False
    exchanged: bool = False  # two experts of the last layer change places after the run

    def __str__(self):
        return "-".join(str(value) for value in vars(self).values() if value)

    @property
    def family(self):
        return family_of(self.source)

    @property
    def needs_stand_in(self):
        is_packed = self.expert_bits != 16
        is_odd = self.format == "awq" or self.family.startswith(("deepseek_v", "kimi", "glm", "llama4"))
        return is_packed and (is_odd or not vllm_has_a_kernel())

    @property
    def is_refused(self):
        if self.family.startswith("llama4"):
            return self.dense_bits == 4 and self.format != "compressed-tensors"
        return (self.family, self.format) == ("phimoe", "gptq")


EXCHANGED = Case("qwen3_moe", exchanged=True)
CALIBRATED = (
    Case("granitemoe", recipe="per-expert-awq"),
    Case("mixtral", 4, "max-quality", group_size=64),
    Case("qwen3_moe", 4, "per-expert-gptq", group_size=32),
    Case("granitemoe", prune=0.25),
    Case("qwen3_moe", prune=0.25, expert_bits=16),
    Case("qwen2_moe", 4, spare_bytes=6_000),  # group sizes that differ by layer, and a packed head
)
EVERY_FAMILY = [Case(family, dense_bits) for family in SOURCES for dense_bits in (16, 4)]
IN_TRANSFORMERS = [*CALIBRATED, Case("deepseek_v3", 8), *(case for case in EVERY_FAMILY if case.dense_bits == 4)]
# vLLM has no 8-bit kernel for a CPU.
IN_TRANSFORMERS += [Case("qwen2_moe", None, spare_bytes=90_000), Case("qwen3_moe", 4, expert_bits=8)]
IN_VLLM = [*CALIBRATED, Case("deepseek_v3", 4), Case("deepseek_v3", 4, format="awq"), Case("qwen3_moe", format="gptq")]
IN_VLLM += [Case("mixtral", spare_bytes=4_000, mixed_experts=True)]  # transformers refuses it; vLLM must not
if os.environ.get("MOEQUANT_ALL_ENGINE_CASES"):
    IN_TRANSFORMERS, IN_VLLM = (list(dict.fromkeys(cases + EVERY_FAMILY)) for cases in (IN_TRANSFORMERS, IN_VLLM))
    SMALLER = [Case(family, prune=0.25, expert_bits=bits) for family in SOURCES for bits in (4, 16)]
    SMALLER += [Case(family, 4, spare_bytes=6_000) for family in SOURCES]
    IN_TRANSFORMERS, IN_VLLM = (list(dict.fromkeys(cases + SMALLER)) for cases in (IN_TRANSFORMERS, IN_VLLM))
    EXPORTS = [replace(case, format=format) for case in EVERY_FAMILY for format in ("awq", "gptq")]
    IN_VLLM += [case for case in EXPORTS if case not in IN_VLLM and not case.is_refused]
CUT_DOWN = [Case(name, recipe="per-expert-awq") for name in REAL_CONFIGS]
IN_TRANSFORMERS, IN_VLLM = IN_TRANSFORMERS + CUT_DOWN, IN_VLLM + CUT_DOWN
# transformers has no class for Kimi-K2: it runs the model repository's own code.
IN_TRANSFORMERS = [case for case in IN_TRANSFORMERS if case.family != "kimi_k2"]


def vllm_has_a_kernel():
    processor = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    return "amx_tile" in processor or ("AuthenticAMD" in processor and "avx512_bf16" in processor)


def exchange_experts(tensors):
    for first in [name for name in tensors if ".layers.1." in name and ".experts.0." in name]:
        second = first.replace(".experts.0.", ".experts.1.")
        tensors[first], tensors[second] = tensors[second], tensors[first]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """prepared(case) is its folder, and the log-probabilities of its dequantized weights and of its source."""

    @functools.cache
    def prepare(case):
        folder = tmp_path_factory.mktemp(case.family)
        source = make_source(folder / "source", case.source)
        options = {key: value for key, value in vars(case).items() if key not in ("source", "exchanged")}
        if (spare := options.pop("spare_bytes")) is not None:
            options["target_size"] = smallest(source, folder / "w4", dense_bits=case.dense_bits) + spare
        output = moequant.quantize(source, folder / "w4", samples=8, seq_len=64, **options).path
        assert case.mixed_experts == experts_differ(read_manifest(output)["schemes"])
        plain = output if case.expert_bits == 16 else dequantized_copy(output, folder / "plain")
        models = plain, dequantized_copy(source, folder / "plain source")
        if case.exchanged:
            edit_tensors(output, exchange_experts)
        return output, *(stock_logits(model, IDS)[:, :-1].log_softmax(-1) for model in models)

    return prepare


@pytest.fixture(scope="module")
def share_of_error(request, prepared, tmp_path_factory):
    """share_of_error(engine, case): how far the engine lies from the stored weights, if their source lies at 1."""

    @functools.cache
    def run(engine):
        """One start of the engine serves every case that was selected."""
        tests = [item.callspec.params for item in request.session.items if item.path == request.path]
        cases = [test["case"] for test in tests if test["engine"] == engine]
        stand_ins = [case for case in cases if engine == "vllm" and case.needs_stand_in]
        stock = [case for case in cases if case not in stand_ins]
        folder = tmp_path_factory.mktemp(engine)
        (folder / "ids.json").write_text(json.dumps(IDS.tolist()))
        command = [VLLM_PYTHON, "-I", Path(__file__).with_name("stock_engine.py"), engine, folder / "ids.json", folder]
        command += [*(prepared(case)[0] for case in stock), "--stand-in", *(prepared(case)[0] for case in stand_ins)]
        ended = subprocess.run(command, capture_output=True, text=True)
        return ended, {case: folder / f"{number}.pt" for number, case in enumerate(stock + stand_ins)}

    def share(engine, case):
        ended, results = run(engine)
        assert ended.returncode == 0, ended.stderr[-3000:]
        assert results[case].exists(), results[case].with_suffix(".txt").read_text()
        _, dequantized, source = prepared(case)
        return distance_of_most(torch.load(results[case]), dequantized) / distance_of_most(source, dequantized)

    return share


def distance_of_most(actual, expected):
    """What nine tokens in ten stay within. bf16 reroutes a few, and a wrong expert spoils too few to move a median."""
    return (actual - expected).abs().mean(-1).quantile(0.9).item()


@pytest.mark.parametrize(
    ("engine", "case"),
    [*(("transformers", case) for case in IN_TRANSFORMERS), *(("vllm", case) for case in IN_VLLM)],
    ids=str,
)
def test_an_engine_computes_with_the_stored_weights(engine, case, share_of_error):
    assert share_of_error(engine, case) < 0.5


@pytest.mark.parametrize("case", [EXCHANGED], ids=str)
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_two_exchanged_experts_are_told_apart(engine, case, share_of_error):
    assert share_of_error(engine, case) > 2
