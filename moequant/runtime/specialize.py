"""Changing how one of transformers' modules runs, while it stays an instance of its class."""

from functools import cache

from torch import nn


def specialize(module: nn.Module, methods: type) -> None:
    """Put `methods` before the module's own. transformers finds routers and attention layers by their class."""
    original: type = type(module)
    module.__class__ = _subclass(methods, original)


@cache
def _subclass(methods: type, original: type) -> type[nn.Module]:
    # transformers reads a model's abilities from its class's name and from the file that defines it.
    return type(original.__name__, (methods, original), {"__module__": original.__module__})
