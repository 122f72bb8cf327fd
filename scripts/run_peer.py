"""Quantize a model with another tool, on given tokens: int4, symmetric, group 128, attention included.

Run it in an environment that has the tool (`pip install llmcompressor auto-round`); it does not import moequant.

    python scripts/run_peer.py llm-compressor MODEL calibration.jsonl OUT
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

AUTO_ROUND = {
    "auto-round": {},
    "auto-round-light": {"iters": 50, "lr": 5e-3},
    "auto-round-rtn": {"iters": 0},
}
LLM_COMPRESSOR = {
    "llm-compressor": {},
    "llm-compressor-routed": {"all_experts": False},
    "llm-compressor-strongest": {"all_experts": False, "observer": "imatrix_mse", "rotate": True},
    "llm-compressor-rtn": {"gptq": False},
}


def rotation_for(model):
    """llm-compressor's folded rotations, R1 and R2, with the two repairs that make them exact on a MoE model.

    It neither rotates a router nor folds the norm into it, so that is done here. It also subtracts each embedding's
    mean, which an RMS norm does not undo, so that is left out.
    """
    from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
    from llmcompressor.modifiers.transform import SpinQuantModifier

    size = model.config.hidden_size
    rotation = deterministic_hadamard_matrix(size, torch.float32) / size**0.5
    for layer in model.model.layers:
        (router,) = (module for module in layer.modules() if type(module).__name__.endswith("Router"))
        folded = router.weight.float() * layer.post_attention_layernorm.weight
        router.weight.data = (folded @ rotation).detach().to(model.dtype)
    SpinQuantModifier._center_embeddings = lambda *_: None
    return SpinQuantModifier(rotations=["R1", "R2"], transform_type="hadamard")


def run_llm_compressor(model, tokenizer, rows, output, gptq=True, all_experts=True, observer=None, rotate=False):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    rounding = (GPTQModifier if gptq else QuantizationModifier)(
        targets="Linear", scheme="W4A16", ignore=["lm_head", "re:.*router.*", r"re:.*\.gate$"], weight_observer=observer
    )
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=data if gptq else None,
        recipe=[rotation_for(model), rounding] if rotate else rounding,
        max_seq_length=len(rows[0]),
        num_calibration_samples=len(rows),
        moe_calibrate_all_experts=all_experts,
    )
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


def run_auto_round(model, tokenizer, rows, output, settings):
    from auto_round import AutoRound

    dataset = [torch.tensor([row]) for row in rows]
    tool = AutoRound(
        model, tokenizer, scheme="W4A16", dataset=dataset, nsamples=len(rows), seqlen=len(rows[0]), **settings
    )
    tool.quantize_and_save(str(output), format="llm_compressor")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=[*LLM_COMPRESSOR, *AUTO_ROUND])
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path, help="JSON Lines with `input_ids` rows")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    rows = [json.loads(line)["input_ids"] for line in args.calibration.read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if args.peer in AUTO_ROUND:
        run_auto_round(model, tokenizer, rows, args.output, AUTO_ROUND[args.peer])
    else:
        run_llm_compressor(model, tokenizer, rows, args.output, **LLM_COMPRESSOR[args.peer])


if __name__ == "__main__":
    main()
