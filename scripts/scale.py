"""Time `moequant quantize` on random weights: layers of real size, and ten times the layers, experts and tokens.

    python -m scripts.scale CONFIGS WORK [CASE]... --json FILE

CONFIGS holds Qwen3-30B-A3B.json and Mixtral-8x7B-v0.1.json, the models' config.json. Each case replaces only its own
result in FILE. docs/results.md has the figures.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from transformers import AutoConfig

from scripts.random_model import write_random_model
from scripts.timed import keep_result, timed

_NARROW = {"vocab_size": 4096, "hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64}
_NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 24, "num_experts": 32}
_QWEN, _MIXTRAL = "Qwen3-30B-A3B", "Mixtral-8x7B-v0.1"
# name: (config, changes to it, windows of 512 tokens or the default)
CASES = {
    "narrow": (_QWEN, _NARROW, 16),
    "layers-x10": (_QWEN, _NARROW | {"num_hidden_layers": 240}, 16),
    "experts-x10": (_QWEN, _NARROW | {"num_experts": 320}, 16),
    "tokens-x10": (_QWEN, _NARROW, 160),
    "qwen3-30b-layer": (_QWEN, {"num_hidden_layers": 1}, None),
    "mixtral-layer": (_MIXTRAL, {"num_hidden_layers": 1}, 64),
}


def run_case(name, args):
    source, changes, samples = CASES[name]
    config = AutoConfig.for_model(**json.loads((args.configs / f"{source}.json").read_text()) | changes)
    folder = args.work / name
    options = write_random_model(folder / "source", config, samples)
    command = [sys.executable, "-m", "moequant", "quantize", folder / "source", "-o", folder / "w4"]
    command += ["--recipe", args.recipe, "--data", options["data"], "--samples", str(options["samples"])]
    cost = timed(command, args.work / f"{name}.log")
    shutil.rmtree(folder)
    return {"recipe": args.recipe, "tokens": options["samples"] * options["seq_len"], **cost}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--recipe", default="per-expert-gptq")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    for name in args.cases or CASES:
        keep_result(args.json, name, run_case(name, args))


if __name__ == "__main__":
    main()
