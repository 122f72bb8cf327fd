from typing import Annotated

from typer import Argument

from moequant.cli.terminal import out
from moequant.recipe import DEFAULT_RECIPE, built_in_recipes, load_recipe, recipe_file


def recipes(name: Annotated[str | None, Argument(metavar="[NAME]", show_default=False)] = None) -> None:
    """List the built-in recipes, or print one to copy and edit."""
    if name:
        load_recipe(name)
        out.print(recipe_file(name).read_text(encoding="utf-8-sig", errors="replace"), end="")
        return
    for each in built_in_recipes():
        out.print(f"{each:<17}{load_recipe(each).description}{' (default)' if each == DEFAULT_RECIPE else ''}")
