"""Time every command and every Python entry point, on a small model, a trained one, and layers of real size.

    python -m scripts.speed CONFIGS WORK [CASE]... --json FILE

CONFIGS holds Qwen3-30B-A3B.json and Qwen3.5-35B-A3B.json, the models' config.json. Each case replaces only its own
result in FILE.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

import moequant
from scripts.random_model import write_random_model
from scripts.timed import keep_result, timed

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SMALL = {"vocab_size": 49280, "hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "num_experts": 16}
_SMALL |= {"bos_token_id": 0, "eos_token_id": 0}
# name: (config, changes to it)
CASES = {
    "small": ("Qwen3-30B-A3B", _SMALL),
    "granite": None,
    "128-experts": ("Qwen3-30B-A3B", {"num_hidden_layers": 1}),
    "256-experts": ("Qwen3.5-35B-A3B", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}),
}
_PROMPT, _NEW_TOKENS, _SAMPLES = "Explain tides.", 32, 2


def prepare_source(name, args):
    if not CASES[name]:
        return GRANITE
    folder, (file, changes) = args.work / name, CASES[name]
    if not folder.exists():
        settings = json.loads((args.configs / f"{file}.json").read_text())
        write_random_model(folder, AutoConfig.for_model(**settings.get("text_config", settings) | changes), 1)
        AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)
    return folder


def steps(source, output):
    """By name: the command's arguments, and the same job in Python. Calibrated recipes are scripts/scale.py's."""

    def generate():
        ids = AutoTokenizer.from_pretrained(output).apply_chat_template(
            [{"role": "user", "content": _PROMPT}], add_generation_prompt=True, return_tensors="pt"
        )
        moequant.load(output).generate(**ids, max_new_tokens=_NEW_TOKENS, do_sample=False)

    few = ["--samples", str(_SAMPLES)]
    bench = ["--prompt-lengths", "32", "--new-tokens", "8", "--rounds", "1"]
    return {
        "inspect": (["inspect", source], lambda: moequant.inspect(source)),
        "inspect --data": (
            ["inspect", source, "--data", "bundled", *few],
            lambda: moequant.inspect(source, data="bundled", samples=_SAMPLES),
        ),
        "quantize": (
            ["quantize", source, "-o", output, "--recipe", "rtn"],
            lambda: moequant.quantize(source, output, recipe="rtn"),
        ),
        "verify": (["verify", output, "--source", source], lambda: moequant.verify(output, source)),
        "eval": (
            ["eval", source, output, *few, "--no-cache"],
            lambda: moequant.evaluate(source, output, samples=_SAMPLES, cache=False),
        ),
        "load": (None, lambda: moequant.load(output)),
        "generate": (["generate", output, _PROMPT, "--max-new-tokens", str(_NEW_TOKENS)], generate),
        "bench": (["bench", source, output, *bench], None),
    }


def run_case(name, args):
    output, result = args.work / f"{name}-w4", {}
    for step, (arguments, call) in steps(prepare_source(name, args), output).items():
        result[step] = {}
        for way in ("command", "python"):
            if step == "quantize":
                shutil.rmtree(output, ignore_errors=True)
            if way == "command" and arguments:
                result[step] |= timed([sys.executable, "-m", "moequant", *arguments], args.work / f"{name}.log")
            elif way == "python" and call:
                start = time.process_time()
                call()
                result[step]["python_cpu_seconds"] = round(time.process_time() - start, 1)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for entry_point in moequant.__all__:  # the Python times leave imports out
        getattr(moequant, entry_point)
    for name in args.cases or CASES:
        keep_result(args.json, name, run_case(name, args))


if __name__ == "__main__":
    main()
