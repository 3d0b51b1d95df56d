"""`oneOf` as `anyOf`, held against `jsonschema` on every small value."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft4Validator, Draft202012Validator

from dlm_helpers.text.json_schemas import narrowed_schema

SCALARS = [None, True, 1, 1.5, "x", "y"]
OBJECTS = [
    {name: value for name, value in zip("abc", values, strict=True) if value is not None}
    for values in itertools.product([None, 1, "x", "y"], repeat=3)
]
VALUES = [*SCALARS, [], *OBJECTS]
names = st.sampled_from("abc")
types = st.sampled_from(["object", "string", "integer", "number", "null", ["object", "null"]])
leaves = st.sampled_from([{}, {"const": "x"}, {"enum": ["y"]}, {"enum": ["x", 1]}, {"type": "string"}])
KEYWORDS = {
    "type": types,
    "required": st.lists(names, min_size=1, max_size=2, unique=True),
    "properties": st.dictionaries(names, leaves),
    "additionalProperties": st.booleans(),
}
plain = st.fixed_dictionaries({}, optional=KEYWORDS)


def unions_of(choices):
    return st.fixed_dictionaries({"oneOf": st.lists(choices, min_size=1, max_size=3)}, optional=KEYWORDS)


def matches(schema, validator=Draft202012Validator):
    return list(filter(validator(schema).is_valid, VALUES))


@settings(max_examples=300)
@given(unions_of(plain | leaves | unions_of(plain) | st.just({"$ref": "#/$defs/named"})), plain)
def test_no_value_is_admitted_that_the_union_refuses(union, named):
    schema = union | {"$defs": {"named": named}}
    assert all(map(Draft202012Validator(schema).is_valid, matches(narrowed_schema(schema))))


@pytest.mark.parametrize(
    ("choices", "kept"),
    [
        ([{"required": ["a"]}, {"required": ["b", "c"]}], [{"a": 1}, {"b": 1, "c": 1}]),
        ([{"properties": {"a": {"const": "x"}}}, {"properties": {"a": {"const": "y"}}}], [{"a": "x"}, {"a": "y"}]),
        ([{"anyOf": [{"type": "string"}, {"type": "null"}]}, {"type": "number"}], ["x", None, 1.5]),
    ],
)
def test_every_choice_can_still_be_written(choices, kept):
    written = narrowed_schema({"oneOf": choices})
    assert "oneOf" not in written and all(value in matches(written) for value in kept)


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]},
        {"$schema": Draft4Validator.META_SCHEMA["$schema"], "oneOf": [{"const": "x"}, {"const": "y"}]},
        {"oneOf": [{"type": "string"}, {"type": "null"}], "properties": {"a": {"oneOf": [{}, {}]}}},
    ],
)
def test_choices_that_may_overlap_are_left_for_the_engine_to_refuse(schema):
    assert narrowed_schema(schema) == schema
