"""Turning a table's row into records: a text, or pairs of a prompt and an answer."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

from ..decoding.checks import is_number
from ..text.messages import (
    BadMessage,
    Message,
    content_text,
    normalized_messages,
    plain,
    plain_name,
    scalar_text,
    split_tool_results,
    text_with_calls,
)
from .columns import EXTRA_COLUMNS, Named, find_columns, no_columns, require_one_reading, with_dotted_names

LONGEST_RECORD = 2**24  # characters
LONGEST_HISTORY = 2**16  # characters, which is eight for each token of the longest context
MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"')


class Pair(NamedTuple):
    """Holds one answer to learn, with the turns of the conversation before it."""

    turns: tuple[tuple[str, str], ...]  # (role, text), before the answer
    answer: str
    with_calls: str = ""  # if there are tools or calls: all the messages as JSON, for a template that can write them

    @property
    def prompt(self) -> str | list[Message]:
        """Return the prompt as `generate` takes it: a string for one request, and otherwise messages."""
        if [role for role, _ in self.turns] == ["user"] and not (self.with_calls and "tools" in self.messages[0]):
            return self.turns[0][1]
        return self.messages[:-1]

    @property
    def messages(self) -> list[Message]:
        """Return the whole conversation, which ends with the answer."""
        if self.with_calls:
            return list(json.loads(self.with_calls))
        return [{"role": role, "content": text} for role, text in (*self.turns, ("assistant", self.answer))]


class Turn(NamedTuple):
    """Holds one message of a conversation, and whether training learns it."""

    message: Message
    learned: bool = True  # false for an assistant's turn that is only context
    reasons: bool = False  # whether it has reasoning beside its content


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_false(cell: Any) -> bool:
    return plain_name(cell) in ("false", "0", "0.0")


def cell_text(cell: Any) -> str:
    """Return a cell as text. Numbers keep their spelling, and a missing value is empty."""
    if is_missing(cell):
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, Mapping):
        keys = ", ".join(map(str, cell))
        raise ValueError(f"a cell holds a dict, where text was expected; name one of its keys ({keys}) as COLUMN.KEY")
    if isinstance(cell, list | tuple | bytes):
        raise ValueError(f"a cell holds a {type(cell).__name__}, where text was expected")
    if len(text := scalar_text(cell)) > LONGEST_RECORD:
        raise ValueError(f"a cell has more than {LONGEST_RECORD:,} characters, which is the limit")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("a cell is not valid Unicode: it has a lone surrogate") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def list_in(cell: Any, what: str) -> list[Any]:
    """Return the list in a cell, which a CSV holds as JSON. `what` names it in an error."""
    if isinstance(cell, str):
        try:
            cell = json.loads(cell.strip() or "[]")
        except ValueError:
            raise ValueError(f"its {what} are not a JSON list") from None
    if not (is_missing(cell) or isinstance(cell, list | tuple)):
        raise ValueError(f"its {what} must be a list, not {type(cell).__name__}")
    return [] if is_missing(cell) else list(cell)


def tools_in(cell: Any) -> list[Any]:
    """Return the descriptions of a row's tools as they are, without the wrapper that OpenAI puts around each."""
    tools = list_in(cell, "tools")
    return [tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in tools]


def holds_messages(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and bool(cell) and isinstance(cell[0], Mapping)


def text_turn(role: str, cell: Any, learned: bool = True) -> Turn:
    return Turn({"role": role, "content": cell_text(cell)}, learned)


def system_text(cell: Any) -> Any:
    """Return a system prompt's cell, with its parts joined if it has several."""
    cell = cell.get("parts", cell) if isinstance(cell, Mapping) else cell
    return content_text(cell) if isinstance(cell, list | tuple) else cell


def turns_in(cell: Any) -> list[Turn]:
    """Return the turns in a cell of messages.

    OpenAI marks a turn that is not to be learned with `weight`, Axolotl with `train`, and torchtune with `masked`.
    """
    given = [{"text": None, **each} if isinstance(each, Mapping) else each for each in list_in(cell, "messages")]
    turns = []
    for original, message in zip(given, normalized_messages(given), strict=True):
        marked = any(is_false(original.get(key)) for key in ("weight", "train", "training")) or original.get("masked")
        reasons = any(original.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
        turns.append(Turn(message | {"content": cell_text(message["content"])}, learned=not marked, reasons=reasons))
    return turns


def prompt_turns(cells: Mapping[str, Any]) -> list[Turn]:
    """Return the turns before a row's answer: any history, and then the request with its input and context."""
    if holds_messages(cells["prompt"]):
        return [Turn(turn.message, learned=False) for turn in turns_in(cells["prompt"])]
    turns = []
    for exchange in list_in(cells.get("history"), "earlier turns"):
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise ValueError("its history must be a list of [request, reply] pairs")
        turns += [text_turn("user", exchange[0]), text_turn("assistant", exchange[1], learned=False)]
    parts = (cell_text(cells.get(part)) for part in ("prompt", "input", "context"))
    return [*turns, text_turn("user", "\n\n".join(filter(None, parts)))]


def conversations_in(cells: Mapping[str, Any]) -> list[list[Turn]]:
    """Return a row's conversation, or one for each answer if it lists several right ones."""
    if "messages" in cells:
        turns = turns_in(cells["messages"])
        if cells.get("chosen") and turns and turns[-1].message["role"] != "assistant":  # as LLaMA-Factory has it
            chosen = cells["chosen"]
            if isinstance(chosen, str):
                last = [text_turn("assistant", chosen)]
            else:
                last = turns_in(chosen if holds_messages(chosen) else [chosen])
            turns = [*(turn._replace(learned=False) for turn in turns), *last]
        return [turns]
    prompt = prompt_turns(cells)
    answer = cells["answer"]
    if not holds_messages(answer):
        answers = answer or [""] if isinstance(answer, list | tuple) else [answer]
        return [[*prompt, text_turn("assistant", each)] for each in answers]
    rest = turns_in(answer)
    repeats_prompt = [turn.message for turn in rest[: len(prompt)]] == [turn.message for turn in prompt]
    return [rest if repeats_prompt else prompt + rest]


def pairs_in(turns: list[Turn], left_out: Counter[str], longest: float) -> Iterator[Pair]:
    """Yield a pair for each of the assistant's turns, until those before its request exceed `longest` characters."""
    messages = [turn.message for turn in turns]
    texts = tuple((message["role"], text_with_calls(message)) for message in messages)
    uses_tools = (at for at, message in enumerate(messages) if message.keys() & {"tool_calls", "tools"})
    first_with_tools = next(uses_tools, len(messages))
    history = [0, 0, *accumulate(len(text) for _, text in texts)]
    for at, (role, text) in enumerate(texts):
        if role != "assistant":
            continue
        if at < first_with_tools or "reasoning_content" not in messages[at]:
            left_out["reasoning beside an answer"] += turns[at].reasons
        if not turns[at].learned:
            left_out["assistant's turns that are only context"] += 1
        elif history[at] > longest:
            left_out["answers too late in a chat for any context"] += 1
        elif not (text.strip() and any(before.strip() for _, before in texts[:at])):
            left_out["pairs with an empty prompt or answer"] += 1
        elif at >= first_with_tools:
            yield Pair(texts[:at], text, json.dumps(messages[: at + 1], default=scalar_text))
        else:
            yield Pair(texts[:at], text)
    if not texts or texts[-1][0] != "assistant":
        left_out["endings of conversations, which have no answer"] += 1


def is_as_named(part: str, cells: Mapping[str, Any]) -> bool:
    """Return whether a column holds what its name suggests. One called "label" or "history" may not."""
    if part == "approval":  # a 0 or a 1 may be a class, so only the words count
        return plain_name(cells[part]) in ("true", "false")
    if part in ("tools", "chosen"):
        return bool(cells[part]) and not is_missing(cells[part])
    if part in ("history", "input", "context") and holds_messages(cells["prompt"]):
        return False
    return part != "history" or not isinstance(cells[part], str) or bool(re.match(r"\s*\[\s*[][]", cells[part]))


class FormattedCell(str):
    """The text of a workbook's cell whose format, such as a date's, makes it show something else."""

    place: str


def parse_cell(part: str, cell: Any) -> Any:
    """Parse the messages that a CSV holds as JSON, and give each tool's result a message of its own."""
    if isinstance(cell, FormattedCell):
        raise ValueError(f"{cell.place}, so what it shows is unknown; make its column text, or save the sheet as CSV")
    if part == "messages":
        cell = list_in(cell, "messages")
    elif part in ("prompt", "answer", "chosen") and isinstance(cell, str) and MESSAGES_AS_JSON.match(cell):
        with suppress(json.JSONDecodeError, BadMessage):  # then it is text that only begins like them
            normalized_messages(parsed := json.loads(cell))
            cell = parsed
    return split_tool_results(cell) if part != "tools" and holds_messages(cell) else cell


def cells_in(row: Any, named: Named, left_out: Counter[str], reader: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the columns of a row that are read, and their cells. Both are keyed by part, such as "prompt"."""
    row = plain(row)
    if isinstance(row, str) or is_number(row) or is_missing(row):
        row = {"text": row}
    elif isinstance(row, list | tuple):
        row = {"messages": row} if holds_messages(row) else dict(enumerate(row))
    elif not isinstance(row, Mapping):
        raise ValueError(f"a row must be text or an object with named columns, not {type(row).__name__}")
    row = with_dotted_names(row, named)
    if (columns := find_columns(row, named)) is None:
        raise no_columns(row, named)
    if reader > 2:
        require_one_reading(row, columns, named)
    else:
        unread = {"tools", "chosen", *(EXTRA_COLUMNS["prompt"] if "prompt" in named else ())}
        columns = {part: column for part, column in columns.items() if part not in unread}
    cells = {part: row[column] for part, column in columns.items()}
    if reader > 2:
        cells = {part: parse_cell(part, cell) for part, cell in cells.items()}
    columns = {part: column for part, column in columns.items() if is_as_named(part, cells)}
    unused = (name for name, cell in row.items() if name not in columns.values() and not is_missing(cell) and str(cell))
    left_out.update(f"cells of the unused column {str(name)[:40]!r}" for name in unused)
    return columns, {part: cells[part] for part in columns}


def records_in(cells: Mapping[str, Any], left_out: Counter[str], reader: int) -> Iterator[str | Pair]:
    """Yield the text or the pairs in a row's `cells`, which are keyed by part."""
    if "text" in cells:
        if (text := cell_text(cells["text"])).strip():
            yield text
        else:
            left_out["rows with no text"] += 1
    elif plain_name(cells.get("approval")) == "false":
        left_out["rows that are labelled false"] += 1
    else:
        system = text_turn("system", system_text(cells.get("system")))
        for turns in conversations_in(cells):
            has_own = bool(turns) and turns[0].message["role"] == "system"
            turns = [system, *turns] if system.message["content"].strip() and not has_own else turns
            if turns and (tools := tools_in(cells.get("tools"))):
                turns = [turns[0]._replace(message=turns[0].message | {"tools": tools}), *turns[1:]]
            yield from pairs_in(turns, left_out, LONGEST_HISTORY if reader > 2 else math.inf)


def cells_of_reader_1(columns: Mapping[str, Any], cells: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the cells that reader 1 ignored, so that a run which it began continues on the same text."""
    if "messages" in cells:
        kept = ("role", "from", "content", "value")
        messages = list_in(cells["messages"], "messages")
        return {"messages": [{key: each[key] for key in each if plain_name(key) in kept} for each in messages]}
    unread = ["history", "approval"]
    if "instruction" in plain_name(columns.get("system")):
        unread.append("system")
    return {part: cell for part, cell in cells.items() if part not in unread}
