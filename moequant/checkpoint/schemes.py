"""What a checkpoint quantizes and how finely, in terms that no file format owns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int  # other tools write -1 for one scale a row


@dataclass(frozen=True)
class Targets:
    """Modules are named within a decoder layer, as on disk: "self_attn.q_proj"."""

    experts: Scheme
    dense: Scheme | None
    expert_modules: Sequence[str]
    dense_modules: Sequence[str]  # those that `dense` applies to
    plain_modules: Sequence[str]  # every other matrix but the routers
    routers: Sequence[str]  # in every spelling
    moe_layers: Sequence[int]
    carried_parts: Sequence[str]  # sub-models that may hold modules of the same names: "layers.61", "mtp"

    @property
    def carried_patterns(self) -> list[str]:
        """Regular expressions that match, from its start, the full name of any module in a carried part."""
        return [rf"(.*\.)?{re.escape(part)}\." for part in self.carried_parts]
