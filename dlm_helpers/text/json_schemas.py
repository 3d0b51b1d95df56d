"""Reads a user's JSON Schema or Pydantic model, and narrows it to what llguidance can enforce.

Every change leaves fewer values, and never admits an invalid one. The largest is that a `oneOf` becomes an `anyOf`,
which a grammar can follow, by narrowing each choice until no other can match its values.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from .schemas import ANNOTATIONS, TYPES

Schema = dict[str, Any]

NESTING = "items additionalItems additionalProperties prefixItems anyOf oneOf allOf not if then else contains".split()
NESTING_BY_NAME = "properties patternProperties $defs definitions".split()
ALL_TYPES = frozenset(TYPES)
MAX_DEPTH = 6  # of the references that are followed
COMBINING = {"allOf", "oneOf", "not", "if"}  # under these, a narrower part need not give a narrower whole
ALLOWS_OTHERS = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "$ref"}
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
CONSTRAINING = {"type", "enum", "const", "properties", "required", "items", "prefixItems", "pattern", "format"}
CONSTRAINING |= COMBINING | ALLOWS_OTHERS | {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = f"([1-9][0-9]{{3}}-({MONTH_AND_DAY})|({LEAP_YEAR})-02-29)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
CALENDAR = {"date": DATE, "time": TIME, "date-time": f"{DATE}T{TIME}"}  # llguidance's own admit 29 February 2023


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
    if schema.keys() - ANNOTATIONS and not schema.keys() & CONSTRAINING:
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


def subschemas(schema: Any) -> Iterator[Schema]:
    """Yield a schema and every schema within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        yield from subschemas([schema.get(key) for key in NESTING])
        yield from subschemas(
            [list(schema[key].values()) for key in NESTING_BY_NAME if isinstance(schema.get(key), dict)]
        )


@dataclass(frozen=True)
class Facts:
    """Holds what is plainly true of every value that matches a schema."""

    types: frozenset[str] = ALL_TYPES
    values: list[Any] | None = None  # if it lists them
    required: frozenset[str] = frozenset()
    properties: Schema = field(default_factory=dict)
    names: frozenset[str] | None = None  # of the only properties that it allows

    def __and__(self, other: "Facts") -> "Facts":
        return Facts(
            self.types & other.types,
            other.values if self.values is None else self.values,
            self.required | other.required,
            other.properties | self.properties,
            other.names if self.names is None else self.names,
        )

    def excludes(self, other: "Facts") -> bool:
        if self.values is not None and other.values is not None:
            return not any(value in other.values for value in self.values)
        return not self.types & other.types


def typed(schema: Schema, key: str, kind: type) -> Any:
    """Return a keyword's value if it has the type `kind`, and otherwise an empty one."""
    return schema[key] if isinstance(schema.get(key), kind) else kind()


class Unions:
    """Separates the choices of the unions in one root schema."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.has_const = not any(old in str(root.get("$schema")) for old in ("draft-03", "draft-04"))

    def resolve(self, reference: Any) -> Any:
        """Return the subschema that a `$ref` points to, or None if it points outside the root."""
        start, *keys = str(reference).split("/")
        found: Any = self.root if start == "#" else None
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def own_facts(self, schema: Schema) -> Facts:
        """Return the facts that a schema's own keywords give, without the schemas that it combines."""
        types = {schema["type"]} if isinstance(schema.get("type"), str) else set(map(str, typed(schema, "type", list)))
        if "number" in types:
            types.add("integer")
        values = [schema["const"]] if "const" in schema and self.has_const else typed(schema, "enum", list)
        properties = typed(schema, "properties", dict)
        closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        return Facts(
            types=frozenset(types) if types and types <= ALL_TYPES else ALL_TYPES,
            values=values or None,
            required=frozenset(map(str, typed(schema, "required", list))),
            properties=properties,
            names=frozenset(properties) if closed else None,
        )

    def facts(self, schema: Any, depth: int = MAX_DEPTH) -> Facts:
        if not isinstance(schema, dict) or not depth:
            return Facts()
        if "$ref" in schema:  # older drafts ignore whatever stands beside it
            return self.facts(self.resolve(schema["$ref"]), depth - 1)
        found = self.own_facts(schema)
        for part in typed(schema, "allOf", list):
            found &= self.facts(part, depth - 1)
        if choices := typed(schema, "anyOf", list) or typed(schema, "oneOf", list):
            found &= Facts(frozenset().union(*(self.facts(choice, depth - 1).types for choice in choices)))
        return found

    def condition(self, own: Facts, other: Facts) -> Schema | None:
        """Return a schema that keeps one choice's values from matching the `other`, or None if none plainly does."""
        if own.excludes(other):
            return {}
        if "object" not in own.types or not (own.properties or own.required):
            return None
        an_object: Schema = {} if own.types & other.types == {"object"} else {"type": "object"}
        if "object" not in other.types or (other.names is not None and own.required - other.names):
            return an_object
        shared = own.properties.keys() & other.properties.keys()
        for name in sorted(shared, key=lambda key: (key not in own.required, key)):
            if self.facts(own.properties[name]).excludes(self.facts(other.properties[name])):
                return an_object | {"required": [name]}
        if names := sorted(other.required - own.required, key=lambda key: (key in own.properties, key)):
            return an_object | {"properties": {names[0]: False}}
        return None

    def disjoint_choices(self, union: Schema) -> list[Schema] | None:
        """Return a union's choices, each narrowed so that it excludes the others, or None if one cannot be."""
        around = Facts() if "$ref" in union else self.own_facts(union)
        facts = [self.facts(choice) & around for choice in union["oneOf"]]
        narrowed = []
        for index, choice in enumerate(union["oneOf"]):
            conditions = [self.condition(facts[index], other) for other in facts[:index] + facts[index + 1 :]]
            if None in conditions:
                return None
            narrowed.append({"allOf": [choice, *filter(None, conditions)]} if any(conditions) else choice)
        return narrowed


def replace_unions(schema: Schema) -> None:
    """Replace every `oneOf` with an `anyOf` in place, or else none.

    Under one that stayed, a narrower choice could admit more values.
    """
    parts = list(subschemas(schema))
    unions = [part for part in parts if isinstance(part.get("oneOf"), list)]
    unseen = str(schema).count("'oneOf':") > len(unions)  # under a keyword that `subschemas` does not enter
    rebased = any(part.keys() & {"id", "$id"} and part.keys() & {"definitions", "$defs"} for part in parts[1:])
    if unseen or rebased:
        return
    narrowed = list(map(Unions(schema).disjoint_choices, unions))
    if None in narrowed:
        return
    for union, choices in zip(unions, narrowed, strict=True):
        del union["oneOf"]
        union["allOf"] = [*typed(union, "allOf", list), {"anyOf": choices}]


def require_tag(union: Schema, root: Schema) -> None:
    """Make a union's discriminator required, in place. Pydantic leaves it optional if it has a default."""
    tag = union["discriminator"].get("propertyName")
    defined = {f"#/$defs/{name}": part for name, part in dict(root.get("$defs") or {}).items()}
    for choice in union["oneOf"]:
        choice = defined.get(choice.get("$ref", ""), choice)
        if tag in choice.get("properties", ()) and tag not in choice.setdefault("required", []):
            choice["required"].append(tag)


def combines(schema: Schema) -> bool:
    """Return whether `schema` combines others so that narrowing one of them might not narrow the whole."""
    return bool(schema.keys() & COMBINING or ("properties" in schema and schema.keys() & {"anyOf", "$ref"}))


def narrowed_schema(given: Schema) -> Schema:
    """Return a copy of a schema, narrowed for the grammar.

    Unions become disjoint, dates become real ones, and an object that lists its properties gets no others.
    An uncommon `format` is dropped, since it is only an annotation.
    """
    schema = as_schema(given)
    if any("oneOf" in part and "discriminator" not in part for part in subschemas(schema)):
        replace_unions(schema)
    parts = list(subschemas(schema))
    tagged = [part for part in parts if isinstance(part.get("discriminator"), dict) and "oneOf" in part]
    for union in tagged:
        require_tag(union, schema)
    may_narrow = not any(combines(part) for part in parts if part not in tagged)
    for part in parts:
        if isinstance(name := part.get("format"), str):
            if name not in FORMATS:
                del part["format"]
            elif may_narrow and name in CALENDAR and "pattern" not in part:
                part["pattern"] = f"^{CALENDAR[part.pop('format')]}$"
        lists_properties = isinstance(part.get("properties"), dict) and not part.keys() & ALLOWS_OTHERS
        if may_narrow and lists_properties and all(key in part["properties"] for key in typed(part, "required", list)):
            part["additionalProperties"] = False
    return schema
