"""Measure the expert cache on a CPU. docs/results.md has the figures.

    python -m scripts.expert_cache hits   OUT DATA   --json FILE     hit rates beside LRU, LFU and the optimum
    python -m scripts.expert_cache timing OUT SOURCE --json FILE     time and memory beside accelerate (Linux)

OUT is a quantized checkpoint and SOURCE its original. DATA holds wikitext2/test.txt, gsm8k/test.jsonl and
texts/{chat_selfinstruct.jsonl,zh_xquad.txt,de_xquad.txt}. Each part replaces only its own results in FILE.
"""

import argparse
from pathlib import Path

import torch

from moequant.benchmark.machine import describe_machine
from scripts.cache_checks import hit_rates, offloading
from scripts.timed import keep_result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("hits", "timing"))
    parser.add_argument("checkpoint", metavar="OUT")
    parser.add_argument("other", metavar="DATA|SOURCE")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--trace", type=Path, help="hits: an .npz file that keeps OUT's routing for the next call")
    parser.add_argument("--rounds", type=int, default=3, help="timing: requests for each contender and state")
    args = parser.parse_args()

    if args.part == "hits":
        result = hit_rates.measure(args.checkpoint, Path(args.other), args.trace)
    else:
        result = describe_machine(torch.device("cpu")) | offloading.measure(args.checkpoint, args.other, args.rounds)
    keep_result(args.json, args.part, result)


if __name__ == "__main__":
    main()
