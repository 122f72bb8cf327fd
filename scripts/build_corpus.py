"""Generate the bundled corpus: replies of an openly licensed model to the prompts in calibration/prompts.py.

    python scripts/build_corpus.py moequant/calibration

It writes corpus.jsonl, for calibration, and held_out.jsonl, for evaluation. No prompt is in both.
"""

import argparse
import json
import zlib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moequant.data.prompts import prompts
from moequant.data.sampling import write_rows

SHORTEST_REPLY = 48
HELD_OUT_ONE_IN = 16
PLAIN_KINDS = {
    "prose",
    "Chinese",
    "Japanese",
    "Korean",
    "German",
    "French",
    "Spanish",
    "Portuguese",
    "Russian",
    "Arabic",
}


def is_usable(reply: list[int]) -> bool:
    """Long enough, and not stuck in a loop."""
    phrases = [tuple(reply[i : i + 8]) for i in range(len(reply) - 7)]
    return len(reply) >= SHORTEST_REPLY and len(set(phrases)) > 0.7 * len(phrases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="Apache-2.0")
    parser.add_argument("--tokens", type=int, default=250_000)
    parser.add_argument("--rows", type=int, default=128, help="rows written at once")
    parser.add_argument("--length", type=int, default=448)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, device_map="auto")
    stream, total, kept = prompts(args.seed), 0, 0
    with (
        (args.folder / "corpus.jsonl").open("w", encoding="utf-8") as corpus,
        (args.folder / "held_out.jsonl").open("w", encoding="utf-8") as held_out,
    ):
        while total < args.tokens:
            rows = write_rows(model, tokenizer, stream, args.rows, args.length, args.seed + total)
            for exchange in (exchange for row in rows for exchange in row if is_usable(exchange.reply_ids)):
                # A reply cut off by the end of its row can stop inside a character.
                reply = tokenizer.decode(exchange.reply_ids, skip_special_tokens=True).replace("\ufffd", "").strip()
                record: dict[str, object] = {"kind": exchange.kind}
                kept += 1
                if exchange.kind in PLAIN_KINDS and kept % 4:  # models also read documents outside any chat
                    record["text"] = reply
                else:
                    turns = (("user", exchange.prompt), ("assistant", reply))
                    record["messages"] = [{"role": role, "content": content} for role, content in turns]
                file = corpus if zlib.crc32(exchange.prompt.encode()) % HELD_OUT_ONE_IN else held_out
                if file is corpus:
                    total += len(exchange.reply_ids) + ("messages" in record) * len(tokenizer.encode(exchange.prompt))
                print(json.dumps(record, ensure_ascii=False), file=file, flush=True)
            print(f"{total:,} of {args.tokens:,} tokens", flush=True)


if __name__ == "__main__":
    main()
