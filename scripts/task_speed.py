"""Time the answers to a task's requests: `moequant eval`'s beside those of `lm_eval --model hf`, in the same dtype.

    python -m scripts.task_speed MODEL TASK... --num-fewshot 5 --limit 20 [--task-data DIR] [--json FILE]

Loading is left out. Each task replaces only its own result in FILE. docs/results.md has the figures.
"""

import argparse
import time
from pathlib import Path

import torch
from lm_eval.models.huggingface import HFLM

from moequant.benchmark.machine import describe_machine
from moequant.checkpoint.reader import Checkpoint
from moequant.evaluation.backends import TransformersBackend, release_memory
from moequant.evaluation.suites import choose_tasks
from moequant.evaluation.tasks import prepare_task
from moequant.models.stored import StoredModel
from moequant.system.devices import compute_dtype
from scripts.timed import keep_result

_CPU = torch.device("cpu")


def answer(language_model, requests):
    """The answers, and what they cost."""
    tokens, start = [], time.process_time()
    table = language_model.model.get_input_embeddings()
    with table.register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel())):
        answers = getattr(language_model, requests[0].request_type)(requests, disable_tqdm=True)
    return answers, {"cpu_seconds": round(time.process_time() - start, 1), "tokens": sum(tokens)}


def by_question(requests, answers):
    """Each question's text, or the number of its likeliest choice."""
    grouped = {}
    for request, each in zip(requests, answers, strict=True):
        grouped.setdefault((request.task_name, request.doc_id), []).append(each)
    return [each[0] if isinstance(each[0], str) else each.index(max(each)) for each in grouped.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tasks", nargs="+", metavar="TASK")
    parser.add_argument("--num-fewshot", type=int)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--task-data", type=Path)
    parser.add_argument("--batch-size", type=int, default=1, help="lm-eval's, whose default this is")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = StoredModel(Checkpoint(args.model))
    choices = choose_tasks(args.tasks, None, args.num_fewshot, args.limit)
    tasks = {choice.name: prepare_task(choice, args.task_data).requests for choice in choices}

    with TransformersBackend(model, _CPU, False).open(model, []) as language_model:
        ours = {name: answer(language_model, requests) for name, requests in tasks.items()}
    del language_model
    release_memory()
    dtype = compute_dtype(model.checkpoint.dtype, _CPU)
    peer = HFLM(str(model.checkpoint.folder), device="cpu", dtype=dtype, batch_size=args.batch_size)
    for name, requests in tasks.items():
        (own_answers, own_cost), (answers, cost) = ours[name], answer(peer, requests)
        pairs = list(zip(by_question(requests, own_answers), by_question(requests, answers), strict=True))
        result = {"model": args.model, "dtype": str(dtype), "num_fewshot": args.num_fewshot, "questions": len(pairs)}
        result |= {"same_answers": sum(a == b for a, b in pairs), "moequant": own_cost}
        result |= {"lm_eval": cost | {"batch_size": args.batch_size}, **describe_machine(_CPU)}
        keep_result(args.json, name, result)


if __name__ == "__main__":
    main()
