"""Made-up rows in the layouts of MMLU and GSM8K, and small lm-eval tasks."""

import json
import random
from pathlib import Path

import lm_eval

SUBJECTS = sorted(
    path.stem.removeprefix("mmlu_") for path in Path(lm_eval.__file__).parent.glob("tasks/mmlu/default/mmlu_*.yaml")
)
PERPLEXITY_TASK = {
    "task": "prose",
    "dataset_path": "openai/gsm8k",
    "test_split": "test",
    "doc_to_text": "",
    "doc_to_target": "question",
    "output_type": "loglikelihood_rolling",
}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_task_data(folder):
    """Anatomy has 40 questions, and each other subject one."""
    draw = random.Random(0)

    def question(subject):
        text = "".join(draw.choices("abcdefgh ", k=draw.randint(3, 20))) + "?"
        return {"question": text, "subject": subject, "choices": list("wxyz"), "answer": draw.randrange(4)}

    def problem():
        a, b = draw.randrange(50), draw.randrange(50)
        return {"question": f"{a}+{b}?", "answer": f"#### {a + b}"}

    write_rows(folder / "mmlu/test.jsonl", [question(subject) for subject in [*SUBJECTS, *["anatomy"] * 39]])
    write_rows(folder / "mmlu/dev.jsonl", [question(subject) for subject in SUBJECTS * 2])
    write_rows(folder / "gsm8k/test.jsonl", [problem() for _ in range(3)])
    write_rows(folder / "gsm8k/train.jsonl", [problem() for _ in range(20)])
    return folder
