"""`regex=` and `schema=` as users call them."""

import json
import re

import jsonschema
import pytest
from helpers import KINDS

import dlm_helpers as dlm

DATE = r"(19|20)\d\d-(0[1-9]|1[0-2]) (中|é)"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "why": {"type": "string"}, "n": {"type": "number"}},
    "required": ["ok", "why", "n"],
}
pytestmark = pytest.mark.filterwarnings("ignore::dlm_helpers.UnfamiliarPromptWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_keeps_to_a_regex(models, kind):
    model = models[kind]
    for options in ({}, {"temperature": 1.5, "seed": 0}, *([] if kind == "ar" else [{"effort": "low"}])):
        for out in model.generate(["", "the cat"], 14, regex=DATE, **options):
            assert re.fullmatch(DATE, out.text, re.ASCII)
    assert list(model.stream("the", 14, regex=DATE))[-1] == model.generate("the", 14, regex=DATE).text


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in dlm.RECIPES
        if not name.endswith(("-ar", "-stage2")) and not name.startswith(("sudoku", "calls"))
    ],
)
def test_every_shipped_diffusion_model_writes_valid_json_with_just_enough_room(name):
    model = dlm.load(name, "cpu")
    prompt, fewest = (
        model.example_prompts(1)[0] if model.task else "x = ",
        int(model.constraint(schema=SCHEMA).distance[0]),
    )
    for budget in (fewest, fewest + 6):
        jsonschema.validate(json.loads(model.generate(prompt, budget, schema=SCHEMA).text), SCHEMA)
    with pytest.raises(ValueError, match=f"has {fewest} tokens"):
        model.generate(prompt, fewest - 1, schema=SCHEMA)


@pytest.mark.parametrize("decoder", [None, dlm.Diffusion(block_size=9, threshold=0)])
def test_a_grid_keeps_its_clues_under_a_regex(decoder):
    model = dlm.load("sudoku", "cpu")
    (example,) = model.task.examples(1)
    blank, clue = example.prompt.rindex("."), len(example.prompt.rstrip(".")) - 1
    wrong = [str(int(example.answer[at]) % 9 + 1) for at in (blank, clue)]
    text = model.generate(example.prompt, regex=rf"\d{{{blank}}}{wrong[0]}\d*", decoder=decoder).text
    assert text[blank] == wrong[0] and all(
        given in (".", cell) for given, cell in zip(example.prompt, text, strict=True)
    )
    with pytest.raises(ValueError, match="keeps the tokens that are given"):
        model.generate(example.prompt, regex=rf"\d{{{clue}}}{wrong[1]}\d*", decoder=decoder)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("joint", {"regex": "a", "schema": SCHEMA}, "not both"),
        ("joint", {"regex": re.compile("a")}, "regex must be a string"),
        ("mdlm", {"regex": "a", "decoder": dlm.Remasking()}, "Remasking cannot keep"),
        ("joint", {"regex": "a", "sliding_window": True}, "SlidingWindow cannot keep"),
        ("sedd", {"regex": "a", "decoder": "euler"}, "decoder='diffusion'"),
    ],
)
def test_a_bad_request_is_named(models, kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        models[kind].generate("the", 8, **options)
