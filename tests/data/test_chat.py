import datetime

import pytest
from transformers import AutoTokenizer

from moequant.data.chat import chat_ids
from tests.tiny import write_tokenizer


@pytest.mark.parametrize(
    "template",
    [
        "{{ strftime_now('%Y') }}|{{ messages[0].content }}",
        "{%- if strftime_now is defined %}{% set day = '' + strftime_now('%Y') %}{% endif %}"
        "{% for turn in messages[:1] %}{{ day }}|{{ turn.content }}{% endfor %}",
    ],
)
def test_a_template_prints_a_fixed_date_for_calibration_and_the_real_one_for_replies(tmp_path, template):
    write_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template, turns = template, [{"role": "user", "content": "Hello"}]
    assert tokenizer.decode(chat_ids(tokenizer, turns)) == "January 01, 2025|Hello"
    assert tokenizer.decode(chat_ids(tokenizer, turns, real_date=True)) == f"{datetime.date.today().year}|Hello"
