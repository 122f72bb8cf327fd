"""`moequant generate`."""

import json
import re
from datetime import date

import pytest
import torch
from transformers import AutoTokenizer

import moequant
from tests.runtime.retyping import retyped


def greedy(folder, text, count):
    """Token ids, by a whole forward pass for each."""
    model, tokenizer = moequant.load(folder, "cpu"), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text)["input_ids"]
    for _ in range(count):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[-count:], tokenizer


@pytest.fixture
def folder(quantized, tmp_path):
    """In fp32, so that a cached step and a whole pass choose alike."""
    return retyped(quantized(), tmp_path / "model", "float32")


@pytest.mark.parametrize("has_template", [True, False])
def test_the_reply_is_greedy_whatever_the_model_prefers(run_cli, folder, has_template):
    preferred = {"do_sample": True, "temperature": 50.0, "repetition_penalty": 0.01, "num_return_sequences": 2}
    (folder / "generation_config.json").write_text(json.dumps(preferred))
    if not has_template:
        (folder / "chat_template.jinja").unlink()
    ids, tokenizer = greedy(folder, "<user>Why?</s><assistant>" if has_template else "Why?", 10)
    ended = run_cli("generate", folder, "Why?", "--max-new-tokens", 10, "--device", "cpu")
    assert ended.returncode == 0
    assert ended.stdout == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
    assert "--max-new-tokens after 10 tokens" in ended.stderr


def test_a_template_that_asks_for_the_date_gets_todays(run_cli, folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} {{ strftime_now('%Y') }}")
    ids, tokenizer = greedy(folder, f"Why? {date.today().year}", 10)
    ended = run_cli("generate", folder, "Why?", "--max-new-tokens", 10, "--device", "cpu")
    assert ended.stdout == tokenizer.decode(ids, skip_special_tokens=True) + "\n"


def test_the_reply_ends_at_a_stop_token(run_cli, folder):
    ids, tokenizer = greedy(folder, "<user>Why?</s><assistant>", 3)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, ids[-1]]}))
    ended = run_cli("generate", folder, "Why?", "--device", "cpu")
    assert ended.stdout == tokenizer.decode(ids[: ids.index(ids[-1]) + 1]) + "\n"
    assert "limit" not in ended.stderr


@pytest.mark.parametrize(
    ("prompt", "message"), [(" ", "prompt is empty"), ("x" * 600, "reads at most 512")], ids=["empty", "long"]
)
def test_a_bad_prompt_gets_one_line(run_cli, quantized, prompt, message):
    ended = run_cli("generate", quantized(), prompt)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert message in ended.stderr and ended.stderr.count("\n") == 1


def test_an_expert_cache_gives_the_same_reply_and_reports_on_standard_error(run_cli, quantized):
    command = "generate", quantized(), "Why?", "--max-new-tokens", 6, "--device", "cpu"
    plain, cached = run_cli(*command), run_cli(*command, "--expert-cache", "0.1MB")
    assert (cached.returncode, cached.stdout) == (0, plain.stdout)
    assert re.search(r"Expert cache of .* [\d.]+% hits .* moved, P95 [\d.,]+ ms a token", cached.stderr)
    assert "Expert cache" not in plain.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"penalty_alpha": 0.6, "top_k": 4},
        {"dola_layers": "high", "prompt_lookup_num_tokens": 3, "guidance_scale": 3.0},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "force_words_ids": [[5]]},
        {"cache_implementation": "quantized", "token_healing": True, "max_time": 0.0, "forced_bos_token_id": 9},
        {"stop_strings": [], "eos_token_id": [], "pad_token_id": -1, "no_repeat_ngram_size": 1},
        {"bad_words_ids": [[99_999], []], "suppress_tokens": [99_999]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_of_decoding_are_not_taken_up(run_cli, folder, settings):
    ids, tokenizer = greedy(folder, "<user>Why?</s><assistant>", 5)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    ended = run_cli("generate", folder, "Why?", "--max-new-tokens", 5, "--device", "cpu")
    assert ended.stdout == tokenizer.decode(ids, skip_special_tokens=True) + "\n"


def test_the_reply_ends_at_a_stop_string(run_cli, folder):
    ids, tokenizer = greedy(folder, "<user>Why?</s><assistant>", 20)
    pieces = [tokenizer.decode([token]) for token in ids]
    stop = next(piece for piece in pieces if piece.isascii() and piece.isalnum())
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": [stop]}))
    ended = run_cli("generate", folder, "Why?", "--device", "cpu")
    end = next(number for number, piece in enumerate(pieces, 1) if stop in piece)
    assert ended.stdout == tokenizer.decode(ids[:end], skip_special_tokens=True) + "\n"
    assert "limit" not in ended.stderr


def test_stop_strings_that_are_not_text(run_cli, folder):
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": ["a", 7]}))
    assert "`stop_strings[1]` must be text" in run_cli("generate", folder, "Why?", "--device", "cpu").stderr


def test_generation_settings_that_are_not_json_are_passed_over(folder):
    (folder / "generation_config.json").write_text("")
    with pytest.warns(UserWarning, match="not valid JSON"):
        assert moequant.load(folder, "cpu").generation_config.eos_token_id == 1
