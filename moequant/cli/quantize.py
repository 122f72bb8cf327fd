import shlex
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import moequant
from moequant.cli.options import Data, Device, Model, SeqLen, TrustRemoteCode
from moequant.cli.terminal import TerminalProgress, out
from moequant.cli.verify import print_verification
from moequant.system.launch import current_launch
from moequant.system.options import DEFAULT_RECIPE
from moequant.system.sizes import counted, format_size, parse_size

if TYPE_CHECKING:
    from moequant.pipeline.loop import Result

_STARVED_SHOWN = 4


def quantize(
    model: Model,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT", help="A new folder. Default: the model's name and -w4.")
    ] = None,
    recipe: Annotated[str, Option(metavar="NAME|FILE", help="See `moequant recipes`.")] = DEFAULT_RECIPE,
    data: Data = None,
    samples: Annotated[int | None, Option(metavar="N", help="Calibration samples. Default: by model shape.")] = None,
    seq_len: SeqLen = None,
    group_size: Annotated[
        int | None, Option(metavar="G", help="32, 64 or 128. Default: the largest that fits.")
    ] = None,
    dense_bits: Annotated[
        int | None, Option(metavar="4|8|16", help="For attention, shared experts and dense layers. Default: 16.")
    ] = None,
    expert_bits: Annotated[
        int | None, Option(metavar="4|8|16", help="For the routed experts. 16 is for pruning alone. Default: 4.")
    ] = None,
    target_size: Annotated[
        str | None, Option(metavar="SIZE", help="Choose bits and group sizes for a folder of at most, say, 20GB.")
    ] = None,
    mixed_experts: Annotated[
        bool, Option("--mixed-experts", help="Let --target-size vary the experts by layer. Not for stock transformers.")
    ] = False,
    prune: Annotated[
        float | None, Option(metavar="FRACTION", help="Drop this share of each layer's experts, such as 0.25.")
    ] = None,
    tp: Annotated[int, Option(metavar="N", help="Choose group sizes that vLLM can split over N GPUs.")] = 1,
    format: Annotated[
        str, Option(metavar="NAME", help="compressed-tensors, awq or gptq. Stock transformers loads only the first.")
    ] = "compressed-tensors",
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a 4-bit copy of a model, and verify it. The same command resumes an interrupted run."""
    from moequant.recipe import load_recipe

    launch = current_launch()
    if launch.count == 1:  # a slip shows before torch loads; among several ranks, the others would wait for this one
        load_recipe(recipe).overridden(prune, group_size=group_size, dense_bits=dense_bits, expert_bits=expert_bits)
        if target_size is not None:
            parse_size(target_size, "--target-size")
    if launch.rank:
        warnings.simplefilter("ignore")
    result = moequant.quantize(
        model,
        output,
        recipe=recipe,
        data=data,
        samples=samples,
        seq_len=seq_len,
        group_size=group_size,
        dense_bits=dense_bits,
        expert_bits=expert_bits,
        target_size=target_size,
        mixed_experts=mixed_experts,
        prune=prune,
        tp=tp,
        format=format,
        device=device,
        trust_remote_code=trust_remote_code,
        progress=TerminalProgress(),
    )
    if not launch.rank:
        _print_summary(model, data or [], result)


def _print_summary(model: str, data: list[str], result: "Result") -> None:
    from moequant.checkpoint.card import caveat, serve_commands
    from moequant.checkpoint.manifest import error_meaning, is_calibrated, mean_expert_error, starved_experts
    from moequant.data.windows import BUNDLED, HELD_OUT, SELF

    manifest, output = result.manifest, str(result.path)
    before, after = manifest["source"]["size"], manifest["size"]
    out.print(f"Wrote and verified {output}.")
    out.print(f"  Size     {format_size(before)} to {format_size(after)} ({before / after:.1f} times smaller)")
    print_verification(result.verification)
    if (error := mean_expert_error(manifest)) is not None:
        out.print(f"  Error    {error:.3f}, the mean relative error of the experts' {error_meaning(manifest)}")
    if starved := sorted(starved_experts(manifest), key=lambda each: each[2]):
        worst = ", ".join(
            f"layer {layer} expert {expert} ({n} tokens)" for layer, expert, n in starved[:_STARVED_SHOWN]
        )
        more = " and others" if len(starved) > _STARVED_SHOWN else ""
        out.print(f"  Coverage {counted(len(starved), 'expert')} got too few calibration tokens: {worst}{more}.")
        out.print("           More --samples or broader --data may help.")
    elif is_calibrated(manifest):
        out.print("  Coverage every expert got enough calibration tokens")
    if manifest["pruned_experts"]:
        out.print(f"  Pruned   {manifest['pruned_experts']} experts of each layer. KL on text unseen in calibration:")
        for each in manifest["damage"]:
            out.print(f"           {each['kl']:6.3f}  {each['source']} ({each['tokens']:,} tokens)")
    if limit := caveat(manifest):
        out.print(f"  Format   {manifest['format']}. {limit}")
    out.print("Next:")
    own = [source for source in data if source not in (BUNDLED, SELF)]
    flags = [word for source in (*own, HELD_OUT) for word in ("--data", source)] if own else []
    out.print(f"  {shlex.join(['moequant', 'eval', model, output, *flags])}")
    for command in serve_commands(output, manifest):
        out.print(f"  {command}")
