"""The race on people's own requests."""

import json
from types import SimpleNamespace

import pytest
from dlm_helpers.bench.jobs import calls_rows, describe_calls
from published import downloaded, public_task

from dlm_helpers import Example
from dlm_helpers.drafter.runner import DraftingSession
from dlm_helpers.measure import accuracy
from dlm_helpers.measure.lineup import DIFFUSION, TWIN, ngram_tree


def answer(city, passes, seconds):
    text = json.dumps({"name": "GetWeather", "arguments": {"city": city}})
    return SimpleNamespace(text=text, tokens=[0] * 12, passes=passes, seconds=seconds, drafts=[])


def test_the_summary_pairs_each_request_with_the_twins():
    examples = [Example(f"Rain in {city}?", answer(city, 0, 0).text) for city in ("Oslo", "Lima")]
    results = {
        TWIN: [answer("Oslo", 13, 0.4), answer("Lima", 13, 0.8)],
        DIFFUSION: [answer("Oslo", 2, 0.1), answer("Rome", 4, 0.2)],
    }
    rows = calls_rows(results, examples, DIFFUSION)
    ours = rows[DIFFUSION]
    assert (ours["accuracy"][0], ours["accuracy_over_twin"][0]) == (0.5, -0.5)
    assert (ours["same_as_twin"], rows[TWIN]["same_as_twin"]) == (1, 2)
    assert (ours["tokens_per_pass"][0], ours["tokens_per_second"]) == pytest.approx((4, 80))
    assert ours["speedup"] == pytest.approx((4, 4, 4)) == rows[TWIN]["default_over_it"]

    settings = {"draft_length": 7, "shortest_own": 3}
    report = {"prompts": 2, "ngram_settings": settings, "default": DIFFUSION, "rows": rows}
    report |= {"absent": "llama.cpp", "declined": {}}
    assert "Left out: llama.cpp." in describe_calls(report) and "4.00x" in describe_calls(report)


@pytest.fixture(scope="module")
def calls():
    return downloaded("calls", dtype="int8")


def test_the_shipped_model_answers_a_request_of_our_own_in_few_passes(calls):
    out = calls.generate("Any chance of snow in Tromsø on Friday?")
    arguments = {"condition_description": "snow", "city": "Tromsø", "timeRange": "Friday"}
    assert json.loads(out.text) == {"name": "GetWeather", "arguments": arguments}
    assert len(out.tokens) > 10 * out.passes


def test_its_verified_decoders_write_the_twins_text_which_is_mostly_right(calls):
    task = public_task("calls")
    examples = task.examples(12, "validation")
    prompts = [example.prompt for example in examples]
    twin = downloaded("calls-ar", dtype="int8")
    assert twin.drafter is None and twin.default_decoder == "autoregressive"
    plain = [twin.generate(prompt).text for prompt in prompts]
    for decoder in (None, "speculative", calls.decoder(block_size=1), ngram_tree(calls).decoder):
        assert [out.text for out in calls.generate(prompts, decoder=decoder)] == plain
    assert accuracy(task, examples, plain)[0] >= 2 / 3


@pytest.mark.parametrize("request_", ["set an alarm for 7am", "cancel my restaurant booking", "How tall is a giraffe?"])
def test_it_declines_what_no_function_serves(calls, request_):
    assert json.loads(calls.generate(request_).text) == {"name": None, "arguments": {}}


def test_it_never_repeats_a_key(calls):
    keys = []
    text = calls.generate("table for 4 tonight at 8").text
    call = json.loads(text, object_pairs_hook=lambda pairs: keys.extend(key for key, _ in pairs) or dict(pairs))
    assert call["name"] == "BookRestaurant" and len(keys) == len(set(keys))


def test_diffusion_and_effort_give_the_drafters_unverified_answer(calls, monkeypatch):
    request = "Will it rain in Oslo tomorrow?"
    monkeypatch.setattr(DraftingSession, "__call__", lambda *_, **__: pytest.fail("the big model ran"))
    hasty, usual, careful = (
        calls.generate(request, **options)
        for options in ({"effort": "instant"}, {"decoder": "diffusion"}, {"effort": "high"})
    )
    assert usual.text.startswith('{"name": "GetWeather"') and hasty.passes < careful.passes


def test_the_converted_model_keeps_its_own_diffusion_mode():
    converted = downloaded("calls-converted", dtype="int8")
    assert (converted.recipe.objective, converted.drafter) == ("joint", None)
    assert json.loads(converted.generate("Will it rain in Oslo?", decoder="diffusion").text)["name"] == "GetWeather"
