"""Automata against Python's `re`, and schemas against `jsonschema`."""

import json
import random
import re
from itertools import product

import jsonschema
import pytest
from helpers import PROSE
from hypothesis import given, settings
from hypothesis import strategies as st

from dlm_helpers.text import Tokenizer, patterns
from dlm_helpers.text.patterns import NoAutomaton, byte_automaton, token_automaton
from dlm_helpers.text.schemas import schema_pattern

TEXTS = ["".join(text) for size in range(4) for text in product("aAb1 \n@é中", repeat=size)]
ATOMS = st.sampled_from([*"abé@.", r"\d", r"\W", r"\s", "[^a]", r"[^\d ]", "[a-é]", "(?i:[a-b])", "(?s:.)", ""])
PATTERNS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("(?:{}|{})".format, inner, inner)
        | st.builds("{}{}".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "*?", "{2}", "{,2}"]))
    ),
    max_leaves=6,
)


def accepts(moves, accepting, symbols):
    state = 0
    for symbol in symbols:
        if (state := moves[state][symbol]) < 0:
            return False
    return accepting[state]


def assert_agrees_with_re(pattern):
    automaton = [part.tolist() for part in byte_automaton(pattern)]
    assert [accepts(*automaton, text.encode()) for text in TEXTS] == [
        bool(re.fullmatch(pattern, text, re.ASCII)) for text in TEXTS
    ]


@settings(max_examples=25)
@given(PATTERNS)
def test_random_patterns_agree_with_re(pattern):
    assert_agrees_with_re(pattern)


@pytest.mark.parametrize(
    "pattern", ["a|ab", "^a$|^b1\\Z", "[a&&b]+", "(?x) a \\  b", "(?i)[^a]", "a.{0,60}", "[]a]|\\@"]
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_where_the_dialects_differ_pythons_wins(pattern):
    assert_agrees_with_re(pattern)


def test_tokens_move_as_their_bytes_do():
    tokenizer = Tokenizer.train([PROSE], 400)
    text = "".join(map(chr, range(1, 600))) + "中😀"
    assert b"".join(tokenizer.pieces()[token] for token in tokenizer.encode(text)) == text.encode()
    automaton = [part.tolist() for part in token_automaton("the (café|中)+", tokenizer)]
    matches = [accepts(*automaton, tokenizer.encode(text)) for text in ("the café中", "the cafe", "the ", "the 丮")]
    assert matches == [True, False, False, False]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", "not valid"),
        ("a{99999999999}", "not valid"),
        ("a(?=b)", "lookahead"),
        ("(?<!a)b", "lookahead"),
        (r"(a)\1", "backreference"),
        (r"\ba", "anchor"),
        ("a^b", "anchor"),
        ("(a$)*", "anchor"),
        ("a++", "possessive"),
        ("a\0", "NUL"),
        ("\ud800", "surrogate"),
        ("a{6000}", "too large"),
    ],
)
def test_a_pattern_that_cannot_be_used_is_refused_with_the_cause(pattern, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        byte_automaton(pattern)
    assert isinstance(caught.value, NoAutomaton) == (cause != "not valid")


def test_an_exponential_automaton_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.5)
    with pytest.raises(NoAutomaton, match="too large"):
        byte_automaton("[ab]*a[ab]{40}")


SCHEMA = {
    "title": "Everything",
    "$defs": {"mood": {"enum": ['say "hi"', "é.*", 1, None]}},
    "type": "object",
    "properties": {
        "a.b": {"type": "string", "minLength": 1, "maxLength": 3},
        "mood": {"$ref": "#/$defs/mood"},
        "size": {"type": ["number", "null"]},
        "list": {
            "type": "array",
            "minItems": 1,
            "maxItems": 2,
            "items": {"type": "integer", "minimum": -12, "maximum": 130},
        },
        "inner": {
            "anyOf": [
                {"type": "object", "properties": {"x": {"type": "boolean"}, "y": {"const": [1]}}},
                {"type": "string", "enum": ["a", 2]},
            ]
        },
        "none": {"type": "array", "maxItems": 0, "items": {"type": "null"}},
    },
    "required": ["mood", "list"],
    "additionalProperties": False,
}


def test_random_walks_through_a_schemas_automaton_are_valid():
    moves, accepting = (part.tolist() for part in byte_automaton(schema_pattern(SCHEMA)))
    rng, keys, validator = random.Random(0), set(), jsonschema.Draft202012Validator(SCHEMA)
    for _ in range(400):
        state, text = 0, bytearray()
        while not accepting[state]:
            target = rng.choice(sorted(set(moves[state]) - {-1}))
            text.append(rng.choice([byte for byte in range(256) if moves[state][byte] == target]))
            state = target
        validator.validate(value := json.loads(text.decode()))
        keys.add(tuple(value))
    assert len(keys) == 2**4  # every choice of the optional properties


@given(st.integers(-1200, 1200), st.integers(0, 1200))
def test_integer_bounds_are_exact(low, span):
    pattern = re.compile(schema_pattern({"type": "integer", "minimum": low, "maximum": low + span}))
    assert [n for n in range(-1300, 2500) if pattern.fullmatch(str(n))] == list(range(low, low + span + 1))
    assert not pattern.fullmatch(f"0{abs(low)}")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "items": True}, "must be a dictionary"),
        ({"type": "integer", "maximum": 10**16}, "15 digits"),
        ({"$ref": "#/$defs/a%20b", "$defs": {"a b": {"type": "null"}}}, "own \\$defs"),
        ({}, "needs a type"),
        ({"type": "array"}, "items"),
        ({"type": "number", "minimum": 0}, "'minimum' is not supported"),
        ({"type": "string", "pattern": "a"}, "'pattern' is not supported"),
        ({"enum": ["abc"], "type": "string", "maxLength": 2}, "'maxLength' is not supported"),
        ({"type": "array", "items": {"type": "null"}, "uniqueItems": True}, "'uniqueItems' is not supported"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "rising order"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no integer"),
        ({"type": "object", "required": ["a"]}, "'a' is not in properties"),
        ({"anyOf": [{"$id": "inner", "type": "null"}]}, "id' is not supported"),
        ({"enum": []}, "no value"),
        ({"$ref": "other.json"}, "own \\$defs"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/a"}}}}, "refers to itself"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    with pytest.raises(NoAutomaton, match=cause):
        schema_pattern(schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"type": "null"}', "must be a dictionary"),
        ({"type": "float"}, "type must be one of"),
        ({"type": "integer", "minimum": "1"}, "must be numbers"),
        ({"type": "string", "maxLength": -1}, "whole numbers"),
        ({"type": "object", "required": "a"}, "required a list"),
        ({"enum": "a"}, "must be a list"),
        ({"const": float("nan")}, "JSON"),
        ({"$ref": "#/$defs/absent"}, "own \\$defs"),
    ],
)
def test_an_invalid_schema_is_not_left_to_a_grammar(schema, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        schema_pattern(schema)
    assert not isinstance(caught.value, NoAutomaton)
