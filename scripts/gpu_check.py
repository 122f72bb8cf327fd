"""Check, tune and time the GPU kernels beside their peers, with no network, within a time limit.

    python scripts/gpu_check.py --vllm path/to/vllm --json gpu.json
    python scripts/gpu_check.py --rehearse          tiny shapes on a CPU; its times mean nothing

First every contender is compared with the reference, many at once, which also fills the compilers' caches. Then each
is timed alone. The contender "quantizer" stands apart: it is the solver's kernels beside their torch versions, and
the seconds that `moequant.quantize` takes for a layer. Every job is a process of its own, so one that fails to load,
crashes or hangs costs only its results.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout is enough: nothing need be installed

from scripts.gpu_checks import jobs, quantizer, report
from scripts.gpu_checks.compiling import FORMATS
from scripts.gpu_checks.problems import SHAPES, Shape
from scripts.gpu_checks.workers import run_jobs


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), help="rewritten as results arrive")
    parser.add_argument("--vllm", type=Path, help="the vllm folder of an unpacked wheel, for Marlin and vLLM's kernels")
    contenders = [*jobs.CONTENDERS, "quantizer"]
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, help="default: the powers of two from 1 to 8192")
    parser.add_argument("--seconds", type=float, default=570, help="stop by then, with whatever is done")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    options.tokens = options.tokens or ([1, 9] if options.rehearse else [2**i for i in range(14)])
    return options


def main():
    options = parse_arguments()
    start, records = time.monotonic(), []
    shapes = {"rehearsal": Shape(128, 128, 2, 1)} if options.rehearse else {s: SHAPES[s] for s in options.shapes}
    settings = jobs.Settings(options.tokens, options.vllm, options.rehearse)

    def run(batch, seconds, at_once=1):
        for record in run_jobs(batch, seconds, at_once):
            records.append(record)
            if "failure" in record:
                print(f"{record['job']}: {record['failure']}", file=sys.stderr)
            draft = options.json.with_name(options.json.name + ".part")
            draft.write_text(json.dumps({"rehearsal": options.rehearse, "records": records}))
            draft.replace(options.json)

    def seconds_left():
        return options.seconds - (time.monotonic() - start)

    run({"machine": (jobs.describe_machine, settings)}, seconds_left())
    if "failure" in records[-1]:
        return 1
    machine = records[-1]

    if "quantizer" in options.contenders:
        options.contenders.remove("quantizer")
        until = seconds_left() * (0.7 if options.contenders else 0)  # what must be left for the others
        run({"check moequant's solver": (quantizer.measure_kernels, settings, shapes)}, (seconds_left() - until) / 3)
        with tempfile.TemporaryDirectory() as folder:  # made here, since a job that runs out of time is killed
            run({"time moequant.quantize": (quantizer.time_layers, settings, Path(folder))}, seconds_left() - until)

    checks = {
        f"check {name} on {model}": (jobs.measure, settings, name, {model: shape}, False)
        for name in options.contenders
        for model, shape in shapes.items()
    }
    if "moequant" in options.contenders and not options.rehearse:
        checks |= {f"check moequant in {form}": (jobs.check_format, settings, *form) for form in FORMATS}
    run(checks, seconds_left() / 2, at_once=max(1, min(os.cpu_count(), int(machine["memory_bytes"] // 7e9))))

    working = [name for name in options.contenders if any(r.get("contender") == name for r in records)]
    for done, name in enumerate(working):
        share = seconds_left() * min(1, 1.5 / (len(working) - done))  # few use all of theirs
        run({f"time {name}": (jobs.measure, settings, name, shapes, True)}, share)

    print("A rehearsal on a CPU: the times mean nothing." if options.rehearse else machine["device"])
    print(report.table(records, machine))
    for line in quantizer.summary(records):
        print(line)
    problems = report.problems(records)
    print("\n".join(problems))
    return int(any("moequant" in problem.split(":")[0] for problem in problems))


if __name__ == "__main__":
    raise SystemExit(main())
