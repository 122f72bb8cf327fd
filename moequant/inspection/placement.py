"""How evenly experts' tokens fall on the GPUs under expert parallelism."""

from collections.abc import Sequence

Placement = list[list[int]]  # each GPU's experts


def in_order(experts: int, gpus: int) -> Placement:
    """vLLM's default: consecutive runs, of which the first take what is left over."""
    each, spare = divmod(experts, gpus)
    starts = [gpu * each + min(gpu, spare) for gpu in range(gpus + 1)]
    return [list(range(starts[gpu], starts[gpu + 1])) for gpu in range(gpus)]


def imbalance(tokens: Sequence[int], placement: Placement) -> float:
    """The busiest GPU's tokens over the mean. The others wait for it."""
    loads = [sum(tokens[expert] for expert in experts) for experts in placement]
    return max(loads) * len(loads) / sum(loads)


def balanced(tokens: Sequence[int], gpus: int) -> Placement:
    """The busiest expert first, to the idlest GPU that has room. Each GPU holds as many experts as by default."""
    default = in_order(len(tokens), gpus)
    placement: Placement = [[] for _ in default]
    loads = [0] * gpus
    for expert in sorted(range(len(tokens)), key=lambda expert: -tokens[expert]):
        gpu = min((gpu for gpu in range(gpus) if len(placement[gpu]) < len(default[gpu])), key=loads.__getitem__)
        placement[gpu].append(expert)
        loads[gpu] += tokens[expert]
    return min(default, [sorted(experts) for experts in placement], key=lambda each: imbalance(tokens, each))
