"""A checkpoint of any shape with random weights, and random tokens to calibrate it on."""

import json

import torch
from transformers import AutoModelForCausalLM

from moequant.calibration.windows import DEFAULT_SEQ_LEN
from moequant.models.architecture import Architecture
from moequant.plan import token_budget


def write_random_model(folder, config, samples=None, device="cpu"):
    """Returns the options that calibrate it, by default on as many tokens as a trained model of its shape gets."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.nn.init.normal_(model.get_input_embeddings().weight)  # so that tokens differ, and reach every expert
    model.save_pretrained(folder)
    samples = samples or token_budget(Architecture(config.to_dict())) // DEFAULT_SEQ_LEN
    rows = torch.randint(config.vocab_size, (samples, DEFAULT_SEQ_LEN)).tolist()
    data = folder.with_name("ids.jsonl")
    data.write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    return {"data": data, "samples": samples, "seq_len": DEFAULT_SEQ_LEN}
