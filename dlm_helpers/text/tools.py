"""Tools that a model may call: their descriptions, how a call is written, and the grammar of an answer with calls."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .grammars import Engine, json_rule
from .json_schemas import as_schema, is_pydantic, narrowed_schema, strict_generator
from .messages import Message

Tool = dict[str, Any]  # a name, a description and parameters
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "schema")
KNOWN_KEYS = (*SCHEMA_KEYS, "outputSchema", "annotations", "cache_control", "_meta", "icons")
CHOICES = ("auto", "required", "none")
TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
INSTRUCTION = (
    "You can call these functions:\n{tools}\n\nTo call one, reply with only this JSON:\n"
    '{{"name": "function name", "arguments": {{"parameter": value}}}}\n'
    "If no function is needed, or its result is already given, answer in plain words."
)


class CallFormat(NamedTuple):
    """Holds the text around calls: opening, name, middle, arguments, (between, name, middle, arguments)*, closing."""

    opening: str
    middle: str
    between: str | None  # None if an answer holds only one call
    closing: str

    @property
    def tag(self) -> str:
        """Return the marker that opens a call, such as `<tool_call>`, or "" if there is none."""
        return found[0] if (found := TAG.match(self.opening)) else ""


JSON_LINES = CallFormat('{"name": "', '", "arguments": ', '}\n{"name": "', "}")  # as `text_with_calls` has them


def as_tool(tool: Any) -> Tool:
    """Convert a dictionary, a typed function or a Pydantic model to a tool's name, description and parameters."""
    if isinstance(tool, Mapping):
        fields = tool.get("function", tool)
        if not isinstance(fields, Mapping):
            raise ValueError("its 'function' must be a dictionary")
        name = fields.get("name")
        description = fields.get("description")
        parameters: Any = next((fields[key] for key in SCHEMA_KEYS if fields.get(key)), {})
        odd = [key for key in fields if key not in KNOWN_KEYS and isinstance(fields[key], Mapping | list)]
        if odd and not parameters:
            raise ValueError(f"it has {odd[0]!r}, and no 'parameters' with the JSON Schema of its arguments")
    elif is_pydantic(tool) or inspect.isroutine(tool):
        from pydantic import PydanticUserError, TypeAdapter

        name = tool.__name__
        description = inspect.cleandoc(tool.__doc__ or "")
        try:
            parameters = TypeAdapter(tool).json_schema(schema_generator=strict_generator())
        except (PydanticUserError, NameError) as error:
            raise ValueError(f"its types have no JSON form: {str(error).partition('.')[0]}") from None
    else:
        raise ValueError(f"it must be a dictionary, a typed function or a Pydantic model, not {type(tool).__name__}")

    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"it needs a name of letters, digits, _, . and -, not {name!r}")
    parameters = as_schema(parameters)
    if "$ref" not in parameters:
        parameters = {"type": "object", "properties": {}} | parameters
    if parameters.get("type", "object") != "object":
        raise ValueError("its parameters must be an object, so that each is given by name")
    return {"name": name, "description": str(description or ""), "parameters": parameters}


def as_tools(given: Any) -> list[Tool]:
    if not isinstance(given, list | tuple):
        raise ValueError(f"tools must be a list, not {type(given).__name__}")
    tools: list[Tool] = []
    for index, tool in enumerate(given):
        try:
            tools.append(as_tool(tool))
        except ValueError as error:
            raise ValueError(f"tool {index}: {error}") from None
        if any(each["name"] == tools[-1]["name"] for each in tools[:-1]):
            raise ValueError(f"two tools are named {tools[-1]['name']!r}")
    return tools


def as_choice(given: Any, tools: Sequence[Tool]) -> str:
    """Return `tool_choice` as one of `CHOICES` or a tool's name, which OpenAI's clients wrap in a dictionary."""
    if isinstance(given, Mapping) and isinstance(function := given.get("function", given), Mapping):
        given = function.get("name", given)
    known = [*CHOICES, *(tool["name"] for tool in tools)]
    if given not in known:
        raise ValueError(f"tool_choice must be one of {', '.join(known)}, not {given!r}")
    if not tools and given == "required":
        raise ValueError("tool_choice='required' needs tools")
    return str(given)


def with_instruction(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """Rewrite a chat for a template that knows no tools: the system describes them, and the user gives results."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    system = [each["content"] for each in messages[:1] if each["role"] == "system"]
    opening = {"role": "system", "content": "\n\n".join([*system, INSTRUCTION.format(tools=listed)])}
    return [opening, *map(as_users_report, messages[len(system) :])]


def as_users_report(message: Message) -> Message:
    """Turn a tool's result into a message from the user. Any other message stays as it is."""
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"The function returned: {message['content']}"}


def call_rules(engine: Engine, form: CallFormat, tools: Sequence[Tool], choice: str) -> list[str]:
    """Return the grammar of `answer`, with tool calls. A call's arguments are captured under its tool's index."""
    literal = engine.literal
    chosen = [(index, tool) for index, tool in enumerate(tools) if choice in (*CHOICES, tool["name"])]
    rules = [f'arguments_{i}[capture="{i}"]: {json_rule(narrowed_schema(tool["parameters"]))}' for i, tool in chosen]
    calls = (f"{literal(tool['name'] + form.middle)} arguments_{index}" for index, tool in chosen)
    rules.append(f"call: {' | '.join(calls)}")
    more = f"({literal(form.between)} call)*" if form.between and choice in CHOICES else ""
    rest = f"{more} {literal(form.closing)}"

    if choice != "auto":
        return [*rules, f"answer: {literal(form.opening)} call {rest}"]
    if form.tag:
        rules.append(engine.text_until("lead", form.tag))
        return [*rules, f"answer: TEXT | lead {literal(form.opening.removeprefix(form.tag))} call {rest}"]
    # With no tag, JSON is a call only once it has named a tool.
    for index, tool in chosen:
        rules.append(engine.text_until(f"lead_{index}", form.opening + tool["name"] + form.middle[:1]))
    firsts = " | ".join(f"lead_{index} {literal(form.middle[1:])} arguments_{index}" for index, _ in chosen)
    return [*rules, f"answer: TEXT | ({firsts}) {rest}"]
