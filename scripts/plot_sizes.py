"""Draw KL against bytes: --target-size's curve, the fixed recipes and the other tools.

python scripts/plot_sizes.py eval/results/accuracy.json docs/sizes.svg
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter

FIXED = ("rtn", "per-expert-gptq", "per-expert-awq", "max-quality", "group-32", "dense-16")
PEERS = ("llm-compressor", "llm-compressor-strongest", "auto-round-light")


def point(run):
    return run["bytes"] / 1e6, geometric_mean(run["kl"][text] for text in ("wiki", "chat", "zh"))


def main():
    results, picture = sys.argv[1:]
    runs = json.loads(Path(results).read_text())["runs"]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "moequant", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7, 4.4), layout="constrained")
    curve = sorted(point(run) for name, run in runs.items() if name.startswith("size-"))
    axes.plot(*zip(*curve, strict=True), "o-", label="--target-size")
    for label, names, marker in (("Fixed recipes", FIXED, "s"), ("Other tools", PEERS, "^")):
        points = [point(runs[name]) for name in names]
        axes.plot(*zip(*points, strict=True), marker, label=label)
        for name, place in zip(names, points, strict=True):
            offset = (-30, -11) if name == "max-quality" else (6, 0)  # its neighbour is close on the right
            axes.annotate(name, place, xytext=offset, textcoords="offset points", va="center")
    ticks = [0.05, 0.1, 0.2, 0.3]
    axes.set(xlabel="Weights, MB", ylabel="KL from the source, nats", yscale="log", yticks=ticks, yticklabels=ticks)
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.legend()
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
