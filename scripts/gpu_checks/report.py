"""The GPU check's records, for a terminal."""


def table(records, machine):
    """Microseconds of each contender's fastest right variant, beside our shipped choice and the roofline's floor."""
    rows = {}
    for record in records:
        if record.get("right") and record["microseconds"] is not None:
            memory, arithmetic = record["weight_bytes"], record["flops"]
            floor = max(memory / machine["copy_bytes_per_us"], arithmetic / machine["bf16_flops_per_us"])
            row = rows.setdefault((record["model"], record["routing"], record["tokens"]), {"floor": floor})
            for column in ["shipped"] * (record["variant"] == "shipped") + [record["contender"]]:
                row[column] = min(row.get(column, float("inf")), record["microseconds"])
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [f"{'microseconds':16} {'routing':7} {'tokens':>6}" + "".join(f"{column:>12}" for column in columns)]
    for (model, routing, tokens), row in sorted(rows.items()):
        cells = "".join(f"{row[column]:12.1f}" if column in row else f"{'-':>12}" for column in columns)
        lines.append(f"{model:16} {routing:7} {tokens:6}{cells}")
    return "\n".join(lines)


def problems(records):
    """One line for each distinct thing that went wrong, beginning with its job."""
    lines = []
    for record in records:
        job = record["job"] + (f", variant {record['variant']}" if "variant" in record else "")
        if "failure" in record:
            lines.append(f"{job}: {record['failure']}")
        elif record.get("right") is False:
            scales = "signed" if record["signed_scales"] else "positive"
            lines.append(f"{job}: wrong answers on {record['model']} with {scales} scales")
        elif record.get("contender") == "moequant" and not record["repeats_exactly"]:
            lines.append(f"{job}: two runs differ on {record['model']}")
    return list(dict.fromkeys(lines))
