"""Converts a JSON Schema to a regular expression, every match of which is valid.

A keyword that cannot be enforced is refused, whereas the converter in outlines-core skips some, such as `minimum`.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .tokenizer import NoAutomaton

Schema = Mapping[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"}
KEYWORDS = {  # that are enforced, for each type
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "integer": {"minimum", "maximum"},
}
TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt])'
FIXED_PATTERNS = {
    "number": r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,15})?(?:[eE][+-]?[0-9]{1,2})?",
    "boolean": "(?:true|false)",
    "null": "null",
}
COMMA = ", ?"
MAX_INTEGER = 10**15 - 1
MAX_PATTERN_LENGTH = 200_000


def either(patterns: list[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def group(pattern: str, optional: bool) -> str:
    return f"(?:{pattern})?" if optional else f"(?:{pattern})"


def repeated(pattern: str, fewest: int, most: int | None) -> str:
    return f"{pattern}{{{fewest},{'' if most is None else most}}}"


def literal(value: Any) -> str:
    return re.escape(json.dumps(value, ensure_ascii=False, allow_nan=False))


def natural_patterns(low: int, high: int) -> list[str]:
    """Cover the whole numbers from `low` to `high` with patterns, each a fixed prefix and then free digits."""
    patterns = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        patterns.append(f"{low // 10**free}[0-9]{{{free}}}")
        low += 10**free
    return patterns


def integer_pattern(schema: Schema) -> str:
    bounds = schema.get("minimum", -MAX_INTEGER), schema.get("maximum", MAX_INTEGER)
    if not all(type(bound) in (int, float) for bound in bounds):
        raise ValueError("minimum and maximum must be numbers")
    if not all(abs(bound) <= MAX_INTEGER for bound in bounds):
        raise NoAutomaton("minimum and maximum must have at most 15 digits")
    low, high = math.ceil(bounds[0]), math.floor(bounds[1])
    if low > high:
        raise NoAutomaton("no integer lies from minimum to maximum")
    negative = [f"-{pattern}" for pattern in natural_patterns(max(-high, 1), -low)]
    return either(negative + natural_patterns(max(low, 0), high))


def size_limits(schema: Schema, name: str) -> tuple[int, int | None]:
    """Return the values of `min{name}` and `max{name}`, which are 0 and None by default."""
    fewest, most = schema.get(f"min{name}", 0), schema.get(f"max{name}")
    limits = [fewest] if most is None else [fewest, most]
    if not all(type(limit) in (int, float) and limit >= 0 and limit % 1 == 0 for limit in limits):
        raise ValueError(f"min{name} and max{name} must be whole numbers from 0")
    if fewest > limits[-1]:
        raise NoAutomaton(f"min{name} and max{name} must be in rising order")
    return int(fewest), None if most is None else int(most)


def require_enforced(schema: Schema, main: str | None, types: list[str], is_root: bool) -> None:
    """Raise `NoAutomaton` if a keyword would be ignored. `main` is the one that decides how the value is written."""
    enforced = {main, *ANNOTATIONS}
    if is_root:
        enforced.add("$id")
    if main in ("enum", "const"):
        enforced.add("type")
    if main == "type":
        enforced.update(*(KEYWORDS.get(name, ()) for name in types))
    if others := [key for key in schema if key not in enforced]:
        cause = next((key for key in others if key != "type"), "type")
        beside = f"beside {main!r}" if main not in (None, "type") else "here"
        raise NoAutomaton(f"the keyword {cause!r} is not supported {beside}")


@dataclass(frozen=True)
class Converter:
    """Turns the subschemas of `root` into patterns."""

    root: Schema
    following: tuple[str, ...] = ("#",)  # the references that lead here, so that a cycle is noticed

    def pattern(self, schema: Any) -> str:
        if not isinstance(schema, Mapping):
            valid = isinstance(schema, bool | list)  # older drafts give `items` as a list
            raise (NoAutomaton if valid else ValueError)(f"each part must be a dictionary, not {schema!r}")
        main = next((key for key in ("$ref", "anyOf", "enum", "const", "type") if key in schema), None)
        types = schema.get("type", [])
        types = list(types) if isinstance(types, list | tuple) else [types]
        if unknown := [name for name in types if name not in list(TYPES)]:
            raise ValueError(f"type must be one of {', '.join(TYPES)}, not {unknown[0]!r}")
        if main in ("anyOf", "enum") and not isinstance(schema[main], list | tuple):
            raise ValueError(f"{main} must be a list")
        require_enforced(schema, main, types, is_root=schema is self.root)

        if main is None:
            raise NoAutomaton("each value, and each array's items, needs a type, an enum, a const, anyOf or $ref")
        if main == "$ref":
            options = [self.reference(schema[main])]
        elif main == "anyOf":
            options = list(map(self.pattern, schema[main]))
        elif main == "type":
            options = [self.of_type(name, schema) for name in types]
        else:
            values = schema["enum"] if main == "enum" else [schema["const"]]
            options = [literal(each) for each in values if not types or any(type(each) in TYPES[t] for t in types)]
        if not options:
            raise NoAutomaton(f"its {main} leaves no value to write")
        if sum(map(len, options)) > MAX_PATTERN_LENGTH:
            raise NoAutomaton("it is too large")
        return either(options)

    def of_type(self, name: str, schema: Schema) -> str:
        if name == "string":
            return f'"{repeated(CHARACTER, *size_limits(schema, "Length"))}"'
        if name == "array":
            return self.array(schema)
        if name == "object":
            return self.members(schema)
        return integer_pattern(schema) if name == "integer" else FIXED_PATTERNS[name]

    def array(self, schema: Schema) -> str:
        fewest, most = size_limits(schema, "Items")
        item = self.pattern(schema.get("items", {}))
        if most == 0:
            return r"\[\]"
        more = repeated(f"(?:{COMMA}{item})", max(fewest - 1, 0), most and most - 1)
        return rf"\[{group(item + more, optional=fewest == 0)}\]"

    def members(self, schema: Schema) -> str:
        """Return the pattern of an object that has the listed properties in their order, and no others."""
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not isinstance(properties, Mapping) or not isinstance(required, list | tuple):
            raise ValueError("properties must be a dictionary, and required a list")
        if not properties and schema.get("additionalProperties", False) is not False:
            raise NoAutomaton("only listed properties are written, so additionalProperties alone would always give {}")
        if missing := [name for name in required if name not in list(properties)]:
            raise NoAutomaton(f"the required property {missing[0]!r} is not in properties")
        some = ""  # matches one or more of the properties so far
        may_be_empty = True
        for name, inner in properties.items():
            member = f"{literal(str(name))}: ?{self.pattern(inner)}"
            after_others = [some + group(COMMA + member, optional=name not in required)] if some else []
            some = either(after_others + ([member] if may_be_empty else []))
            may_be_empty = may_be_empty and name not in required
        return rf"\{{{group(some, optional=may_be_empty)}\}}"

    def reference(self, pointer: Any) -> str:
        if pointer in self.following:
            raise NoAutomaton(f"{pointer} refers to itself, which no regular expression can follow")
        found = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(pointer))
        if not found or not isinstance(self.root.get(found[1]), Mapping) or found[2] not in self.root[found[1]]:
            dangling = found and not re.search("[%~]", pointer)  # a grammar can follow other pointers, and escapes
            error = ValueError if dangling or not isinstance(pointer, str) else NoAutomaton
            raise error(f"$ref must name one of the schema's own $defs, not {pointer!r}")
        return Converter(self.root, (*self.following, pointer)).pattern(self.root[found[1]][found[2]])


def schema_pattern(schema: Schema) -> str:
    """Return a regular expression whose every match is JSON that is valid under `schema`.

    An invalid schema is a `ValueError`. A valid one that cannot be converted is a `NoAutomaton`, its subclass.
    """
    try:
        return Converter(schema).pattern(schema)
    except (NoAutomaton, RecursionError) as error:
        raise NoAutomaton(f"cannot use this schema: {error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot use this schema: {error}") from None
