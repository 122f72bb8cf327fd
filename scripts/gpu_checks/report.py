"""The GPU check's records, for a terminal.  python -m scripts.gpu_checks.report FILE  prints a saved run's."""

import json
import sys
from pathlib import Path

INT4_PEERS = ("marlin", "humming", "vllm int4")
BF16_PEERS = ("torch bf16", "vllm bf16")


def best_times(records):
    """By (model, routing, tokens): the least work, and the microseconds of each contender's fastest right variant."""
    rows = {}
    for record in records:
        if record.get("right") and "microseconds" in record:
            work = {key: record[key] for key in ("weight_bytes", "flops")}
            _, times = rows.setdefault((record["model"], record["routing"], record["tokens"]), (work, {}))
            times[record["contender"]] = min(times.get(record["contender"], float("inf")), record["microseconds"])
    return dict(sorted(rows.items()))


def table(records, machine):
    """Microseconds beside the roofline's floor; then our share of that floor, and our speed over the best peers'."""
    rows = {}
    for case, (work, times) in best_times(records).items():
        floor = max(work["weight_bytes"] / machine["copy_bytes_per_us"], work["flops"] / machine["bf16_flops_per_us"])
        row = rows[case] = {column: f"{time:.1f}" for column, time in {"floor": floor, **times}.items()}
        if ours := times.get("moequant"):
            row["of floor"] = f"{floor / ours:.0%}"
            for column, peers in {"over int4": INT4_PEERS, "over bf16": BF16_PEERS}.items():
                if timed := [times[peer] for peer in peers if peer in times]:
                    row[column] = f"{min(timed) / ours:.2f}x"
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [f"{'microseconds':16} {'routing':7} {'tokens':>6}" + "".join(f"{column:>11}" for column in columns)]
    for (model, routing, tokens), row in rows.items():
        lines.append(f"{model:16} {routing:7} {tokens:6}" + "".join(f"{row.get(each, '-'):>11}" for each in columns))
    return "\n".join(lines)


def problems(records):
    """One line for each distinct thing that went wrong, beginning with its job."""
    lines = []
    for record in records:
        job = record["job"] + (f", variant {record['variant']}" if "variant" in record else "")
        if "failure" in record:
            lines.append(f"{job}: {record['failure']}")
        elif record.get("right") is False:
            lines.append(f"{job}: wrong answers with {'signed' if record['signed_scales'] else 'positive'} scales")
        elif record.get("contender") in ("moequant", "candidates") and not record["repeats_exactly"]:
            lines.append(f"{job}: two runs differ")
    return list(dict.fromkeys(lines))


def reasons_to_fail(records, contenders):
    """A peer or a candidate that fails is no reason, as long as every row has something to be compared with."""
    reasons = [f"Failed: {line}" for line in problems(records) if line.startswith("moequant")]
    rows = [times for _, times in best_times(records).values()]
    if set(contenders) & set(INT4_PEERS) and not (rows and all(times.keys() & set(INT4_PEERS) for times in rows)):
        reasons.append("Failed: no int4 peer ran on some of the problems")
    return reasons


if __name__ == "__main__":
    run = json.loads(Path(sys.argv[1]).read_text())
    print(run["machine"]["device"], table(run["records"], run["machine"]), *problems(run["records"]), sep="\n")
