"""Turning a conversation into the token ids that the model would see."""

import re
from typing import Any

from jinja2 import TemplateSyntaxError

from moequant.errors import MoequantError

_FIXED_DATE = "January 01, 2025"
_SAMPLE = {"role": "user", "content": "1234567"}


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def chat_ids(
    tokenizer: Any, messages: list[dict[str, Any]], *, open_reply: bool = False, real_date: bool = False
) -> list[int]:
    """Token ids by the model's chat template, or of the turns as paragraphs if it has none."""
    if not (template := _template(tokenizer)):
        return paragraph_ids(tokenizer, messages)
    options: dict[str, Any] = {"chat_template": template, "add_generation_prompt": open_reply}
    if not real_date:  # some templates print it; a fixed one keeps the tokens, and so the output, the same every day
        options["strftime_now"] = lambda pattern: _FIXED_DATE
    messages = [_with_reasoning(turn, template) for turn in messages]
    if _wants_parts(tokenizer, template):
        messages = [_in_parts(turn) for turn in messages]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except TemplateSyntaxError as error:
        raise MoequantError(f"the model's chat template has a fault in its line {error.lineno}: {error}") from error
    except Exception as error:  # a template is a program, and can fail as any does
        raise MoequantError(f"the model's chat template refuses this conversation: {error}") from error
    return list(tokenizer(encodable(text), add_special_tokens=False)["input_ids"])  # the template has put them in


def paragraph_ids(tokenizer: Any, messages: list[dict[str, Any]]) -> list[int]:
    return list(tokenizer(encodable("".join(f"{turn['content']}\n\n" for turn in messages)))["input_ids"])


def _template(tokenizer: Any) -> str | None:
    """Of several, the default one, or else the first by name."""
    templates = tokenizer.chat_template
    if isinstance(templates, dict) and templates:
        templates = templates.get("default") or templates[min(templates)]
    if templates and not isinstance(templates, str):
        raise MoequantError("the model's chat template is not text")
    return templates or None


def _wants_parts(tokenizer: Any, template: str) -> bool:
    """Templates made for images as well may print only the parts of a list, and nothing of a plain string."""

    def is_printed(turn: dict[str, Any]) -> bool:
        try:
            return _SAMPLE["content"] in tokenizer.apply_chat_template([turn], tokenize=False, chat_template=template)
        except Exception:  # as above
            return False

    return not is_printed(_SAMPLE) and is_printed(_in_parts(_SAMPLE))


def _in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _with_reasoning(turn: dict[str, Any], template: str) -> dict[str, Any]:
    """Reasoning that the template has no place for goes before the answer, or it would be lost in silence."""
    for key in ("reasoning_content", "reasoning", "thinking"):
        if isinstance(turn.get(key), str) and turn[key] and not re.search(rf"""[.'"]{key}\b""", template):
            return turn | {key: "", "content": f"{turn[key]}\n\n{turn['content']}"}
    return turn
