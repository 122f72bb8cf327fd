"""Check that a change alters no output: quantize tiny models with an earlier commit and with the working tree.

    python -m scripts.same_bytes BASE [--only TEXT]

The two sides run at once, through the public API alone, and every file that they write is compared. The exit status is
1 if any differs. What the base wrote is kept under build/, so that later checks against it take half the work.
"""

import argparse
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "same-bytes"
RECIPES = ("rtn", "per-expert-gptq", "per-expert-awq", "max-quality")
CALIBRATION = {"samples": 8, "seq_len": 64}


def cases(families):
    """By name: a family, the options of `quantize`, and the number of ranks."""
    chosen = {f"{family} {recipe}": (family, {"recipe": recipe}, 1) for family in families for recipe in RECIPES}
    variants = {
        "dense 4": {"dense_bits": 4},
        "8 bits": {"expert_bits": 8, "dense_bits": 8, "group_size": 32},
        "awq": {"format": "awq"},
        "gptq": {"format": "gptq", "dense_bits": 4},
        "pruned": {"prune": 0.25},
        "refitted": {"recipe": "max-quality", "dense_bits": 4},
    }
    for family in ("granitemoe", "qwen2_moe", "deepseek_v3"):
        chosen |= {f"{family} {name}": (family, options, 1) for name, options in variants.items()}
        chosen[f"{family} budget"] = family, {"target_size": 0.36}, 1  # of the source's size
    chosen["qwen3_moe two ranks"] = "qwen3_moe", {"recipe": "max-quality"}, 2
    return chosen


def quantize(source, output, options, ranks):
    import moequant

    options = options if options.get("recipe") == "rtn" else options | CALIBRATION
    if share := options.get("target_size"):
        options = options | {"target_size": int(share * sum(f.stat().st_size for f in source.glob("*.safetensors")))}
    if ranks == 1:
        moequant.quantize(source, output, device="cpu", **options)
    else:
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = ["-m", "moequant", "quantize", source, "-o", output, "--device=cpu", *flags]
        subprocess.run([*torchrun, f"--nproc-per-node={ranks}", *command], check=True, capture_output=True)


def run_side(side, chosen):
    """In a process that imports moequant from that side's tree. Each case leaves a file of hashes."""
    for name, (family, options, ranks) in chosen.items():
        if not (record := side / f"{name}.json").exists():
            shutil.rmtree(side / name, ignore_errors=True)
            os.chdir(side)  # so that the paths in the manifest and the card are the same on both sides
            quantize(Path("..", "sources", family), Path(name), options, ranks)
            files = sorted(path for path in Path(name).rglob("*") if path.is_file())
            record.write_text(json.dumps({str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}))


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", help="a commit")
    parser.add_argument("--only", default="", help="the cases with this in their names")
    options = parser.parse_args()
    from tests.tiny import FAMILIES, make_tiny

    chosen = {name: case for name, case in cases(FAMILIES).items() if options.only in name}
    if not chosen:
        parser.error(f"no case has {options.only!r} in its name")
    for family in {family for family, _, _ in chosen.values()}:
        if not (WORK / "sources" / family).exists():
            make_tiny(WORK / "sources" / family, family)
    commit = git("rev-parse", "--short", options.base).decode().strip()
    base, head = WORK / commit, WORK / "working-tree"
    with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
        archive.extractall(base / "tree", filter="data")
    shutil.rmtree(head, ignore_errors=True)
    head.mkdir()

    def start(side, tree):
        environment = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
        return subprocess.Popen([sys.executable, __file__, "--side", side, json.dumps(chosen)], env=environment)

    if any([side.wait() for side in (start(base, base / "tree"), start(head, ROOT))]):
        return 1
    different = []
    for name in chosen:
        before, after = (json.loads((side / f"{name}.json").read_text()) for side in (base, head))
        different += [file for file in before | after if before.get(file) != after.get(file)]
    print(*different, f"{len(chosen)} cases, {len(different)} files differ; both sides are in {WORK}", sep="\n")
    return int(bool(different))


if __name__ == "__main__":
    raise SystemExit(run_side(Path(sys.argv[2]), json.loads(sys.argv[3])) if "--side" in sys.argv else main())
