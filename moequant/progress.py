"""How long jobs report on themselves. The command line draws this; the Python API is silent by default."""

import warnings
from collections.abc import Iterable, Sequence


class Progress:
    def expect(self, passes: Sequence[tuple[str, float]], steps: int) -> None:
        """What `track` will be given next: for each pass of that many steps, its description and relative cost."""

    def track[Step](self, steps: Sequence[Step], description: str) -> Iterable[Step]:
        """Yield the steps, each of which takes about as long as the next."""
        return steps

    def note(self, message: str) -> None:
        """Something the user should know now, not at the end."""

    def warn(self, message: str) -> None:
        """Something that makes the result worse than the user expects."""
        warnings.warn(message, stacklevel=2)


class _Mute(Progress):
    def warn(self, message: str) -> None:
        pass


SILENT = Progress()
MUTE = _Mute()  # for every rank but the first, which gives the same warnings
