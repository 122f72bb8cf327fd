from typing import Annotated

from typer import Option

import moequant
from moequant.cli.options import Data, Device, HtmlFile, JsonFile, SeqLen, TrustRemoteCode, model_argument
from moequant.cli.terminal import TerminalProgress, out, print_table, require_writable, write_json
from moequant.report.page import Block, Commands, Page, Table
from moequant.system.options import DEFAULT_RECIPE


def inspect(
    model: Annotated[str, model_argument("MODEL", "A Hub name, a folder or a config file.")],
    context: Annotated[int | None, Option(metavar="N", help="Tokens in a served sequence. Default: 8192.")] = None,
    batch: Annotated[int, Option(metavar="N", help="Sequences served at once.")] = 1,
    gpu_memory: Annotated[str, Option(metavar="SIZE", help="Of one GPU, such as 24GB.")] = "80GB",
    tp: Annotated[int | None, Option(metavar="N", help="GPUs to serve on. Default: the fewest that fit.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME|FILE", help=f"As for quantize. Default: {DEFAULT_RECIPE}.")
    ] = None,
    group_size: Annotated[int | None, Option(metavar="G", help="As for quantize.")] = None,
    dense_bits: Annotated[int | None, Option(metavar="4|8|16", help="As for quantize.")] = None,
    data: Data = None,
    samples: Annotated[int | None, Option(metavar="N", help="Samples of --data to route. Default: 16.")] = None,
    seq_len: SeqLen = None,
    capacity_factor: Annotated[float, Option(metavar="F", help="An expert's capacity, over the mean load.")] = 1.25,
    ep: Annotated[int | None, Option(metavar="N", help="GPUs to balance the experts over. Default: up to 8.")] = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Tell what a model is and what serving it takes, from its config. With --data, measure its routing too."""
    from moequant.report.inspection import inspection_page

    require_writable(json_file, html_file)
    result = moequant.inspect(
        model,
        recipe=recipe,
        group_size=group_size,
        dense_bits=dense_bits,
        tp=tp,
        context=context,
        batch=batch,
        gpu_memory=gpu_memory,
        data=data,
        samples=samples,
        seq_len=seq_len,
        capacity_factor=capacity_factor,
        ep=ep,
        device=device,
        trust_remote_code=trust_remote_code,
        progress=TerminalProgress(),
    )
    page = inspection_page(result)
    _print_page(page)
    write_json(json_file, result)
    if html_file:
        page.write(html_file)


def _print_page(page: Page) -> None:
    out.print(f"{page.subject}\n{page.verdict}")
    for remark in page.remarks:
        out.print(f"\n- {remark.text}" + (f"\n  {remark.advice}" if remark.advice else ""))
    for section in page.sections:
        if section.blocks:
            out.print(f"\n{section.title}")
        for block in section.blocks:
            _print_block(block)


def _print_block(block: Block) -> None:
    """Figures are for the HTML page alone."""
    if isinstance(block, str):
        out.print(f"  {block}")
    elif isinstance(block, Commands):
        out.print("\n".join(f"  {line}" for line in block.lines))
    elif isinstance(block, Table) and block.header:
        print_table(block.header, block.rows)
    elif isinstance(block, Table):
        width = max(len(title) for title, _ in block.rows)
        out.print("\n".join(f"  {title:<{width}}  {text}" for title, text in block.rows))
