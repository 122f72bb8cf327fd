"""Check and time the GPU kernels beside their peers, with no network, within a time limit.

    python scripts/gpu_check.py --vllm path/to/vllm --json gpu.json
    python scripts/gpu_check.py --contenders moequant --tune     also time the tiles that are not shipped
    python scripts/gpu_check.py --rehearse                       tiny shapes on a CPU; its times mean nothing

First every contender is compared with the reference, many at once, which is also when they compile. Then each is timed
alone, and the candidate tiles last. Every job is a process of its own, so one that fails to load, crashes or hangs
costs only its results. The exit status is 1 if a shipped kernel is wrong or was not timed, or if int4 peers were asked
for and some row has none.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout is enough: nothing need be installed

from scripts.gpu_checks import jobs, report
from scripts.gpu_checks.compiling import FORMATS
from scripts.gpu_checks.problems import SHAPES, Shape
from scripts.gpu_checks.workers import run_jobs

JOB_BYTES = 4e9  # of device memory, on average
TUNING_JOBS = 3  # for each shape, since compiling the candidates takes longer than timing them


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--vllm", type=Path, help="the vllm folder of an unpacked wheel, for Marlin and vLLM's kernels")
    parser.add_argument("--contenders", nargs="+", choices=jobs.CONTENDERS, default=list(jobs.CONTENDERS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, help="default: the powers of two from 1 to 4096")
    parser.add_argument("--tune", action="store_true", help="also time the candidate tiles of gpu_checks/tuning.py")
    parser.add_argument("--formats", action="store_true", help="also check every dtype, width and group size")
    parser.add_argument("--seconds", type=float, default=570, help="stop by then, with whatever is done")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    options.tokens = options.tokens or ([1, 9] if options.rehearse else [2**i for i in range(13)])
    return options


def choose_jobs(options, settings):
    """In the order in which they are timed."""
    shapes = {"rehearsal": Shape(128, 128, 2, 1)} if options.rehearse else {s: SHAPES[s] for s in options.shapes}
    chosen = {
        f"{name} on {model}": (jobs.measure, settings, name, model, shape)
        for model, shape in shapes.items()
        for name in options.contenders
    }
    for model, shape in shapes.items() if options.tune else ():
        for part in range(TUNING_JOBS):
            chosen[f"candidates {part} on {model}"] = jobs.tune, settings, slice(part, None, TUNING_JOBS), model, shape
    for form in FORMATS if options.formats else ():
        chosen[f"moequant in {form}"] = jobs.check_format, settings, *form
    return chosen


def main():
    options, start = parse_arguments(), time.monotonic()
    settings = jobs.Settings(options.tokens, options.vllm, options.rehearse)
    [machine] = run_jobs({"machine": (jobs.describe_machine, settings)}, options.seconds)
    if "failure" in machine:
        print(machine["failure"], file=sys.stderr)
        return 1
    at_once, records = max(1, min(os.cpu_count(), int(machine["memory_bytes"] // JOB_BYTES))), []
    try:
        for record in run_jobs(choose_jobs(options, settings), options.seconds - (time.monotonic() - start), at_once):
            records.append(record)
    finally:
        lines = ",\n".join(map(json.dumps, records))
        options.json.write_text(f'{{"machine": {json.dumps(machine)}, "records": [\n{lines}\n]}}\n')
    print("A rehearsal on a CPU: the times mean nothing." if options.rehearse else machine["device"])
    print(report.table(records, machine), *report.problems(records), sep="\n")
    reasons = report.reasons_to_fail(records, options.contenders)
    print(*reasons, sep="\n", file=sys.stderr)
    return int(bool(reasons))


if __name__ == "__main__":
    raise SystemExit(main())
