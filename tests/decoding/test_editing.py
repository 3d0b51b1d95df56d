"""Editing, remasking and filling gaps."""

import itertools

import pytest
import torch
from helpers import Scripted, random_network, random_tokens, sure_of
from hypothesis import given
from hypothesis import strategies as st

from dlm_helpers.decoding import Diffusion, Editing, Remasking, Sampler, TauLeaping, decode
from dlm_helpers.decoding.denoising import gap_log_likelihoods, likeliest_filling
from dlm_helpers.decoding.editing import edits, remdm_chances
from dlm_helpers.decoding.loop import run_passes
from dlm_helpers.decoding.record import Row
from dlm_helpers.diffusion import MarkovChain, ScoreModel, ScoreNoise
from dlm_helpers.transformer import Runner

END, MASK = 10, 11
both_ways = pytest.mark.parametrize("cache", [True, False])


def revised(model, decoder, draft, frozen=()):
    row = Row([0], len(draft), END, opening_draft=draft, frozen=frozenset(frozen))
    list(run_passes(model, decoder, [row], Sampler(mask_id=MASK)))
    return row


def test_only_a_visible_token_that_is_doubted_enough_is_edited():
    logits = torch.tensor([[[0.3, 0.7], [0.45, 0.55], [0.9, 0.1], [0.1, 0.9]]]).log()
    wrong, best = edits(logits, torch.tensor([[0, 0, 0, 2]]), mask_id=2, threshold=0.6)
    assert (wrong.tolist(), best[wrong].tolist()) == ([[True, False, False, False]], [1])


@both_ways
def test_editing_repairs_all_but_frozen_tokens_where_plain_diffusion_keeps_them(cache):
    model, draft = Scripted(lambda text, at, noisy: sure_of(at % 10)), [1, 7, MASK, 7, 5, 7]
    assert revised(model, Editing(block_size=4, cache=cache), draft, frozen=[3]).tokens == [1, 2, 3, 7, 5, 6]
    assert revised(model, Diffusion(block_size=4, cache=cache), draft).tokens == [1, 7, 3, 7, 5, 7]
    assert revised(model, Editing(cache=cache), [1, 2, 3]).passes == 1


@both_ways
@pytest.mark.parametrize("reviews", [0, 1, 5])
def test_a_model_that_always_disagrees_stops_after_its_reviews(cache, reviews):
    model = Scripted(lambda text, at, noisy: sure_of(2 if text[at] == 1 else 1))
    (row,) = decode(model, Editing(block_size=4, cache=cache, reviews=reviews), [[0]], 4, Sampler(mask_id=MASK))
    assert (row.passes, model.calls, row.tokens) == (1 + reviews, 1 + reviews, [1 + reviews % 2] * 4)


@both_ways
def test_an_end_token_that_came_too_early_can_be_taken_back(cache):
    model = Scripted(lambda text, at, noisy: sure_of(at if at < 5 else END))
    row = revised(model, Editing(block_size=8, cache=cache), [1, 2, END, *[MASK] * 5])
    assert (row.tokens, row.finish_reason) == ([1, 2, 3, 4], "stop")


@pytest.mark.parametrize(
    "decoder",
    [
        Editing(block_size=4, threshold=0.5),
        Editing(cache=False, reviews=2),
        Remasking(steps=6, rate=0.2),
        TauLeaping(steps=5),
    ],
    ids=["cached editing", "editing", "remasking", "leaping"],
)
def test_each_row_of_a_batch_equals_its_solo_run(decoder):
    leaping = isinstance(decoder, TauLeaping)
    model, prompts = Runner(random_network(timed=leaping)), [[0, *random_tokens(n).tolist()] for n in (0, 3, 11)]
    if leaping:
        model = ScoreModel(model.denoise, ScoreNoise("uniform", MASK, MASK), model.context)
    for end_id, order in itertools.product((None, 3), (prompts, prompts[::-1])):
        solo = [decode(model, decoder, [prompt], 9, Sampler(mask_id=MASK), end_id)[0].tokens for prompt in order]
        assert [row.tokens for row in decode(model, decoder, order, 9, Sampler(mask_id=MASK), end_id)] == solo
        assert MASK not in itertools.chain(*solo)


@given(st.floats(0, 0.99), st.floats(0, 1), st.floats(0, 1))
def test_remasking_keeps_the_schedules_share_of_clean_tokens(a_t, step, rate):
    a_s = a_t + step * (1 - a_t)
    remask, reveal = map(float, remdm_chances(*torch.tensor([a_t, a_s], dtype=torch.float64), rate))
    assert a_t * (1 - remask) + (1 - a_t) * reveal == pytest.approx(a_s, abs=1e-9)
    assert 0 <= remask <= rate and -1e-9 <= reveal <= 1 + 1e-9


def test_remasking_mends_what_it_happens_to_hide_and_never_a_frozen_token():
    model, draft = Scripted(lambda text, at, noisy: sure_of(1)), [7] * 8
    assert revised(model, Remasking(steps=8, rate=0), draft).tokens == draft
    assert revised(model, Remasking(steps=64, rate=0.2), draft, frozen=[2]).tokens == [1, 1, 7, 1, 1, 1, 1, 1]


def test_a_filling_is_scored_by_its_exact_probability():
    chain = MarkovChain(torch.ones(3), torch.tensor([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]]), length=8)
    rows = [Row([0], len(middle), None, tokens=middle, suffix=[0, 1]) for middle in ([1], [1, 2], [1, 2, 0])]
    *_, scores = gap_log_likelihoods(chain, rows, chain.mask_id)
    assert scores.exp().tolist() == pytest.approx([0.8**2 * 0.1, 0.8**4, 0.8**4 * 0.1])
    assert likeliest_filling(chain, rows, chain.mask_id).tokens == [1, 2]
