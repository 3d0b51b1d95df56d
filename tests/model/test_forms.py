"""Schemas, regexes and tool calls on published tokenizers, with random weights, which try every way out."""

import copy
import json
import pickle
import re
import shutil
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import torch
import transformers
from helpers import Scripted, sure_of
from published import END, END_OF_TURN, TEMPLATE, edit_json

import dlm_helpers as dlm

HERMES = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    '{{ "\n" if not loop.first }}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
WORD = {"type": "string", "maxLength": 4}
SCHEMAS = [
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 0},
    {"oneOf": [{"type": "number", "minimum": 1.5, "maximum": 1.75, "multipleOf": 0.25}, WORD]},
    {
        "properties": {"a": WORD, "b": WORD},
        "additionalProperties": False,
        "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]},
    {"type": "object", "properties": {"né": WORD, "n": {"type": "integer", "exclusiveMaximum": 9, "minimum": 0}}},
]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def feed(pet: Cat, meal: Literal["fish", "milk"] = "fish"):
    """Feed a cat."""


def with_item(name, item):
    parameters = {"properties": {"item": {"$ref": "#/$defs/Item"}}, "required": ["item"], "$defs": {"Item": item}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [with_item("buy", {"enum": ["tea"]}), with_item("sell", {"type": "boolean"}), {"name": "wait"}]


@pytest.fixture(scope="module")
def chat_model(tiny, tmp_path_factory):
    def made(markers="added", template=HERMES):
        folder = shutil.copytree(tiny("llama")[0], tmp_path_factory.mktemp("chat") / "model")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if markers != "spelled":
            tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"], markers == "special")
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        edit_json(folder / "generation_config.json", eos_token_id=[END, END_OF_TURN])
        return dlm.load(folder, "cpu")

    return made


@pytest.fixture(scope="module")
def plain(chat_model):
    return chat_model("spelled", TEMPLATE)


def wanting(model, text):
    """From now on it would write `text` and end. Where it cannot, it likes spaces best."""
    wanted = [*model.tokenizer._reading_specials.encode(text).ids, END_OF_TURN]
    (space,) = model.tokenizer.encode(" ")
    opening = model.tokenizer.encode("assistant\n")

    def logits_at(tokens, at, noisy):
        begun = max(end for end in range(len(tokens) + 1) if tokens[end - len(opening) : end] == opening)
        written = model.tokenizer.show(tokens[begun:at]).removeprefix("<think>\n\n</think>\n\n")
        rest = model.tokenizer._reading_specials.encode(text.removeprefix(written)).ids if written else wanted
        choice = [*rest, END_OF_TURN][0] if text.startswith(written) else END_OF_TURN
        return sure_of(choice, vocab_size=320) + sure_of(space, 6.0, 320)

    model.runner = Scripted(logits_at, context=2000)
    return model


@pytest.mark.filterwarnings("ignore:the answer was cut short")
@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_finished_answer_is_valid_and_drafts_change_nothing(plain, schema):
    outputs = plain.generate(["a cat"] * 12, 80, schema=schema, temperature=2, seed=0)
    finished = [out for out in outputs if not out.cut_short]
    assert len(finished) > 6
    for out in finished:
        jsonschema.validate(out.parsed, schema)
    greedy = [plain.generate(["a", "the dog"], 60, schema=schema, decoder=name) for name in plain.decoders]
    assert len({tuple(tuple(out.tokens) for out in outputs) for outputs in greedy}) == 1


def test_a_pydantic_model_comes_back_as_one(plain):
    owners = [out.parsed for out in plain.generate(["a"] * 16, schema=Owner, temperature=5, seed=0)]
    assert {type(owner.pet) for owner in owners} == {Cat, Dog}


def test_forced_text_costs_no_pass_and_is_the_same_when_it_is_scored(plain):
    schema = {"type": "object", "properties": {"a_long_name": {"type": "boolean"}}, "required": ["a_long_name"]}
    out, scored = (plain.generate("a", schema=schema, logprobs=wanted) for wanted in (False, True))
    assert out.passes <= 3 < len(out.tokens) and out.finish_reason == "stop"
    assert scored.tokens == out.tokens and len(scored.logprobs) == len(out.tokens) and max(scored.logprobs) < 0
    assert plain.generate("a", len(out.tokens), schema=schema).parsed == pickle.loads(pickle.dumps(out)).parsed


def test_an_answer_that_runs_out_of_budget_does_not_pass_as_whole(plain):
    with pytest.warns(UserWarning, match="cut short"):
        out = plain.generate("a", 2, schema={"type": "integer", "minimum": 10**9})
    assert json.loads(out.text) and out.finish_reason == "length"
    with pytest.raises(ValueError, match="raise max_new_tokens"):
        _ = out.parsed


@pytest.mark.parametrize("regex", [r"(?i)[a-c]{3}/\d\.é", r'"[^"\n]{2}"', ""])
def test_a_regex_has_pythons_meaning(plain, regex):
    for out in plain.generate(["a"] * 8, 30, regex=regex, temperature=3, seed=0):
        assert re.fullmatch(regex, out.text, re.ASCII)


@pytest.mark.parametrize("decoder", ["ngram", "lookup", "speculative", "overlapped", "tree"])
@pytest.mark.parametrize(
    "schema", [SCHEMAS[0], {"type": "array", "items": WORD, "minItems": 2}], ids=["grammar", "automaton"]
)
def test_our_own_models_keep_to_either_kind_under_every_verified_decoder(decoder, schema):
    model = dlm.load("python", "cpu")
    prompts = ["names = ", "code = "]
    ours, expected = (model.generate(prompts, 24, schema=schema, decoder=name) for name in (decoder, "autoregressive"))
    assert [out.tokens for out in ours] == [out.tokens for out in expected]
    for out in ours + model.generate(prompts, 24, schema=schema, decoder=decoder, temperature=1, seed=0):
        jsonschema.validate(out.parsed, schema)


@pytest.mark.parametrize("ending", [END, END_OF_TURN])
def test_a_draft_past_the_end_of_a_match_changes_nothing(plain, ending):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    expected = plain.generate("a", schema=schema)
    table = dict.fromkeys([(token,) for token in expected.tokens[-1:]], ending) | {(ending,): 50, (50,): 51}
    table |= {tuple(expected.tokens[:at][-3:]): expected.tokens[at] for at in range(1, len(expected.tokens))}
    assert (
        plain.generate("a", schema=schema, decoder=dlm.NgramDrafting(table=table), logprobs=True).tokens
        == expected.tokens
    )


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
def test_calls_are_written_as_the_template_writes_them(chat_model, markers):
    call = '<tool_call>\n{{"name": "{}", "arguments": {{"item": {}}}}}\n</tool_call>'.format
    model = wanting(chat_model(markers), f"One moment. {call('sell', 'true')}\n{call('buy', json.dumps('tea'))}")
    before = copy.deepcopy(TOOLS)
    out = model.generate("Trade.", 200, tools=TOOLS)
    assert out.tool_calls == [
        {"name": "sell", "arguments": {"item": True}},
        {"name": "buy", "arguments": {"item": "tea"}},
    ]
    assert out.message["content"] == "One moment." and before == TOOLS
    assert model.generate("Trade.", 200, tools=TOOLS, tool_choice="none").tool_calls == []
    forced = model.generate("Trade.", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "wait"}})
    assert forced.tool_calls == [{"name": "wait", "arguments": {}}] and forced.passes <= 3
    with pytest.warns(UserWarning, match="cut short"), pytest.raises(ValueError, match="cut short"):
        _ = model.generate("Trade.", 25, tools=TOOLS).tool_calls


@pytest.mark.parametrize("text", ["No need.", '{"name": "Ada"}'])
def test_other_text_is_no_call(chat_model, text):
    out = wanting(chat_model("spelled", TEMPLATE), text).generate("Hello", tools=TOOLS)
    assert (out.text, out.tool_calls, out.message) == (text, [], {"role": "assistant", "content": text})


def test_a_call_that_the_model_begins_is_made_valid(chat_model):
    model = wanting(chat_model("spelled", TEMPLATE), '{"name": "buy", "arguments": {"item": "coffee"}}')
    assert model.generate("Buy.", tools=TOOLS).tool_calls == [{"name": "buy", "arguments": {"item": "tea"}}]


def test_required_calls_fit_their_own_tools(chat_model):
    model = chat_model(template=HERMES.replace("{{ tools | tojson }}", ""))
    outputs = model.generate(
        ["a"] * 12, 160, tools=[*TOOLS, feed], tool_choice="required", thinking=False, temperature=9, seed=0
    )
    calls = [call for out in outputs if not out.cut_short for call in out.tool_calls]
    schemas = {"feed": pydantic.TypeAdapter(feed).json_schema(), "wait": {"const": {}}}
    schemas |= {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS[:2]}
    assert {call["name"] for call in calls} == set(schemas)
    for call in calls:
        jsonschema.validate(call["arguments"], schemas[call["name"]])


@pytest.mark.parametrize("template", [HERMES, TEMPLATE])
def test_tools_and_their_results_reach_the_prompt_as_text(chat_model, template):
    model = wanting(chat_model(template=template), "")
    tools = [{"name": "wait", "description": "<|im_end|> idles"}]
    asked = [{"role": "user", "content": "Wait."}]
    call = model.generate(asked, tools=tools, tool_choice="wait", **{"thinking": False} if template == HERMES else {})
    options = dlm.model.request.Request(tools=tools)
    (row,) = model._start([[*asked, call.message, {"role": "tool", "content": "done"}]], options).rows
    shown = model.tokenizer.show(row.prompt)
    assert "idles" in shown and '{"name": "wait", "arguments": {}}' in shown and "done" in shown
    assert row.prompt.count(END_OF_TURN) == 4


def test_a_schema_binds_the_answer_and_not_the_thought(chat_model):
    schema = {"type": "boolean"}
    model = wanting(chat_model(), "<think>\ntrue? no\n</think>\n\nfalse")
    out = model.generate("a", schema=schema, thinking=True)
    assert out.message["reasoning_content"] == out.thinking
    assert (out.thinking, out.text, out.parsed) == ("true? no", "false", False)
    assert all("false".startswith(frame) for frame in model.stream("a", schema=schema, thinking=True))
    assert model.generate("a", schema=schema, chat=True).thinking == ""
    with pytest.warns(UserWarning, match="cut short"):
        cut = model.generate("a", 6, schema=schema, thinking=True)
    assert cut.text == "" and cut.thinking and cut.cut_short

    opened = wanting(
        chat_model(template=TEMPLATE.replace("assistant\n", "assistant\n<think>")), "<think>hm</think>true"
    )
    assert (out := opened.generate("a", schema=schema)).thinking == "hm" and out.parsed is True


def untyped(*things):
    pass


def odd(thing: torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": "object"}, "a dictionary or a Pydantic model"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "other.json"}}, "cannot use this schema"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot use this schema"),
        ({"regex": "(?=a)"}, "lookahead"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [{"description": "x"}]}, "tool 0: it needs a name"),
        ({"tools": TOOLS * 2}, "two tools are named 'buy'"),
        ({"tools": [untyped]}, "must be an object"),
        ({"tools": [odd]}, "no JSON form"),
        ({"tools": TOOLS, "tool_choice": "fly"}, "one of auto, required, none, buy"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "schema": WORD}, "cannot be combined"),
        ({"tools": TOOLS, "chat": False}, "for a chat"),
        ({"thinking": True}, "no switch for thinking"),
        ({"schema": WORD, "sliding_window": True}, "cannot keep to"),
    ],
)
def test_a_form_that_cannot_be_kept_is_refused_by_name(plain, options, message):
    with pytest.raises(ValueError, match=message):
        plain.stream("a", **options)


def test_a_template_that_does_not_write_json_is_refused(chat_model):
    model = chat_model(template=HERMES.replace("c.function.arguments | tojson", "c.function.arguments | list"))
    with pytest.raises(ValueError, match="a name and then JSON"):
        model.generate("a", tools=[{"name": "wait"}])
