"""Budgets, end tokens and the context, for the decoders that edit, leap, approximate or use a second network."""

import itertools

import pytest
import torch
from helpers import Scripted, random_network, random_tokens, sure_of

from dlm_helpers.decoding import (
    Autoregressive,
    Diffusion,
    Drafted,
    Editing,
    Remasking,
    Sampler,
    TauLeaping,
    decode,
    lowest_entropy,
    top_margin,
    top_probability,
)
from dlm_helpers.decoding.trees import independent
from dlm_helpers.diffusion import ScoreModel, ScoreNoise
from dlm_helpers.transformer import Runner

END, MASK = 10, 11
DECODERS = {
    "aligned": Diffusion(threshold=1.0),
    "approximate": Diffusion(block_size=4, threshold=1.0, approximate_cache=3),
    "causal first": Diffusion(block_size=4, threshold=1.0, causal_first=True),
    "cached editing": Editing(block_size=4, threshold=1.0, reviews=1),
    "editing": Editing(cache=False, threshold=1.0, reviews=1),
    "remasking": Remasking(steps=3, rate=0.2),
    "surest remasking": Remasking(steps=3, rate=0.2, by_confidence=True),
    "absorbing": TauLeaping(steps=3),
    "uniform": TauLeaping(steps=3, method="euler"),
    "drafted": Drafted(draft_length=4),
}
LEAPING = ("absorbing", "uniform")
every_decoder = pytest.mark.parametrize("name", DECODERS)


def prompt_of(length):
    return [0, *random_tokens(length, seed=length).tolist()]


def with_drafter(model, draft):
    """Its drafter says `draft` from position 1 on."""

    def open_drafting(prompts, length):
        inner = model.open(len(prompts), length)

        def session(*arguments):
            return inner(*arguments)

        session.remember = lambda row, start, columns: None
        session.forecast = lambda row, answer, plan: independent([{token: 1.0} for token in draft[len(answer) :][:8]])
        return session

    model.open_drafting = open_drafting
    model.whole_answers = False
    return model


def run(name, model, prompts, budget, end_id=END, **sampling):
    if name in LEAPING:
        denoise = model.denoise if isinstance(model, Runner) else lambda xt, t, read=model.denoise: read(xt)
        model = ScoreModel(denoise, ScoreNoise(name, MASK, MASK), model.context)
    elif name == "drafted":
        model = with_drafter(model, [1, 2, 3, 4, 9, 9, 7] * 50)
    elif name == "aligned":
        model.block_size = 4
    return decode(model, DECODERS[name], prompts, budget, Sampler(mask_id=MASK, **sampling), end_id)


def reciting(script):
    return Scripted(lambda text, at, noisy: sure_of([0, *script, END][min(at, len(script) + 1)], strength=30.0))


@every_decoder
def test_with_no_end_token_exactly_the_number_asked_for_and_passes_are_counted(name):
    network, calls = random_network(timed=name in LEAPING), []
    network.layers[0].register_forward_hook(lambda *_: calls.append(1))
    for length, budget in itertools.product((0, 3, 4, 5), (1, 7, 8, 9)):
        calls.clear()
        (row,) = run(name, Runner(network), [prompt_of(length)], budget, None)
        assert (len(row.tokens), row.finish_reason, row.passes) == (budget, "length", len(calls))
        assert MASK not in row.tokens


@every_decoder
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_whose_top_logit_is_the_mask_leaves_none(name, temperature):
    (row,) = run(name, Scripted(lambda *_: sure_of(MASK)), [[0]], 9, None, temperature=temperature, seed=0)
    assert len(row.tokens) == 9 and MASK not in row.tokens


@every_decoder
def test_rows_stop_at_their_own_end_token_whatever_the_budget(name):
    script = [1, 2, 3, 4, 5, 6, 7]
    for budget in (16, 64, 256):
        rows = run(name, reciting(script), [[0, *script[:5]], [0]], budget)
        assert [(row.tokens, row.finish_reason) for row in rows] == [([6, 7], "stop"), (script, "stop")]


@every_decoder
def test_an_end_token_waits_for_the_masks_to_its_left(name):
    model = Scripted(lambda text, at, noisy: sure_of(END, 30.0) if at == 3 else sure_of(at % 10, 8 + at / 10))
    (row,) = run(name, model, [[0]], 12)
    assert (row.tokens, row.finish_reason) == ([1, 2], "stop")


@every_decoder
def test_a_request_past_the_context_fails_before_any_pass(name):
    model = Runner(random_network(context=20, timed=name in LEAPING))
    assert [len(run(name, model, [prompt_of(9)], budget, None)[0].tokens) for budget in (9, 10)] == [9, 10]
    scripted = Scripted(lambda *_: sure_of(1), context=20)
    with pytest.raises(ValueError, match="10 prompt tokens and 11 new ones exceed the context of 20"):
        run(name, scripted, [[0], prompt_of(9)], 11)
    assert scripted.calls == 0


@pytest.mark.parametrize("name", ["causal first", "surest remasking", "absorbing", "drafted"])
def test_each_row_of_a_batch_equals_its_solo_run(name):
    model, prompts = Runner(random_network(seed=1, timed=name in LEAPING)), [prompt_of(n) for n in (0, 3, 11)]
    solo = [run(name, model, [prompt], 9, None)[0].tokens for prompt in prompts]
    assert solo[0] != solo[1] != solo[2]
    for order in itertools.permutations(range(3)):
        assert [row.tokens for row in run(name, model, [prompts[b] for b in order], 9, None)] == [
            solo[b] for b in order
        ]


@pytest.mark.parametrize("draft", [[1, 2, END, 4, 5, 6], [1, 2, 3, 4, 5, END, 7], [1, 2, 3, 4, 5, 6, 7, 8], [9] * 8])
def test_an_end_token_in_a_drafters_accepted_or_rejected_draft(draft):
    (row,) = decode(with_drafter(reciting([1, 2, 3, 4, 5]), draft), Drafted(), [[0]], 30, Sampler(mask_id=MASK), END)
    assert (row.tokens, row.finish_reason) == ([1, 2, 3, 4, 5], "stop")


@pytest.mark.parametrize("context", [13, 14, 15])
def test_a_drafters_draft_that_would_overrun_the_context_changes_nothing(context):
    model, sampler = Runner(random_network(context=context)), Sampler(mask_id=MASK)
    (plain,) = decode(model, Autoregressive(), [[0]], context - 1, sampler)
    (drafted,) = decode(with_drafter(model, plain.tokens + [1] * 8), Drafted(), [[0]], context - 1, sampler)
    assert (drafted.tokens, drafted.passes) == (plain.tokens, 3)


@pytest.mark.parametrize(
    "decoder",
    [
        *(Diffusion(block_size=3, rule=rule()) for rule in (top_probability, top_margin, lowest_entropy)),
        Editing(block_size=3, threshold=0.95),
    ],
    ids=["probability", "margin", "entropy", "editing"],
)
def test_each_measure_of_sureness_is_taken_before_temperature_and_top_p(decoder):
    model = Scripted(lambda text, at, noisy: torch.tensor([(top := [0.6, 0.9, 0.7][(at - 1) % 3]), 1 - top]).log())
    for temperature, top_p in itertools.product((0, 1e-6, 0.1), (1.0, 0.5)):
        (row,) = decode(model, decoder, [[0]], 3, Sampler(temperature, top_p, 0, MASK))
        assert row.drafts[0].pending == (MASK, 0, MASK)
