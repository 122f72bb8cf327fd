"""Accuracy, and the difference between two models that were asked the same questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_Z = 1.959964  # 95%, two-sided
# Guessing can beat 1 / choices a little: always answering D scores 26.9% on MMLU.
_GUESSING_MARGIN = 0.02


@dataclass(frozen=True)
class Questions:
    """Each array has one entry for each question."""

    scores: np.ndarray  # from 0 to 1
    answers: np.ndarray  # as text
    chance: np.ndarray  # the score of a guess
    weights: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["Questions"], by_size: bool) -> "Questions":
        """Each question counts the same, or else each part does."""
        columns = [(p.scores, p.answers, p.chance, p.weights / (1 if by_size else len(p.scores))) for p in parts]
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    @property
    def effective_count(self) -> float:
        """How many questions of equal weight would give a mean as certain as ours."""
        return float(self.weights.sum() ** 2 / (self.weights**2).sum())

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))


def accuracy(questions: Questions) -> dict[str, Any]:
    count, score, chance = questions.effective_count, questions.mean(questions.scores), questions.mean(questions.chance)
    variance = questions.mean((questions.scores - score) ** 2)
    lucky_guess = chance + _GUESSING_MARGIN + _Z * math.sqrt(chance * (1 - chance) / count)
    return {
        "acc": score,
        "stderr": math.sqrt(variance / (count - 1)) if len(questions.scores) > 1 else None,
        "questions": len(questions.scores),
        "chance": chance,
        "at_chance": score <= lucky_guess,
    }


def paired_difference(baseline: Questions, candidate: Questions) -> dict[str, Any]:
    """Candidate minus baseline, with Agresti and Min's 95% interval.

    That adds half a question to each of the four ways in which a pair can fall, so that a few questions with no flip
    do not pass for certainty.
    """
    changes = candidate.scores - baseline.scores
    count, difference = baseline.effective_count, baseline.mean(changes)
    centre = count * difference / (count + 2)
    mean_square = (count * baseline.mean(changes**2) + 1) / (count + 2)
    margin = _Z * math.sqrt((mean_square - centre**2) / (count + 2))
    return {
        "difference": difference,
        "interval": [max(centre - margin, -1.0), min(centre + margin, 1.0)],
        "lost": int((changes < 0).sum()),
        "gained": int((changes > 0).sum()),
        "flipped": int(((changes != 0) | (candidate.answers != baseline.answers)).sum()),
    }
