"""The command line: argument parsing and terminal output. Commands import torch only once they run."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from moequant import __version__
from moequant.cli import bench, evaluate, generate, inspect, quantize, recipes, verify
from moequant.cli.allocator import keep_freed_pages
from moequant.cli.terminal import err, out
from moequant.errors import MoequantError
from moequant.system.launch import ReportedByFirstRank

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(inspect.inspect)
app.command()(quantize.quantize)
app.command()(verify.verify)
app.command("eval")(evaluate.evaluate)
app.command()(bench.bench)
app.command()(generate.generate)
app.command()(recipes.recipes)


def _print_version(wanted: bool) -> None:
    if wanted:
        out.print(f"moequant {__version__}")
        raise typer.Exit


@app.callback()
def _moequant(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn a Mixture-of-Experts checkpoint into a 4-bit one, and measure what that cost."""
    if context.invoked_subcommand not in ("bench", "generate"):  # those keep to a memory cap, or measure one
        keep_freed_pages()


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a character of a name or a reply
        sys.stdout.reconfigure(errors="backslashreplace")
    if not err.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.showwarning = lambda message, *_: err.print(f"warning: {message}")  # type: ignore[assignment]
    try:
        app(prog_name="moequant")
    except ReportedByFirstRank:
        sys.exit(1)
    except (MoequantError, OSError) as error:
        err.print(f"error: {' '.join(str(error).split())}")
        sys.exit(1)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, since torch may not have been imported
            raise
        err.print(f"error: {str(error).partition('.')[0]}; free the device, or use --device cpu")
        sys.exit(1)
