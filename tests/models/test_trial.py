"""What cannot work is refused from its config, for a reason that is true."""

import json

import pytest
from transformers import CONFIG_MAPPING

import moequant
from moequant import MoequantError
from moequant.pipeline.job import open_source
from tests.tiny import tiny_config

SMALL = {"vocab_size": 288, "hidden_size": 128, "num_hidden_layers": 2, "pad_token_id": None}
SPARSE = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "mlp_layer_types": ["dense", "sparse"]}
WIDE = {"layer_types": ["linear_attention"] * 2, "num_experts": 16}


def saved(folder, model_type, settings):
    CONFIG_MAPPING[model_type](**settings).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("jamba", {}, "final norm"),
        ("lfm2_moe", {"layer_types": ["full_attention"] * 32}, "final norm"),  # its SiLU is a function, not a module
        ("glm_moe_dsa", SMALL | SPARSE, "return more than the residual stream"),
        ("deepseek_v32", SMALL | SPARSE, "one row's masks and positions serve a batch"),
        ("qwen4_moe_text", SMALL | WIDE, "residual stream is 512 wide"),
        ("mixtral", SMALL | {"num_attention_heads": 4, "num_key_value_heads": 3}, r"layer 0 fails \(RuntimeError"),
    ],
)
def test_a_model_that_cannot_be_streamed(tmp_path, model_type, settings, reason):
    model = saved(tmp_path, model_type, settings)
    with pytest.raises(MoequantError, match=reason):
        moequant.inspect(model)
    with pytest.raises(MoequantError, match=reason):
        moequant.quantize(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("nemotron_h", {}, "no gate"),  # these two have an infinity in their configs
        ("granitemoehybrid", {}, "no rule for loading its experts"),
        ("doge", {"is_moe": True, "num_experts": 16}, "not stacked SwiGLU"),
        ("doge", {"num_experts": 16}, "dense model"),
        ("mixtral", {"hidden_act": "gelu"}, "another activation"),
        ("qwen3_vl_moe", {}, "no text-only causal class"),
    ],
)
def test_the_reason_for_a_refusal_is_true(tmp_path, model_type, settings, reason):
    with pytest.raises(MoequantError, match=reason):
        moequant.quantize(saved(tmp_path, model_type, settings), tmp_path / "out")


def test_the_trial_gives_the_weights_no_storage(tmp_path):
    """The head alone would take 8 TB, and the experts of a layer as much."""
    sizes = {"vocab_size": 1 << 24, "hidden_size": 1 << 18, "intermediate_size": 1 << 20, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(tiny_config("mixtral", **sizes)))
    assert open_source(tmp_path).architecture.hidden_size == 1 << 18
