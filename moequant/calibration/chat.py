"""Turning a conversation into the token ids that the model would see."""

import re
from typing import Any

import jinja2

from moequant.errors import MoequantError

# Some templates print today's date. A fixed one keeps the tokens, and so the output, the same from day to day.
_FIXED_DATE = "{%- macro strftime_now(pattern) -%}January 01, 2025{%- endmacro -%}"


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def chat_ids(
    tokenizer: Any, messages: list[dict[str, Any]], *, open_reply: bool = False, real_date: bool = False
) -> list[int]:
    """Token ids by the model's chat template, or of the turns as paragraphs if it has none."""
    if not tokenizer.chat_template:
        return list(tokenizer(encodable("".join(f"{turn['content']}\n\n" for turn in messages)))["input_ids"])
    template = ("" if real_date else _FIXED_DATE) + tokenizer.get_chat_template()
    messages = [_with_reasoning(turn, template) for turn in messages]
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=open_reply, chat_template=template
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise MoequantError(f"the model's chat template refuses this conversation: {error}") from error
    return list(tokenizer(encodable(text), add_special_tokens=False)["input_ids"])  # the template has put them in


def _with_reasoning(turn: dict[str, Any], template: str) -> dict[str, Any]:
    """Reasoning that the template has no place for goes before the answer, or it would be lost in silence."""
    for key in ("reasoning_content", "reasoning", "thinking"):
        if isinstance(turn.get(key), str) and turn[key] and not re.search(rf"""[.'"]{key}\b""", template):
            return turn | {key: "", "content": f"{turn[key]}\n\n{turn['content']}"}
    return turn
