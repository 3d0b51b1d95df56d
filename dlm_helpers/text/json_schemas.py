"""A user's schema, as the engine is given it. Every change leaves fewer values, and never admits an invalid one."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from .schemas import NOTES
from .unions import Schema, parts_of, replace_unions

COMBINING = {"allOf", "oneOf", "not", "if"}  # under these, a narrower part need not give a narrower whole
OPENING = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "$ref"}
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
CONSTRAINING = {"type", "enum", "const", "properties", "required", "items", "prefixItems", "pattern", "format"}
CONSTRAINING |= COMBINING | OPENING | {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = f"([1-9][0-9]{{3}}-({MONTH_AND_DAY})|({LEAP_YEAR})-02-29)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
CALENDAR = {"date": DATE, "time": TIME, "date-time": f"{DATE}T{TIME}"}  # the engine's own admit 29 February 2023


def is_pydantic(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


@cache
def strict_generator() -> Any:
    """Return Pydantic's writer of schemas, narrowed where JSON Schema would admit what Pydantic then rejects."""
    from pydantic.json_schema import GenerateJsonSchema

    class Strict(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> Any:
            if schema.keys() & {"max_digits", "decimal_places"}:
                raise ValueError("cannot use this schema: max_digits and decimal_places cannot be enforced")
            return super().decimal_schema(schema)["anyOf"][0]  # the number, and not any string

        def dict_schema(self, schema: Any) -> Any:
            kind = schema.get("keys_schema", {"type": "any"})["type"]
            if kind not in ("str", "any"):
                raise ValueError(f"cannot use this schema: a dictionary's keys must be plain strings, not {kind}")
            return super().dict_schema(schema)

        def str_like(self, schema: Any) -> Any:
            raise ValueError(f"cannot use this schema: a value of type {schema['type']} cannot be enforced; use str")

        url_schema = multi_host_url_schema = complex_schema = str_like

    return Strict


def unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Take the schema out of OpenAI's `response_format`, or out of the `json_schema` in that."""
    for key in ("json_schema", "schema"):
        if isinstance(schema.get(key), Mapping) and schema.get("type", "json_schema") == "json_schema":
            schema = schema[key]
    if schema.keys() - NOTES and not schema.keys() & CONSTRAINING:
        raise ValueError(
            f"cannot use this schema: none of its keys ({', '.join(map(str, schema))}) says what a value is, so it "
            "would allow anything. An object needs 'type': 'object' and 'properties'"
        )
    return schema


def as_schema(given: Any) -> Schema:
    """Return a copy of a JSON Schema, or the schema of a Pydantic model."""
    schema = given.model_json_schema(schema_generator=strict_generator()) if is_pydantic(given) else given
    if not isinstance(schema, Mapping):
        raise ValueError(f"cannot use this schema: it must be a dictionary or a Pydantic model, not {given!r:.60}")
    try:
        copied = dict(json.loads(json.dumps(schema, allow_nan=False, default=dict)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot use this schema: it is not JSON ({error})") from None
    return dict(unwrapped(copied))


def require_tag(union: Schema, resolve: Callable[[Schema], Schema]) -> None:
    """Pydantic leaves a tag that has a default optional, and then nothing shows that only one choice can match."""
    tag = union["discriminator"].get("propertyName")
    for choice in map(resolve, union["oneOf"]):
        if tag in choice.get("properties", ()) and tag not in choice.setdefault("required", []):
            choice["required"].append(tag)


def for_writing(given: Schema) -> Schema:
    """An object that lists its properties gets no others. A `format` that is not a standard one is only a note."""
    schema = as_schema(given)
    if any("oneOf" in part and "discriminator" not in part for part in parts_of(schema)):
        replace_unions(schema)
    parts = list(parts_of(schema))
    defined = {f"#/$defs/{name}": part for name, part in dict(schema.get("$defs") or {}).items()}
    tagged = [part for part in parts if isinstance(part.get("discriminator"), dict) and "oneOf" in part]
    for union in tagged:
        require_tag(union, lambda choice: defined.get(choice.get("$ref", ""), choice))
    plain = not any(
        part.keys() & COMBINING or ("properties" in part and part.keys() & {"anyOf", "$ref"})
        for part in parts
        if part not in tagged
    )
    for part in parts:
        if isinstance(part.get("format"), str) and part["format"] not in FORMATS:
            del part["format"]
        if plain and isinstance(part.get("format"), str) and part["format"] in CALENDAR and "pattern" not in part:
            part["pattern"] = f"^{CALENDAR[part.pop('format')]}$"
        listed = part.get("properties")
        if plain and isinstance(listed, dict) and not part.keys() & OPENING:
            required = part.get("required")
            if not isinstance(required, list) or all(name in listed for name in required):
                part["additionalProperties"] = False
    return schema
