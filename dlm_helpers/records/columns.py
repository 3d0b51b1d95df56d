"""Which columns of a table hold what."""

from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any

from ..text.messages import plain_name

USUAL_NAMES = {  # in each, the first that is there
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "input", "query", "source"),
    "answer": ("answer", "completion", "response", "output", "target"),
    "text": ("text", "content", "document"),
}
RARER_NAMES = USUAL_NAMES | {"messages": ("contents",), "answer": ("chosen",)}  # tried only if those find nothing
SHAPES = (("messages",), ("prompt", "answer"), ("text",))
SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
TOOLS = ("tools", "functions")
PART_OF_A_PROMPT = ("problem", "passage", "paragraph", "article", "document", "choices", "options")
APPROVAL = ("label", "kto_tag")
BESIDE: dict[str, dict[str, tuple[str, ...]]] = {  # the columns that may accompany the first of a shape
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
    """Then the table has no header."""
    return any(isinstance(name, int) for name in named.values())


def find_columns(header: Iterable[Any], named: Named) -> dict[str, Any] | None:
    """Each part's column in `header`, or None if it lacks one."""
    names = [plain_name(column) for column in header]
    present = dict(zip(names, header, strict=True))
    wanted = {part: plain_name(name) for part, name in named.items()}
    shapes = [shape for shape in SHAPES if named.keys() <= set(shape)]
    for known, shape in product((USUAL_NAMES, RARER_NAMES), shapes):
        spare = [name for name in present if name not in wanted.values()]
        usual = {part: next((name for name in known[part] if name in spare), None) for part in shape}
        chosen = usual | wanted
        if not all(name in present for name in chosen.values()):
            continue
        spare = [name for name in spare if name not in chosen.values()]
        for part, choices in BESIDE[shape[0]].items():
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
    doubts = [name for name in others if plain_name(name) in PART_OF_A_PROMPT]
    if plain_name(columns["prompt"]) == "source" and plain_name(columns["answer"]) != "target":
        doubts = doubts or others  # it often says where a row came from
    if doubts:
        raise DataMismatch(
            f"the prompt may be in {columns['prompt']!r} or in {doubts[0]!r}. Name its column with "
            "dlm.Data(..., prompt=) or --column prompt NAME. To use both, call the second 'context'"
        )


def no_columns(header: Iterable[Any], named: Named) -> DataMismatch:
    present = set(map(plain_name, header))
    absent = [repr(name) for name in named.values() if plain_name(name) not in present]
    unnamed = [f"the {part}" for part in SHAPES[1] if named and part not in named]
    wanted = " and ".join(absent or unnamed) or "text, messages, or both a prompt and an answer"
    shown = [each[:40] if isinstance(each, str) else each for each in islice(header, 20)]
    return DataMismatch(
        f"found no columns for {wanted} among {shown}. Name them with dlm.Data(..., text=), or its prompt= and "
        "answer=, or messages= (--column PART NAME). If the table has no header, give their numbers, as in prompt=0, "
        "answer=1"
    )


def with_dotted_names(row: Mapping[Any, Any], named: Named) -> Mapping[Any, Any]:
    """A nested object that a name such as "translation.en" reaches into becomes columns of its own."""
    flat: dict[Any, Any] = {}
    for column, cell in row.items():
        reached = any(plain_name(name).startswith(f"{plain_name(column)}.") for name in named.values())
        if reached and isinstance(cell, Mapping):
            flat |= with_dotted_names({f"{column}.{key}": inner for key, inner in cell.items()}, named)
        else:
            flat[column] = cell
    return flat
