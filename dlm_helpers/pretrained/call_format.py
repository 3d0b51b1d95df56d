"""Finding out how a model writes tool calls, by letting its own template write some."""

import json
import re

import jinja2

from ..text.tokenizer import shared_length
from ..text.tools import CallFormat
from .template import THINK_END, ChatTemplate

NAME = "tool_to_try"
ARGUMENTS = {"key": "value"}
TOOL = {"name": NAME, "description": "", "parameters": {"type": "object", "properties": {"key": {"type": "string"}}}}


def around_calls(template: ChatTemplate, count: int, ends: list[str]) -> list[str]:
    """The text of an answer with `count` calls, split at each name and each call's arguments."""
    asked = [{"role": "user", "content": "?"}]
    call = {"type": "function", "id": "call00000", "function": {"name": NAME, "arguments": ARGUMENTS}}
    given = template(asked, tools=[TOOL])
    whole = template([*asked, {"role": "assistant", "content": "", "tool_calls": [call] * count}], False, [TOOL])
    answer = whole[shared_length(given, whole) :].rpartition(THINK_END)[2]
    answer = re.split("|".join(map(re.escape, ends)), answer)[0].strip()
    return re.split(f"{NAME}|{re.escape(json.dumps(ARGUMENTS))}", answer)


def call_format(template: ChatTemplate, ends: list[str]) -> CallFormat:
    """`ends` are the spellings of the tokens that end an answer."""
    try:
        one = around_calls(template, 1, ends)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template cannot write a tool call: {error}") from None
    if len(one) != 3:
        raise ValueError(
            "the model's chat template does not write a call as a name and then JSON, so tools are refused"
        )
    try:
        two = around_calls(template, 2, ends)
    except jinja2.TemplateError:  # as Llama 3's does
        two = []
    opening, middle, closing = one
    return CallFormat(opening, middle, two[2] if len(two) == 5 else None, closing)
