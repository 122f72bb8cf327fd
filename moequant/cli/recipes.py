from typing import Annotated

from typer import Argument

from moequant.cli.terminal import out
from moequant.system.options import DEFAULT_RECIPE


def recipes(name: Annotated[str | None, Argument(metavar="[NAME]", show_default=False)] = None) -> None:
    """List the built-in recipes, or print one to copy and edit."""
    from moequant.recipe import RECIPES, load_recipe

    if name:
        load_recipe(name)
        out.print(RECIPES.path(name).read_text(encoding="utf-8-sig", errors="replace"), end="")
        return
    for each in RECIPES.built_in:
        out.print(f"{each:<17}{load_recipe(each).description}{' (default)' if each == DEFAULT_RECIPE else ''}")
