"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable


class MoequantError(Exception):
    """A problem that the user can fix. The message is one line and names the cause."""


def brief(error: BaseException) -> str:
    """Another library's error in one line. Its class is named, since its text may be a bare key, or empty."""
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is spelled most like `word`."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0.0)[0]
