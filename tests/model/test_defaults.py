"""Under the defaults, a request is answered rightly or refused."""

import dataclasses
import datetime
import decimal
import inspect
import json
import re
import shutil

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from published import LLAMA_3, edit_json

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.decoding.record import Row
from dlm_helpers.model.runners import of_like_length
from dlm_helpers.text.json_schemas import DATE, as_schema
from dlm_helpers.text.tools import as_tools

OBJECT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize("name", ["apps", "story", "support", "programs", "arithmetic"])
def test_a_prompt_outside_a_tasks_language_is_refused_with_one_that_works(name):
    model = dlm.load(name, "cpu")
    with pytest.raises(ValueError, match="unfamiliar='warn' answers anyway") as caught:
        model.generate("Build me a Tetris game.")
    assert repr(model.example_prompts(1)[0]) in str(caught.value)
    with pytest.warns(dlm.UnfamiliarPromptWarning):
        model.generate("Build me a Tetris game.", 2, unfamiliar="warn")


def test_a_policy_must_say_whether_it_needs_a_receipt():
    talk = "Policy: Returns are allowed within 45 days.{}\nCustomer: Can I return my rug? I changed my mind."
    support = dlm.task("support")
    assert "needs one sentence like 'A receipt is required.'" in support.unfamiliar(talk.format(""))
    assert support.unfamiliar(talk.format(" A receipt is optional.")) is None
    assert support.unfamiliar(talk.format(" A receipt is optional. A receipt is required."))


def test_a_wrapped_schema_is_unwrapped_and_one_that_constrains_nothing_is_refused():
    named = {"name": "p", "strict": True, "schema": OBJECT}
    assert as_schema(named) == as_schema({"type": "json_schema", "json_schema": named}) == OBJECT
    assert as_tools([named])[0]["parameters"] == OBJECT
    with pytest.raises(ValueError, match=r"none of its keys \(age, city\)"):
        as_schema({"age": "integer", "city": "string"})
    with pytest.raises(ValueError, match="it has 'args', and no 'parameters'"):
        as_tools([{"name": "p", "args": OBJECT}])


@given(
    st.integers(1000, 9999) | st.sampled_from([1900, 2000, 2023, 2024]),
    st.integers(1, 12) | st.just(2),
    st.integers(27, 32),
)
def test_the_pattern_of_a_date_is_the_calendars(year, month, day):
    try:
        exists = bool(datetime.date(year, month, day))
    except ValueError:
        exists = False
    assert bool(re.fullmatch(DATE, f"{year}-{month:02}-{day:02}")) == exists


def test_pydantic_types_validate_or_are_refused_before_any_pass(tiny):
    model = dlm.load(tiny("llama")[0], "cpu")
    bill = pydantic.create_model("Bill", total=(decimal.Decimal, ...), due=(datetime.date, ...))
    matcher = model._constraints.grammar(dlm.model.request.Request(schema=bill))
    for total, due, valid in (
        ("12.5", "2024-02-29", True),
        ('"12 euros"', "2024-02-29", False),
        ("1", "2023-02-29", False),
    ):
        assert matcher.fresh().admits(model.tokenizer.encode(f'{{"total": {total}, "due": "{due}"}}')) is valid
    with pytest.raises(ValueError, match="keys must be plain strings, not int"):
        model.generate("a", schema=pydantic.create_model("Names", names=(dict[int, str], ...)))


def test_rope_scaling_beside_rope_parameters_is_applied_or_refused(tiny, tmp_path):
    scaling = LLAMA_3 | {"original_max_position_embeddings": 100}
    edit_json((folder := shutil.copytree(tiny("llama")[0], tmp_path / "a")) / "config.json", rope_scaling=scaling)
    assert dlm.load(folder, "cpu").network.config.rope_stretch == (8.0, 1.0, 4.0, 100)
    edit_json((folder := shutil.copytree(tiny("qwen2")[0], tmp_path / "b")) / "config.json", rope_scaling=scaling)
    with pytest.raises(ValueError, match="keep one of them"):
        dlm.load(folder, "cpu")


def test_generate_shows_and_documents_the_keywords_of_a_request_and_names_an_unknown_one(models):
    shown = {name: each.default for name, each in inspect.signature(dlm.Model.generate).parameters.items()}
    defaults = vars(dlm.model.request.Request())
    for each in dataclasses.fields(dlm.model.request.Request):
        assert shown.pop(each.name) == defaults[each.name] and each.name in dlm.Model.generate.__doc__
    assert list(shown) == ["self", "prompt", "progress"]
    with pytest.raises(TypeError, match="max_tokens"):
        models["ar"].generate("a", max_tokens=3)


@given(st.lists(st.integers(1, 2000), max_size=40))
def test_no_batch_is_mostly_padding_and_every_row_is_in_one(lengths):
    rows = [Row([0] * length, 1, None) for length in lengths]
    groups = of_like_length(rows)
    assert sorted(id(row) for group in groups for row in group) == sorted(map(id, rows))
    for own in ([len(row.prompt) for row in group] for group in groups):
        assert len(own) * max(own, default=0) <= 2 * sum(own) + 512


@pytest.mark.parametrize("earlier_turns", [0, 2])
def test_chat_sends_history_only_to_a_model_that_was_trained_on_some(earlier_turns, tmp_path, monkeypatch):
    def chat(n):
        return [{"role": ("user", "assistant")[at % 2], "content": f"{n} {at}"} for at in range(earlier_turns + 2)]

    dlm.train(
        [{"messages": chat(n)} for n in range(80)], objective="ar", size="nano", steps=1, out=tmp_path, progress=False
    )
    lines = iter(["a", "b"])
    sent = []
    watch = dlm.Model.watch
    monkeypatch.setattr(
        dlm.Model,
        "watch",
        lambda self, prompt, *rest, **options: sent.append(prompt) or watch(self, prompt, *rest, **options),
    )
    monkeypatch.setattr("builtins.input", lambda _: next(lines, None) or (_ for _ in ()).throw(EOFError))
    assert main(["chat", str(tmp_path), "--device", "cpu"]) == 0
    assert list(map(len, sent)) == [1, 1 + earlier_turns]


def test_escape_codes_in_a_file_never_reach_the_terminal(tmp_path, capsys):
    (path := tmp_path / "a\x1b[2J.json").write_text(json.dumps({"\x1b[31m": [1], "b": [2]}))
    assert main(["train", str(path), "--out", str(tmp_path / "run")]) == 2
    assert "\x1b" not in (error := capsys.readouterr().err) and "\\x1b[31m" in error
