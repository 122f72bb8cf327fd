"""Turning a conversation into the token ids that the model would see."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateSyntaxError

from moequant.errors import MoequantError

type Turn = dict[str, Any]
_SHAREGPT_NAMES = {"user": "human", "assistant": "gpt"}
# Put before a template, on its first line. transformers passes no function of ours to one.
_FIXED_DATE = "{% macro strftime_now(pattern) %}January 01, 2025{% endmacro %}"
_SAMPLE = "1234567"


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def chat_ids(tokenizer: Any, messages: list[Turn], *, open_reply: bool = False, real_date: bool = False) -> list[int]:
    """Token ids by the model's chat template, or of the turns as paragraphs if it has none."""
    if not (template := _template(tokenizer)):
        return paragraph_ids(tokenizer, messages)
    options: dict[str, Any] = {"chat_template": template, "add_generation_prompt": open_reply}
    if not real_date and "strftime_now" in template:  # a fixed one keeps the tokens, and so the output, the same
        options["chat_template"] = _FIXED_DATE + template
    spell = _spelling(tokenizer, template)
    messages = [spell(_with_reasoning(turn, template)) for turn in messages]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except TemplateSyntaxError as error:
        raise MoequantError(f"the model's chat template has a fault in its line {error.lineno}: {error}") from error
    except Exception as error:  # a template is a program, and can fail as any does
        raise MoequantError(f"the model's chat template refuses this conversation: {error}") from error
    if not text:
        raise MoequantError("the model's chat template prints nothing of this conversation")
    return list(tokenizer(encodable(text), add_special_tokens=False)["input_ids"])  # the template has put them in


def paragraph_ids(tokenizer: Any, messages: list[Turn]) -> list[int]:
    return list(tokenizer(encodable("".join(f"{turn['content']}\n\n" for turn in messages)))["input_ids"])


def _template(tokenizer: Any) -> str | None:
    """Of several, the default one, or else the first by name."""
    templates = tokenizer.chat_template
    if isinstance(templates, dict) and templates:
        templates = templates.get("default") or templates[min(templates)]
    if templates and not isinstance(templates, str):
        raise MoequantError("the model's chat template is not text")
    return templates or None


def _spelling(tokenizer: Any, template: str) -> Callable[[Turn], Turn]:
    """How the template wants its turns. Given another spelling, it prints the roles and drops the text in silence."""
    is_silent = False
    for spell in (dict, _in_parts, _as_sharegpt):
        turns = [spell({"role": role, "content": _SAMPLE}) for role in ("user", "assistant")]
        with contextlib.suppress(Exception):  # it may only want other turns, such as a system one
            text = tokenizer.apply_chat_template(turns, tokenize=False, chat_template=template)
            if _SAMPLE in text:
                return spell
            is_silent |= spell is dict
    if is_silent:
        raise MoequantError("the model's chat template prints none of a conversation's text")
    return dict


def _in_parts(turn: Turn) -> Turn:
    """For templates that were made for images as well."""
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _as_sharegpt(turn: Turn) -> Turn:
    """Fine-tuning tools rewrite a template for the keys of the data."""
    return turn | {"from": _SHAREGPT_NAMES.get(turn["role"], turn["role"]), "value": turn["content"]}


def _with_reasoning(turn: Turn, template: str) -> Turn:
    """Reasoning that the template has no place for goes before the answer, or it would be lost in silence."""
    for key in ("reasoning_content", "reasoning", "thinking"):
        if isinstance(turn.get(key), str) and turn[key] and not re.search(rf"""[.'"]{key}\b""", template):
            return turn | {key: "", "content": f"{turn[key]}\n\n{turn['content']}"}
    return turn
