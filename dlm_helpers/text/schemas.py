"""From a JSON Schema to a regular expression, every match of which is valid.

A keyword that is not enforced is refused. The converter in outlines-core would silently skip some, such as `minimum`.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"}
KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "integer": {"minimum", "maximum"},
    "number": set(),
    "boolean": set(),
    "null": set(),
}
PYTHON_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt])'
PLAIN = {
    "number": r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,15})?(?:[eE][+-]?[0-9]{1,2})?",
    "boolean": "(?:true|false)",
    "null": "null",
}
COMMA = ", ?"
LARGEST = 10**15 - 1
LONGEST_PATTERN = 200_000


def either(patterns: list[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def optional(pattern: str, may_be_absent: bool) -> str:
    return f"(?:{pattern})?" if may_be_absent else f"(?:{pattern})"


def literal(value: Any) -> str:
    return re.escape(json.dumps(value, ensure_ascii=False, allow_nan=False))


def naturals(low: int, high: int) -> list[str]:
    """Patterns for the whole numbers from `low` to `high`, as runs whose last digits are free."""
    runs = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        runs.append(f"{low // 10**free}[0-9]{{{free}}}")
        low += 10**free
    return runs


def integers(schema: Schema) -> str:
    bounds = schema.get("minimum", -LARGEST), schema.get("maximum", LARGEST)
    if not all(type(bound) in (int, float) and abs(bound) <= LARGEST for bound in bounds):
        raise ValueError("minimum and maximum must be numbers of at most 15 digits")
    low = math.ceil(bounds[0])
    high = math.floor(bounds[1])
    if low > high:
        raise ValueError("no integer lies from minimum to maximum")
    return either([f"-{run}" for run in naturals(max(-high, 1), -low)] + naturals(max(low, 0), high))


def counts(schema: Schema, name: str) -> tuple[int, int | None]:
    fewest = schema.get(f"min{name}", 0)
    most = schema.get(f"max{name}")
    if type(fewest) is not int or fewest < 0 or not (most is None or (type(most) is int and most >= fewest)):
        raise ValueError(f"min{name} and max{name} must be whole numbers from 0, in rising order")
    return fewest, most


def array(schema: Schema, root: Schema, trail: tuple[str, ...]) -> str:
    (fewest, most) = counts(schema, "Items")
    item = value_pattern(schema.get("items", {}), root, trail)
    if most == 0:
        return r"\[\]"
    more = f"(?:{COMMA}{item}){{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
    return rf"\[{optional(item + more, fewest == 0)}\]"


def members(schema: Schema, root: Schema, trail: tuple[str, ...]) -> str:
    """The listed properties in their order, and no others."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list | tuple):
        raise ValueError("properties must be a dictionary, and required a list")
    if not properties and schema.get("additionalProperties", False) is not False:
        raise ValueError("only listed properties are written, so additionalProperties alone would always give {}")
    if missing := [name for name in required if name not in list(properties)]:
        raise ValueError(f"the required property {missing[0]!r} is not in properties")
    some = ""  # matches one or more of the properties so far
    may_be_empty = True
    for name, inner in properties.items():
        member = f"{literal(str(name))}: ?{value_pattern(inner, root, trail)}"
        after_others = [some + optional(COMMA + member, name not in required)] if some else []
        first = [member] if may_be_empty else []
        some = either(after_others + first)
        may_be_empty = may_be_empty and name not in required
    return rf"\{{{optional(some, may_be_empty)}\}}"


def typed(kind: str, schema: Schema, root: Schema, trail: tuple[str, ...]) -> str:
    if kind == "string":
        fewest, most = counts(schema, "Length")
        return f'"{CHARACTER}{{{fewest},{"" if most is None else most}}}"'
    if kind in ("array", "object"):
        return (array if kind == "array" else members)(schema, root, trail)
    return integers(schema) if kind == "integer" else PLAIN[kind]


def referenced(reference: Any, root: Schema, trail: tuple[str, ...]) -> str:
    if reference in trail or reference == "#":
        raise ValueError(f"{reference} refers to itself, which no regular expression can follow")
    found = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(reference))
    if not found or not isinstance(root.get(found[1]), Mapping) or found[2] not in root[found[1]]:
        raise ValueError(f"$ref must name one of the schema's own $defs, not {reference!r}")
    return value_pattern(root[found[1]][found[2]], root, (*trail, reference))


def require_enforced(schema: Schema, form: str | None, kinds: list[str], is_root: bool) -> None:
    """`form` is the keyword that decides how the value is written."""
    enforced = {form, *NOTES}
    if is_root:
        enforced.add("$id")
    if form in ("enum", "const"):
        enforced.add("type")
    if form == "type":
        enforced.update(*(KEYWORDS[kind] for kind in kinds))
    if others := [key for key in schema if key not in enforced]:
        cause = next((key for key in others if key != "type"), "type")
        beside = f"beside {form!r}" if form not in (None, "type") else "here"
        raise ValueError(f"the keyword {cause!r} is not supported {beside}")


def value_pattern(schema: Any, root: Schema, trail: tuple[str, ...]) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError(f"each part must be a dictionary, not {schema!r}")
    form = next((key for key in ("$ref", "anyOf", "enum", "const", "type") if key in schema), None)
    kinds = schema.get("type", [])
    kinds = list(kinds) if isinstance(kinds, list | tuple) else [kinds]
    if odd := [kind for kind in kinds if kind not in list(KEYWORDS)]:
        raise ValueError(f"type must be one of {', '.join(KEYWORDS)}, not {odd[0]!r}")
    require_enforced(schema, form, kinds, is_root=schema is root)
    if form is None:
        raise ValueError("each value, and each array's items, needs a type, an enum, a const, anyOf or $ref")
    if form in ("anyOf", "enum") and not isinstance(schema[form], list | tuple):
        raise ValueError(f"{form} must be a list")
    if form == "$ref":
        options = [referenced(schema[form], root, trail)]
    elif form == "anyOf":
        options = [value_pattern(each, root, trail) for each in schema[form]]
    elif form == "type":
        options = [typed(kind, schema, root, trail) for kind in kinds]
    else:
        values = schema["enum"] if form == "enum" else [schema["const"]]
        options = [
            literal(each) for each in values if not kinds or any(type(each) in PYTHON_TYPES[kind] for kind in kinds)
        ]
    if not options:
        raise ValueError(f"its {form} leaves no value to write")
    if sum(map(len, options)) > LONGEST_PATTERN:
        raise ValueError("it is too large")
    return either(options)


def schema_pattern(schema: Schema) -> str:
    try:
        return value_pattern(schema, schema, ())
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot use this schema: {error}") from None
