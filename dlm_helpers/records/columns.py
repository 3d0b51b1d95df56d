"""From a table's rows to records: finding the columns, and reading their cells."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

USUAL_NAMES = {  # in each, the first that is there
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "input", "query", "source"),
    "answer": ("answer", "completion", "response", "output", "target"),
    "text": ("text", "content", "document"),
}
BESIDE_A_PROMPT = {"system": ("system_prompt", "system"), "input": ("input",), "context": ("context",)}
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
SHAPES = (("messages",), ("prompt", "answer"), ("text",))
LONGEST_RECORD = 2**24  # characters

Named = Mapping[str, str]  # a part, such as "prompt" -> the name of its column


class Pair(NamedTuple):
    turns: tuple[tuple[str, str], ...]  # (role, text), before the answer
    answer: str

    @property
    def prompt(self) -> str | list[dict[str, str]]:
        """As `generate` takes it."""
        if [role for role, _ in self.turns] == ["user"]:
            return self.turns[0][1]
        return self.messages

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": text} for role, text in self.turns]


Record = str | Pair


def plain_name(name: object) -> str:
    return str(name).strip().lstrip("\ufeff").casefold()


def find_columns(header: Iterable[Any], named: Named) -> dict[str, Any] | None:
    """Each part's column in `header`, or None if it lacks one."""
    columns = list(header)
    present = {plain_name(name): name for name in columns}
    for shape in SHAPES:
        choices = {part: [plain_name(named[part])] if part in named else USUAL_NAMES[part] for part in shape}
        taken = set(map(plain_name, named.values()))
        found = {
            part: [name for name in names if name in present and (part in named or name not in taken)]
            for part, names in choices.items()
        }
        if named.keys() <= set(shape) and all(found.values()):
            chosen = {part: names[0] for part, names in found.items()}
            if "prompt" in chosen and "prompt" not in named:
                spare = present.keys() - set(chosen.values())
                chosen |= {part: name for part, names in BESIDE_A_PROMPT.items() for name in names if name in spare}
            if twice := [name for name in chosen.values() if list(map(plain_name, columns)).count(name) > 1]:
                raise ValueError(f"two columns are called {twice[0]!r}; rename one")
            return {part: present[name] for part, name in chosen.items()}
    return None


def no_columns(header: Iterable[Any], named: Named) -> ValueError:
    wanted = " and ".join(map(repr, named.values())) if named else "text, messages, or both a prompt and an answer"
    return ValueError(
        f"found no columns for {wanted} among {repr(list(header))[:200]}. Name them with dlm.Data(..., text=), or its "
        "prompt= and answer=, or messages= (--column PART NAME)"
    )


def unused(column: object) -> str:
    return f"cells of the unused column {str(column)[:40]!r}"


def cell_text(cell: Any) -> str:
    """Numbers keep their spelling, and a missing value is empty."""
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, Mapping | list | tuple | bytes):
        raise ValueError(f"a cell holds a {type(cell).__name__}, where text was expected")
    if len(text := str(cell)) > LONGEST_RECORD:
        raise ValueError(f"a cell has more than {LONGEST_RECORD:,} characters, which is the limit")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("a cell is not valid Unicode: it has a lone surrogate") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def turns_in(cell: Any) -> list[tuple[str, str]]:
    if isinstance(cell, str):
        try:
            cell = json.loads(cell.strip() or "[]")
        except ValueError:
            raise ValueError("its messages are not a JSON list") from None
    turns = []
    for message in [] if cell is None else cell if isinstance(cell, list | tuple) else [None]:
        if not isinstance(message, Mapping):
            raise ValueError("its messages must be a list of objects, each with a role and a content")
        fields = {plain_name(key): value for key, value in message.items()}
        if (role := plain_name(fields.get("role") or fields.get("from"))) not in ROLES:
            raise ValueError(f"a message's role must be system, user or assistant, not {role!r}")
        turns.append((ROLES[role], cell_text(fields.get("content", fields.get("value")))))
    return turns


def records_in(row: Mapping[Any, Any], named: Named, left_out: Counter[str]) -> Iterator[Record]:
    """A conversation gives a pair for each of the assistant's turns."""
    if (columns := find_columns(row, named)) is None:
        raise no_columns(row, named)
    left_out.update(
        unused(name)
        for name, cell in row.items()
        if name not in columns.values() and cell is not None and len(str(cell))
    )
    if "text" in columns:
        if (text := cell_text(row[columns["text"]])).strip():
            yield text
        else:
            left_out["rows with no text"] += 1
        return
    if "messages" in columns:
        turns = turns_in(row[columns["messages"]])
    else:
        parts = (cell_text(row[columns[part]]) for part in ("prompt", "input", "context") if part in columns)
        turns = [("user", "\n\n".join(filter(None, parts))), ("assistant", cell_text(row[columns["answer"]]))]
        if "system" in columns and (system := cell_text(row[columns["system"]])).strip():
            turns.insert(0, ("system", system))
    for at, (role, text) in enumerate(turns):
        if role == "assistant" and text.strip() and any(before.strip() for _, before in turns[:at]):
            yield Pair(tuple(turns[:at]), text)
        elif role == "assistant":
            left_out["pairs with an empty prompt or answer"] += 1
    if not turns or turns[-1][0] != "assistant":
        left_out["endings of conversations, which have no answer"] += 1
