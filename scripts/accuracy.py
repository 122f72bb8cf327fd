"""Quantize one model with our recipes and with other tools, on the same tokens, and score every result alike.

    python -m scripts.accuracy DATA WORK per-expert-awq llm-compressor --peer-python PYTHON

DATA holds wikitext2/{valid,test}.txt and texts/{chat_selfinstruct.jsonl,zh_xquad.txt,de_xquad.txt}. The runs that can
be named are in eval/accuracy_runs.yaml. Each is timed as a whole process on one thread, and is kept in WORK, so that
a later call only does what is missing. docs/results.md describes the protocol.
"""

import argparse
import copy
import json
import shutil
import sys
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file, save_file

from moequant.algorithms.scale_search import fake_quantize
from moequant.checkpoint.manifest import library_versions
from moequant.checkpoint.reader import Checkpoint
from moequant.data.windows import Windows
from moequant.evaluation.fidelity import Trace, compare_traces
from moequant.models.stored import StoredModel
from moequant.models.streamed import StreamedModel
from moequant.models.written import as_written
from moequant.recipe import load_recipe
from moequant.schemes.integer import IntegerScheme
from moequant.system.devices import choose_device
from scripts.timed import timed

RUNS = yaml.safe_load((Path(__file__).parents[1] / "eval" / "accuracy_runs.yaml").read_text())
LENGTH = 512
# name: (file, windows)
TEXTS = {
    "calibration": ("wikitext2/valid.txt", 64),
    "wiki": ("wikitext2/test.txt", 16),
    "chat": ("texts/chat_selfinstruct.jsonl", 8),
    "zh": ("texts/zh_xquad.txt", 8),
    "de": ("texts/de_xquad.txt", 8),
}


def read_windows(name, data, tokenizer):
    file, count = TEXTS[name]
    text = (data / file).read_text(encoding="utf-8")
    if file.endswith(".jsonl"):
        text = "\n\n".join(turn["content"] for line in text.splitlines() for turn in json.loads(line)["messages"])
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][: count * LENGTH]
    return Windows(name, torch.tensor(ids).view(count, LENGTH))


def merged(base, changes):
    """Nested settings, in which a change to null removes the key."""
    result = dict(base)
    for key, value in changes.items():
        result[key] = merged(base.get(key, {}), value) if isinstance(value, dict) else value
    return {key: value for key, value in result.items() if value is not None}


def first_layers(source, count, folder):
    """A copy of the source that ends after `count` layers. A tool that goes layer by layer gives those as it would."""
    checkpoint = source.checkpoint
    shutil.copytree(checkpoint.folder, folder, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"num_hidden_layers": count}))
    kept = StoredModel(Checkpoint(folder)).architecture.layers
    later = tuple(f"{source.prefix}layers.{index}." for index in range(len(kept), len(source.architecture.layers)))
    tensors = {name: checkpoint.tensors[name] for name in checkpoint.tensors.entries if not name.startswith(later)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def command(name, source, args):
    run, calibration, output = RUNS[name], args.work / "calibration.jsonl", args.work / name
    if "peer" in run:
        model = first_layers(source, run["layers"], args.work / f"{name}-source") if "layers" in run else args.model
        return [args.peer_python, Path(__file__).with_name("run_peer.py"), run["peer"], model, calibration, output]
    recipe = merged(load_recipe(run["recipe"]).as_dict() | {"dense_bits": 4}, run.get("changes", {}))
    (args.work / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    sources = run.get("data", [calibration])
    flags = [word for each in sources if recipe["stages"] for word in ("--data", each)] + run.get("flags", [])
    flags += ["-o", output, "--recipe", f"{output}.yaml"]
    return [sys.executable, "-m", "moequant", "quantize", args.model, *flags]


def source_trace(source, windows, work, device):
    cached = work / f"source-{windows.sha256[:16]}.safetensors"
    if not cached.exists():
        save_file({"hidden": Trace.of(source, windows.ids, device).hidden}, cached)
    return load_file(cached)["hidden"]


def as_scored(run, output, source):
    """The output itself; or its first `layers` and the source's others; or with its routers rounded too."""
    rest = source if output.config["model_type"] == source.config["model_type"] else as_written(source)
    scored = copy.copy(rest if "layers" in run else output)

    def layer(index):
        weights = (output if index < run.get("layers", index + 1) else rest).layer(index)
        if bits := run.get("router_bits"):
            name, scheme = f"{output.architecture.router}.weight", IntegerScheme(bits, 128, output.checkpoint.dtype)
            router = weights[name].float()[None]
            weights[name] = fake_quantize(router, scheme, scheme.clip_ratios(has_data=True))[0].to(weights[name].dtype)
        return weights

    scored.layer = layer
    return scored


@torch.no_grad()
def score(name, source, texts, work):
    run, device = RUNS[name], choose_device()
    folder = next((work / run.get("of", name)).rglob("config.json")).parent  # auto-round adds a folder of its own
    output = StoredModel(Checkpoint(folder))
    candidate = as_scored(run, output, source)
    hidden = torch.cat([source_trace(source, windows, work, device) for windows in texts])
    trace = Trace.of(candidate, torch.cat([windows.ids for windows in texts]), device)
    fidelity = compare_traces(Trace(StreamedModel(source, device), hidden, []), [trace], texts)[0]
    tensors = output.checkpoint.tensors
    copy = tensors.entries["lm_head.weight"].size if output.is_tied and "lm_head.weight" in tensors else 0
    return tensors.size - copy, {text: round(each.kl, 4) for text, each in fidelity.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--texts", default="wiki,chat,zh")
    parser.add_argument("--peer-python", default=sys.executable, help="has llmcompressor and auto-round")
    parser.add_argument("--json", type=Path, help="write the named runs' results here")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    source = StoredModel(Checkpoint(args.model))
    tokenizer = source.checkpoint.tokenizer()
    if not (calibration := args.work / "calibration.jsonl").exists():
        rows = read_windows("calibration", args.data, tokenizer).ids.tolist()
        calibration.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    texts = [read_windows(name, args.data, tokenizer) for name in args.texts.split(",")]

    results = {}
    for name in args.runs:
        record = args.work / f"{name}.json"
        if not record.exists():
            cost = {} if "of" in RUNS[name] else timed(command(name, source, args), args.work / f"{name}.log")
            record.write_text(json.dumps(cost))
        result = results[name] = json.loads(record.read_text())
        if missing := [windows for windows in texts if windows.source not in result.get("kl", {})]:
            result["bytes"], scores = score(name, source, missing, args.work)
            result["kl"] = result.get("kl", {}) | scores
            record.write_text(json.dumps(result))
        mean = torch.tensor([result["kl"][windows.source] for windows in texts]).log().mean().exp()
        print(f"{name}: geometric mean {mean:.4f}, {result}", flush=True)
    if args.json:
        content = {"model": args.model, "versions": library_versions(), "runs": results}
        args.json.write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
