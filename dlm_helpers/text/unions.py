"""From `oneOf` to `anyOf`, which a grammar can follow. Each choice is narrowed until no other can match its values."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]
HOLDS_ONE = "items additionalItems additionalProperties prefixItems anyOf oneOf allOf not if then else contains".split()
HOLDS_NAMED = "properties patternProperties $defs definitions".split()


def parts_of(schema: Any) -> Iterator[Schema]:
    """It and every schema within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from parts_of(each)
    elif isinstance(schema, dict):
        yield schema
        yield from parts_of([schema.get(key) for key in HOLDS_ONE])
        yield from parts_of([list(schema[key].values()) for key in HOLDS_NAMED if isinstance(schema.get(key), dict)])


TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
DEEPEST = 6  # references that are followed


@dataclass(frozen=True)
class Facts:
    """What is plainly true of every value that matches a schema."""

    types: frozenset[str] = TYPES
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


def listed(schema: Schema, key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()


class Unions:
    """Those of one whole schema."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.has_const = not any(old in str(root.get("$schema")) for old in ("draft-03", "draft-04"))

    def target(self, reference: Any) -> Any:
        """None, unless it points into this schema."""
        start, *keys = str(reference).split("/")
        found: Any = self.root if start == "#" else None
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def own_facts(self, schema: Schema) -> Facts:
        """From its keywords alone, without the schemas that it combines."""
        types = {schema["type"]} if isinstance(schema.get("type"), str) else set(map(str, listed(schema, "type", list)))
        if "number" in types:
            types.add("integer")
        values = [schema["const"]] if "const" in schema and self.has_const else listed(schema, "enum", list)
        properties = listed(schema, "properties", dict)
        closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        return Facts(
            types=frozenset(types) if types and types <= TYPES else TYPES,
            values=values or None,
            required=frozenset(map(str, listed(schema, "required", list))),
            properties=properties,
            names=frozenset(properties) if closed else None,
        )

    def facts(self, schema: Any, depth: int = DEEPEST) -> Facts:
        if not isinstance(schema, dict) or not depth:
            return Facts()
        if "$ref" in schema:  # older drafts ignore whatever stands beside it
            return self.facts(self.target(schema["$ref"]), depth - 1)
        found = self.own_facts(schema)
        for part in listed(schema, "allOf", list):
            found &= self.facts(part, depth - 1)
        if choices := listed(schema, "anyOf", list) or listed(schema, "oneOf", list):
            found &= Facts(frozenset().union(*(self.facts(choice, depth - 1).types for choice in choices)))
        return found

    def condition(self, own: Facts, other: Facts) -> Schema | None:
        """What a value of one choice must also be, so that it cannot match another. None if nothing plainly does."""
        if own.excludes(other):
            return {}
        if "object" not in own.types or not (own.properties or own.required):
            return None
        an_object: Schema = {} if own.types & other.types == {"object"} else {"type": "object"}
        if "object" not in other.types or (other.names is not None and own.required - other.names):
            return an_object
        for name in sorted(
            own.properties.keys() & other.properties.keys(), key=lambda at: (at not in own.required, at)
        ):
            if self.facts(own.properties[name]).excludes(self.facts(other.properties[name])):
                return an_object | {"required": [name]}
        if names := sorted(other.required - own.required, key=lambda at: (at in own.properties, at)):
            return an_object | {"properties": {names[0]: False}}
        return None

    def apart(self, union: Schema) -> list[Schema] | None:
        """Its choices, each with the conditions that keep it from the others."""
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
    """In place: every `oneOf`, or else none, since under one that stayed a narrower part could admit more values."""
    parts = list(parts_of(schema))
    unions = [part for part in parts if isinstance(part.get("oneOf"), list)]
    unseen = str(schema).count("'oneOf':") > len(unions)
    rebased = any(part.keys() & {"id", "$id"} and part.keys() & {"definitions", "$defs"} for part in parts[1:])
    if unseen or rebased:
        return
    narrowed = list(map(Unions(schema).apart, unions))
    if None in narrowed:
        return
    for union, choices in zip(unions, narrowed, strict=True):
        del union["oneOf"]
        union["allOf"] = [*listed(union, "allOf", list), {"anyOf": choices}]
