"""Finding which columns of a table hold the text, the messages, or the prompt and the answer."""

from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any

from ..text.messages import plain_name

USUAL_NAMES = {  # for each part, the first name that the table has is used
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "input", "query", "source"),
    "answer": ("answer", "completion", "response", "output", "target"),
    "text": ("text", "content", "document"),
}
RARER_NAMES = USUAL_NAMES | {"messages": ("contents",), "answer": ("chosen",)}  # tried only if those find nothing
LAYOUTS = (("messages",), ("prompt", "answer"), ("text",))
SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
TOOLS = ("tools", "functions")
PART_OF_A_PROMPT = ("problem", "passage", "paragraph", "article", "document", "choices", "options")
APPROVAL = ("label", "kto_tag")
EXTRA_COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {  # the columns that are read too, by a layout's first part
    "messages": {"system": SYSTEM, "approval": APPROVAL, "tools": TOOLS, "chosen": ("chosen",)},
    "prompt": {
        "system": SYSTEM,
        "history": ("history",),
        "input": ("input",),
        "context": ("context",),
        "approval": APPROVAL,
        "tools": TOOLS,
    },
    "text": {},
}

Named = Mapping[str, str | int]  # a part, such as "prompt" -> the name or number of its column


class DataMismatch(ValueError):
    """Raised where data does not fit the columns or the rules that it is read by. Others might fit it."""


def by_number(named: Named) -> bool:
    """Return whether columns are given by number, which means that the table has no header."""
    return any(isinstance(name, int) for name in named.values())


def find_columns(header: Iterable[Any], named: Named) -> dict[str, Any] | None:
    """Return the column of `header` for each part, such as "prompt", or None if no layout fits."""
    names = [plain_name(column) for column in header]
    present = dict(zip(names, header, strict=True))
    wanted = {part: plain_name(name) for part, name in named.items()}
    layouts = [layout for layout in LAYOUTS if named.keys() <= set(layout)]
    for known, layout in product((USUAL_NAMES, RARER_NAMES), layouts):
        spare = [name for name in present if name not in wanted.values()]
        usual = {part: next((name for name in known[part] if name in spare), None) for part in layout}
        chosen = usual | wanted
        if not all(name in present for name in chosen.values()):
            continue
        spare = [name for name in spare if name not in chosen.values()]
        for part, choices in EXTRA_COLUMNS[layout[0]].items():
            if found := [name for name in choices if name in spare]:
                chosen[part] = found[0]
        if twice := [name for name in chosen.values() if names.count(str(name)) > 1]:
            raise DataMismatch(f"two columns are called {twice[0]!r}; rename one")
        return {part: present[str(name)] for part, name in chosen.items()}
    return None


def require_one_reading(header: Iterable[Any], columns: Mapping[str, Any], named: Named) -> None:
    """Refuse to guess the prompt's column where another may be meant, or may belong in the prompt too."""
    if "prompt" not in columns or "prompt" in named:
        return
    others = [name for name in header if name not in columns.values()]
    rivals = [name for name in others if plain_name(name) in PART_OF_A_PROMPT]
    if plain_name(columns["prompt"]) == "source" and plain_name(columns["answer"]) != "target":
        rivals = rivals or others  # it often says where a row came from
    if rivals:
        raise DataMismatch(
            f"the prompt may be in {columns['prompt']!r} or in {rivals[0]!r}. Name its column with "
            "dlm.Data(..., prompt=) or --column prompt NAME. To use both, call the second 'context'"
        )


def no_columns(header: Iterable[Any], named: Named) -> DataMismatch:
    """Return the error for a header that no layout fits."""
    present = set(map(plain_name, header))
    absent = [repr(name) for name in named.values() if plain_name(name) not in present]
    unnamed = [f"the {part}" for part in LAYOUTS[1] if named and part not in named]
    wanted = " and ".join(absent or unnamed) or "text, messages, or both a prompt and an answer"
    shown = [each[:40] if isinstance(each, str) else each for each in islice(header, 20)]
    return DataMismatch(
        f"found no columns for {wanted} among {shown}. Name them with dlm.Data(..., text=), or its prompt= and "
        "answer=, or messages= (--column PART NAME). If the table has no header, give their numbers, as in prompt=0, "
        "answer=1"
    )


def with_dotted_names(row: Mapping[Any, Any], named: Named) -> Mapping[Any, Any]:
    """Flatten into columns each nested object that a name such as "translation.en" reaches into."""
    flat: dict[Any, Any] = {}
    for column, cell in row.items():
        reached = any(plain_name(name).startswith(f"{plain_name(column)}.") for name in named.values())
        if reached and isinstance(cell, Mapping):
            flat |= with_dotted_names({f"{column}.{key}": inner for key, inner in cell.items()}, named)
        else:
            flat[column] = cell
    return flat
