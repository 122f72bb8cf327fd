"""Log-probabilities from a stock engine, in an environment that does not have moequant.

    python -I stock_engine.py vllm|transformers IDS.json RESULTS CHECKPOINT... [--stand-in CHECKPOINT...]

For the n-th checkpoint it writes RESULTS/n.pt, [rows, length - 1, vocabulary], in which entries that the engine did
not report are NaN, or RESULTS/n.txt with the error. Those after --stand-in run with stand_in.py in vLLM.
"""

import argparse
import importlib.util
import json
import os
import runpy
import sys
import traceback
from pathlib import Path

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)

import torch

MOST_LOGPROBS = 512


def from_vllm(path, ids):
    from vllm import LLM, SamplingParams

    config = json.loads((Path(path) / "config.json").read_text())
    vocabulary = config.get("text_config", config)["vocab_size"]
    reported, length = min(vocabulary, MOST_LOGPROBS), len(ids[0]) + 16
    engine = LLM(
        path,
        skip_tokenizer_init=True,
        language_model_only="text_config" in config,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=length,
        max_num_batched_tokens=length,
        max_num_seqs=1,
        max_logprobs=reported,
        kv_cache_memory_bytes=128 << 20,
        gpu_memory_utilization=0.1,
        distributed_executor_backend="uni",
    )
    settings = SamplingParams(max_tokens=1, prompt_logprobs=reported, detokenize=False)
    result = torch.full((len(ids), len(ids[0]) - 1, vocabulary), torch.nan)
    for row, output in enumerate(engine.generate([{"prompt_token_ids": row} for row in ids], settings)):
        for position, entries in enumerate(output.prompt_logprobs[1:]):
            result[row, position, list(entries)] = torch.tensor([entry.logprob for entry in entries.values()])
    return result


@torch.no_grad()
def from_transformers(path, ids):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path)(torch.tensor(ids)).logits[:, :-1].float().log_softmax(-1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", choices=("vllm", "transformers"))
    parser.add_argument("ids", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("checkpoints", nargs="*")
    parser.add_argument("--stand-in", nargs="*", default=[])
    options = parser.parse_args()
    if importlib.util.find_spec("moequant"):
        sys.exit("moequant is installed here, so this would prove nothing")
    ids, forks = json.loads(options.ids.read_text()), options.engine == "vllm"
    if forks:
        from vllm import LLM  # noqa: F401  (imported once; each checkpoint then gets a fork)
    for number, path in enumerate(options.checkpoints + options.stand_in):
        error = options.results / f"{number}.txt"
        if forks and os.fork():
            if status := os.waitstatus_to_exitcode(os.wait()[1]):
                error.write_text(f"vLLM died with status {status}")
            continue
        try:
            if number >= len(options.checkpoints):
                runpy.run_path(str(Path(__file__).with_name("stand_in.py")))["install"]()
            torch.save((from_vllm if forks else from_transformers)(path, ids), error.with_suffix(".pt"))
        except Exception:
            error.write_text(traceback.format_exc())
        if forks:
            os._exit(0)


if __name__ == "__main__":
    main()
