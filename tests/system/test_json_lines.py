import json
from pathlib import Path

import pytest

from moequant.errors import MoequantError
from moequant.system.json_lines import parse_json


def nested(depth):
    return '{"a": ' * depth + "1" + "}" * depth


@pytest.mark.parametrize("text", [nested(101), nested(5_000), "[" * 1_000_000], ids=["just past", "valid", "unclosed"])
def test_deep_nesting_is_refused_whatever_the_parser_could_take(text):
    with pytest.raises(MoequantError, match=r"a\.json, line 9: the JSON is nested too deeply"):
        parse_json("\n\n" + text, Path("a.json"), 7)


@pytest.mark.parametrize(
    "text",
    [nested(100), json.dumps([[{}]] * 500), json.dumps(["\\", '"' + "[{" * 500, "]"])],
    ids=["at the limit", "wide", "brackets in strings"],
)
def test_many_brackets_are_not_deep_nesting(text):
    assert parse_json(text, Path("a.json")) == json.loads(text)
