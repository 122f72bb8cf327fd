import numpy as np
import pytest

from moequant.evaluation.paired import Questions, accuracy, paired_difference
from moequant.evaluation.verdict import chance_warnings, exceeded_limits


def questions(scores, answers=None, chance=0.25):
    scores = np.array(scores, float)
    answers = scores if answers is None else np.array(answers)
    return Questions(scores, answers, np.full(len(scores), chance), np.ones(len(scores)))


def test_the_interval_is_agresti_and_mins():
    both, lost, gained, neither = 50, 12, 4, 34
    baseline = questions([1] * both + [1] * lost + [0] * gained + [0] * neither)
    candidate = questions([1] * both + [0] * lost + [1] * gained + [0] * neither)
    b, c, n = lost + 0.5, gained + 0.5, 102
    margin = 1.96 * np.sqrt(b + c - (c - b) ** 2 / n) / n
    assert paired_difference(baseline, candidate) == {
        "difference": pytest.approx(-0.08),
        "interval": pytest.approx([(c - b) / n - margin, (c - b) / n + margin], abs=1e-5),
        "lost": 12,
        "gained": 4,
        "flipped": 16,
    }


def test_a_few_questions_with_equal_scores_prove_little():
    result = paired_difference(questions([1, 0, 0], list("abc")), questions([1, 0, 0], list("abd")))
    assert result["interval"][0] < -0.3 and result["interval"][1] > 0.3
    assert (result["flipped"], result["lost"], result["gained"]) == (1, 0, 0)


def test_parts_count_by_size_or_equally():
    parts = [questions([1] * 9), questions([0])]
    assert accuracy(Questions.join(parts, by_size=True))["acc"] == pytest.approx(0.9)
    equal = Questions.join(parts, by_size=False)
    assert accuracy(equal)["acc"] == pytest.approx(0.5)
    assert equal.effective_count == pytest.approx(3.6)


@pytest.mark.parametrize(
    ("right", "total", "chance", "flagged"),
    [
        (3665, 14042, 0.25, True),
        (4200, 14042, 0.25, False),
        (85, 285, 0.25, True),
        (3, 300, 0, True),
        (30, 300, 0, False),
    ],
)
def test_chance_level(right, total, chance, flagged):
    assert accuracy(questions([1] * right + [0] * (total - right), chance=chance))["at_chance"] is flagged


def test_a_candidate_that_fell_to_chance_is_named():
    def model(name, right):
        return {"name": name, "tasks": {"mmlu": accuracy(questions([1] * right + [0] * (1000 - right)))}}

    messages = chance_warnings(model("source", 822), [model("sound", 810), model("broken", 247)])
    assert messages == ["mmlu: broken scores at chance level, and its source does not"]


def test_the_drop_is_in_points_and_a_gain_never_fails():
    tasks = {"fell": {"difference": -0.07}, "rose": {"difference": 0.2}, "perplexity": {}}
    candidate = {"name": "w4", "fidelity": {}, "tasks": tasks}
    assert exceeded_limits([candidate], None, 7) == []
    assert exceeded_limits([candidate], None, 6.9) == ["w4: fell drops by 7.00 points, above 6.9"]
    assert "nothing to judge" in exceeded_limits([candidate | {"tasks": {"perplexity": {}}}], None, 7)[0]
