"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable


class MoequantError(Exception):
    """A problem that the user can fix. The message is one line and names the cause."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is spelled most like `word`."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0.0)[0]
