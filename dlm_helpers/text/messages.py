"""Converts the many layouts of chat messages to one: a role, a content, and perhaps tool calls."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, time
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np

Message = dict[str, Any]
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
CONTENT_KEYS = ("content", "value", "parts", "text")
TEXT_KEYS = ("text", "content", "value")  # of a part of the content
NOT_A_MESSAGE = "it must be a dictionary with the strings 'role' and 'content'"


def plain_name(name: object) -> str:
    """Return a key or a role in lower case, without surrounding space or a byte-order mark."""
    return str(name).strip().lstrip("\ufeff").casefold()


def plain(value: Any) -> Any:
    """Turn NumPy's arrays and numbers, at any depth, into Python's."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def scalar_text(value: Any) -> str:
    """Return a number, a date or a time as text. Other objects are refused, lest their `repr` be learned."""
    if not isinstance(value, str | Number | date | time | UUID):
        raise ValueError(f"it holds a {type(value).__name__}, where text was expected")
    return str(value)


def content_text(content: Any) -> str:
    """Return a message's content as text. It may be a string, a number, an object or a list of parts."""
    if isinstance(content, list | tuple):
        return "".join(map(part_text, content))
    if isinstance(content, Mapping | bool):
        return json.dumps(content, ensure_ascii=False, default=scalar_text)
    return "" if content is None else scalar_text(content)


def call_in_part(part: Any) -> Any:
    """Return the tool call in one part of a message, if it has one. Anthropic and Gemini put calls there."""
    if not isinstance(part, Mapping):
        return None
    return part if part.get("type") == "tool_use" else part.get("functionCall")


def part_text(part: Any) -> str:
    """Return the text of one part of a message. A tool call has none, and a picture or the like is refused."""
    if not isinstance(part, Mapping):
        return content_text(part)
    if call_in_part(part):
        return ""
    if part.get("functionResponse"):
        return content_text(part["functionResponse"].get("response"))
    kind = part.get("type") or "text"
    if kind != "tool_result" and not (kind.endswith("text") and part.keys() & TEXT_KEYS):
        raise ValueError(f"only text can be read, and its content has a part with {', '.join(map(repr, part))}")
    values = (part.get(key) for key in TEXT_KEYS)
    return content_text(next((value for value in values if value not in (None, "")), None))


def normalized_call(call: Any) -> dict[str, Any]:
    """Return a tool call in the layout that `transformers` takes, with its arguments parsed."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise ValueError("a tool call needs a name and arguments")
    arguments = function.get("arguments", function.get("input", function.get("args", {})))
    if isinstance(arguments, str):
        with suppress(ValueError):  # a model may have written them wrongly
            arguments = json.loads(arguments or "{}")
    arguments = json.loads(json.dumps(arguments, default=scalar_text))
    named = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", **named, "function": {"name": function["name"], "arguments": arguments}}


def normalized_message(message: Any) -> Message:
    """Return a message from OpenAI's, Anthropic's, Gemini's or ShareGPT's layout in ours."""
    if not isinstance(message, Mapping):
        raise ValueError(NOT_A_MESSAGE)
    fields = {plain_name(key): plain(value) for key, value in message.items()}
    given_role = plain_name(fields.get("role") or fields.get("from"))
    role = next((role for role, names in ROLES.items() if given_role in names), None)
    if role is None:
        raise ValueError(f"a role must be system, user, assistant or tool, not {given_role!r}")

    content = next((fields[key] for key in CONTENT_KEYS if fields.get(key) is not None), None)
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    if given_role == "function_call":  # ShareGPT's content is then the call
        calls = content
        content = ""
    calls = json.loads(calls) if isinstance(calls, str) else calls
    calls = list(calls) if isinstance(calls, list | tuple) else [calls]
    if isinstance(content, list | tuple):
        calls += filter(None, map(call_in_part, content))
        in_parts = all(isinstance(part, Mapping) and part.keys() & {"text", "functionResponse"} for part in content)
        if role == "tool" and not in_parts:
            content = json.dumps(content, ensure_ascii=False)  # a result that is a list, and not a list of parts
    if not calls and not fields.keys() & set(CONTENT_KEYS):
        raise ValueError(NOT_A_MESSAGE)

    found: Message = {"role": role, "content": content_text(content)}
    if calls:
        found["tool_calls"] = list(map(normalized_call, calls))
    if role == "tool":
        found |= {key: fields[key] for key in ("name", "tool_call_id") if fields.get(key)}
    return found | {key: fields[key] for key in ("reasoning_content", "tools") if fields.get(key)}


def is_result(part: Any) -> bool:
    return isinstance(part, Mapping) and bool(part.get("type") == "tool_result" or part.get("functionResponse"))


def split_tool_results(messages: Iterable[Any]) -> list[Any]:
    """Give each tool result a message of its own. Anthropic and Gemini put them among the parts of a user's."""
    found = []
    for message in map(plain, messages):
        key = next((key for key in ("content", "parts") if isinstance(message, Mapping) and message.get(key)), None)
        parts = message[key] if key and isinstance(message[key], list) else []
        for part in filter(is_result, parts):
            found.append({"role": "tool", "content": part_text(part), "tool_call_id": part.get("tool_use_id")})
        if not any(map(is_result, parts)):
            found.append(message)
        elif others := [part for part in parts if not is_result(part)]:
            found.append(message | {key: others})
    return found


class BadMessage(ValueError):
    """A conversation has an item that cannot be read as a message."""


def normalized_messages(messages: Iterable[Any]) -> list[Message]:
    found = []
    for index, message in enumerate(messages):
        try:
            found.append(normalized_message(message))
        except ValueError as error:
            raise BadMessage(f"message {index}: {error}") from None
    return found


def text_with_calls(message: Message) -> str:
    """Return a message's content with each call as a line of JSON, for a template that cannot write calls."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))
