import pytest

from moequant import MoequantError
from moequant.evaluation.suites import TaskChoice, choose_tasks


def test_flags_fill_in_and_cap_a_suite():
    assert choose_tasks("arc_easy, mmlu", "full", 2, 10) == [
        TaskChoice("mmlu", "mmlu", 0, 10),
        TaskChoice("mmlu_5shot", "mmlu", 5, 10),
        TaskChoice("gsm8k", "gsm8k", 5, 10),
        TaskChoice("arc_easy", "arc_easy", 2, 10),
    ]
    assert [choice.limit for choice in choose_tasks((), "quick", None, 10)] == [5, 10]
    assert [choice.limit for choice in choose_tasks((), "standard", None, None)] == [None, 300]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mmlu: {num_fewshots: 5}", "did you mean `num_fewshot`"),
        ("mmlu: {limit: 0.5}", "`mmlu.limit` must be a whole number"),
        ("mmlu: 5", "`mmlu` must hold lines of the form"),
        ("mmlu:\nmmlu: {limit: 5}", "line 2: `mmlu` is set twice"),
        ("- mmlu", "lines of the form"),
        ("mmlu: {", "suite.yaml is not valid YAML: while parsing"),
    ],
)
def test_a_mistake_in_a_suite_is_named(tmp_path, text, cause):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(MoequantError, match=cause):
        choose_tasks((), tmp_path / "suite.yaml", None, None)
