"""The model card of an output."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2
import yaml
from transformers import CONFIG_MAPPING

from moequant.checkpoint.manifest import mean_expert_error, starved_experts
from moequant.formats.registry import FORMATS
from moequant.formats.targets import describe_schemes, experts_differ
from moequant.system.sizes import format_size

_FP16_HEADROOM = 65504 / 4  # other text may drive activations higher than calibration did
_MIXED_CAVEAT = (
    "The experts' scheme differs by layer. Stock transformers refuses it, since it would apply one to all. Use vLLM, "
    "SGLang or moequant.load, or quantize without --mixed-experts."
)


def caveat(manifest: dict[str, Any]) -> str | None:
    """Where the output does not load rightly."""
    return _MIXED_CAVEAT if experts_differ(manifest["schemes"]) else FORMATS[manifest["format"]].caveat


def serve_command(model: str, tp: int, model_type: str) -> str:
    """For vLLM."""
    return _command(["vllm", "serve"], model, ["--tensor-parallel-size", str(tp)] * (tp > 1), model_type)


def serve_commands(model: str, manifest: dict[str, Any]) -> list[str]:
    """For vLLM, and for SGLang if it can serve the output."""
    model_type, flags = manifest["model_type"], manifest["sglang_flags"]
    sglang = [] if flags is None else [_command(["sglang", "serve", "--model-path"], model, flags, model_type)]
    return [serve_command(model, manifest["tensor_parallel"], model_type), *sglang]


def _command(program: list[str], model: str, flags: list[str], model_type: str) -> str:
    trust = ["--trust-remote-code"] if model_type == "kimi_k2" else []  # its tokenizer is the repository's own code
    return shlex.join([*program, f"./{model}" if model.startswith("-") else model, *flags, *trust])


def model_card(manifest: dict[str, Any], output: Path, source_folder: Path) -> str:
    source = manifest["source"]
    bits = (manifest["schemes"]["experts"] or {}).get("bits")
    tags = ["moequant", *([manifest["format"], "moe", f"{bits}-bit"] if bits else ["moe"])]
    header: dict[str, Any] = {"tags": tags + ["pruned"] * bool(manifest["pruned_experts"])}
    if source["revision"] and "/" in source["name"]:
        header |= {"base_model": source["name"], "base_model_relation": "quantized" if bits else "finetune"}
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"code": _code, "size": format_size}
    template = environment.from_string(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8"))
    name = " ".join(output.resolve().name.split())
    parts = manifest["schemes"].get("parts", {})
    peak = max(layer.get("peak_activation", 0) for layer in manifest["layers"])
    return template.render(
        header=licence_header(source_folder) + yaml.safe_dump(header),
        name=name,
        bits=bits,
        has_8_bit_experts=8 in (bits, *(each["bits"] for part, each in parts.items() if part.endswith(".experts"))),
        literal_name=json.dumps(name, ensure_ascii=False),
        serve=serve_commands(name, manifest),
        caveat=caveat(manifest),
        parts=describe_schemes(manifest["schemes"]),
        has_class=manifest["model_type"] in CONFIG_MAPPING,
        starved=len(starved_experts(manifest)),
        error=mean_expert_error(manifest),
        unsafe_peak=peak if peak > _FP16_HEADROOM else None,
        **manifest,
    )


def licence_header(source_folder: Path) -> str:
    """Lines of YAML. The source's terms bind its quantized copy too."""
    source_card = source_folder / "README.md"
    text = source_card.read_text(encoding="utf-8-sig", errors="replace") if source_card.is_file() else ""
    header = re.match(r"---\n(.*?)\n---", text, re.DOTALL)
    lines = re.findall(r"^(license(?:_name|_link)?): *(\S.*)$", header[1] if header else "", re.MULTILINE)
    return yaml.safe_dump({key: value.strip("'\" ") for key, value in lines}) if lines else ""


def _code(text: str) -> str:
    """A Markdown code span, in which a name stays text whatever it holds."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
