"""A model's chat template, and what rendering a sample reveals of how it writes tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2

from ..text.messages import Message, text_with_calls
from ..text.tokenizer import shared_length
from ..text.tools import CallFormat, Tool, as_users_report, with_instruction

Messages = Sequence[Mapping[str, Any]]
THINK = "<think>"
THINK_END = "</think>"

# A sample conversation with a tool. Rendering it shows how a template writes calls and results.
NAME = "tool_to_try"
ARGUMENTS = {"key": "value"}
TOOL = {"name": NAME, "description": "", "parameters": {"type": "object", "properties": {"key": {"type": "string"}}}}
QUESTION = {"role": "user", "content": "?"}
CALL = {"type": "function", "id": "call00000", "function": {"name": NAME, "arguments": ARGUMENTS}}
RESULT = 'THE "RESULT"'

# The template for training on pairs, if a model has none of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def with_parsed_result(message: Message) -> Message:
    """Parse a tool's result if it is a JSON object or array. Any other message stays as it is."""
    try:
        value = json.loads(message["content"]) if message["role"] == "tool" else None
    except json.JSONDecodeError:
        return message
    return message | {"content": value} if isinstance(value, dict | list) else message


def with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return {key: message[key] for key in message if key != "tool_calls"} | {"content": text_with_calls(message)}


def require_shown(messages: Sequence[Message], text: str) -> None:
    """Refuse a template that has dropped a message. It may drop an earlier thought, and the words beside a call."""
    for message in messages:
        content = message["content"]
        if isinstance(content, str) and "tool_calls" not in message:
            content = (content.rpartition(THINK_END)[2] if message["role"] == "assistant" else content).strip()
            forms = (content, *(json.dumps(content, ensure_ascii=ascii)[1:-1] for ascii in (False, True)))
            if not any(form in text for form in forms):
                raise ValueError(
                    f"the model's chat template leaves out the {message['role']} message {content[:40]!r}; "
                    "put its text in a user's message"
                )


@dataclass(frozen=True)
class ChatTemplate:
    """Renders messages as text. It is plain data, so that a checkpoint can store it."""

    source: str  # in Jinja
    spellings: dict[str, str]  # of the special tokens that it may name, such as `eos_token`
    tool_source: str | None = None  # the template named "tool_use", if there is one

    @property
    def for_tools(self) -> "ChatTemplate":
        return ChatTemplate(self.tool_source, self.spellings) if self.tool_source else self

    @property
    def published(self) -> str | dict[str, str]:
        """Return the source as a `transformers` tokenizer holds it."""
        return {"default": self.source, "tool_use": self.tool_source} if self.tool_source else self.source

    @property
    def writes_calls(self) -> bool:
        return "tool_calls" in self.source

    @cached_property
    def shown_result(self) -> str:
        """Return the text of a conversation that ends in a tool's `RESULT`, or nothing if that is refused."""
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        result = {"role": "tool", "content": RESULT, "name": NAME, "tool_call_id": CALL["id"]}
        try:
            return self([QUESTION, calling, result])
        except (jinja2.TemplateError, TypeError):
            return ""

    def readable(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        """Rewrite the tools, calls and results that this template could not show, as text that it can."""
        if tools and not self.takes_tools:
            messages = with_instruction(messages, tools)
        if json.dumps(RESULT) in self.shown_result:  # it encodes a result as JSON itself
            messages = [with_parsed_result(each) for each in messages]
        elif RESULT not in self.shown_result:
            messages = list(map(as_users_report, messages))
        return messages if self.writes_calls else list(map(with_calls_as_text, messages))

    @property
    def takes_tools(self) -> bool:
        return self.writes_calls and "tools" in self.source

    def __call__(
        self, messages: Messages, to_answer: bool = True, tools: Messages = (), thinking: bool | None = None
    ) -> str:
        """Render messages as text. With `to_answer`, it ends in the prompt for the assistant's turn."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = dict(self.spellings)
        if tools:
            variables["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if thinking is not None:
            variables["enable_thinking"] = thinking
        texts, _ = render_jinja_template(
            [list(messages)], chat_template=self.source, add_generation_prompt=to_answer, **variables
        )
        return str(texts[0])


def around_calls(template: ChatTemplate, count: int, ends: list[str]) -> list[str]:
    """Render an answer with `count` sample calls, and return the text around their names and arguments."""
    # The prompt may end in a thought, whose tag begins as a call's does, and which the whole chat may lack.
    given = re.sub(rf"{THINK}\s*({THINK_END}\s*)?$", "", template([QUESTION], tools=[TOOL]))
    whole = template([QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL] * count}], False, [TOOL])
    answer = whole[shared_length(given, whole) :].rpartition(THINK_END)[2]
    answer = re.split("|".join(map(re.escape, ends)), answer)[0].strip()
    return re.split(f"{NAME}|{re.escape(json.dumps(ARGUMENTS))}", answer)


def call_format(template: ChatTemplate, ends: list[str]) -> CallFormat:
    """Find how a template writes tool calls. `ends` are the spellings of the tokens that end an answer."""
    try:
        one = around_calls(template, 1, ends)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template cannot write a tool call: {error}") from None
    if len(one) != 3:
        raise ValueError("tools need a chat template that writes a call as a name and then JSON, and this does not")
    try:
        two = around_calls(template, 2, ends)
    except jinja2.TemplateError:  # as Llama 3's does
        two = []
    opening, middle, closing = one
    return CallFormat(opening, middle, two[2] if len(two) == 5 else None, closing)
