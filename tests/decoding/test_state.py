"""State that a network or a rule keeps, and the decoder that refines a whole draft."""

import pytest
import torch
from helpers import random_network, seeded, sure_of
from torch import nn

from dlm_helpers.decoding import (
    Diffusion,
    Editing,
    Refining,
    Remasking,
    Sampler,
    SlidingWindow,
    TauLeaping,
    as_denoiser,
    decode,
    left_to_right,
)
from dlm_helpers.decoding.refining import renoise
from dlm_helpers.diffusion import ScoreModel, ScoreNoise
from dlm_helpers.transformer import Runner

END, MASK = 10, 11
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], [7], [2, 7, 1]]


def greedy(model, decoder, prompts, budget=9, end_id=END):
    return decode(model, decoder, prompts, budget, Sampler(mask_id=MASK), end_id)


def model_for(decoder, gain):
    timed = isinstance(decoder, TauLeaping)
    network = random_network(self_conditioning=True, timed=timed, seed=3)
    network.state_gain.fill_(gain)
    network.full_attention = True
    runner = Runner(network)
    noise = ScoreNoise("absorbing", MASK, MASK)
    return ScoreModel(runner.denoise, noise, runner.context, state_width=runner.state_width) if timed else runner


@pytest.mark.parametrize(
    "decoder",
    [
        Diffusion(block_size=4, threshold=0.5),
        Editing(threshold=0.5, reviews=3),
        Remasking(steps=6),
        TauLeaping(steps=6),
        Refining(steps=6, restarts=1, threshold=0.2),
    ],
    ids=lambda decoder: type(decoder).__name__,
)
def test_each_rows_state_follows_it_and_starts_afresh(decoder):
    def answers(rows):
        return [(row.tokens, [draft.pending for draft in row.drafts]) for row in rows]

    model = model_for(decoder, gain=1.0)
    alone = answers(greedy(model, decoder, [prompt])[0] for prompt in PROMPTS)
    assert answers(greedy(model, decoder, PROMPTS)) == alone == answers(greedy(model, decoder, PROMPTS[::-1]))[::-1]
    assert answers(greedy(model_for(decoder, gain=0.0), decoder, PROMPTS)) != alone  # so the state was used


class Counting(nn.Module):
    """Predicts the number of passes so far, which only its state can tell it, until that reaches its first token."""

    state_width = 1

    def __init__(self, strength=12.0):
        super().__init__()
        self.strength, self.inputs = strength, []

    def forward(self, ids, state):
        self.inputs.append(ids)
        return self.strength * torch.eye(12)[state[..., 0].long().minimum(ids[:, :1])], state + 1


def test_a_users_network_keeps_state_for_each_row_and_each_window():
    model = as_denoiser(Counting(), context=8)
    one_by_one = Diffusion(rule=left_to_right())
    assert [row.tokens for row in greedy(model, one_by_one, [[9], [2, 2, 2]], 5)] == [[0, 1, 2, 3, 4], [0, 1, 2, 2, 2]]
    (row,) = greedy(model, SlidingWindow(one_by_one, stride=3), [[9]], 12)
    assert row.tokens == [0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("slides", [False, True])
def test_a_rule_keeps_state_for_each_answer_and_knows_where_its_window_starts(slides):
    seen = {}

    def growing(logits, masked, progress, generator, state, start):
        for own, first, going in zip(state, start.tolist(), masked.any(1), strict=True):
            if going:
                own.setdefault("starts", []).append(first)
                seen[id(own)] = own
        return masked & (masked.cumsum(1) <= torch.tensor([[len(own["starts"])] for own in state]))

    model = as_denoiser(lambda ids: sure_of(1).expand(*ids.shape, -1), context=12 if slides else 40)
    decoder = SlidingWindow(Diffusion(rule=growing), stride=5) if slides else Diffusion(rule=growing)
    for _ in range(2):
        greedy(model, decoder, [[5, 5], [5] * 6], 15)
    by_window = [[0, 1, 3, 6, 10], [0, 1, 3, 6, 10, 11]]  # the second row's windows end after 6 and 11 tokens
    assert [own["starts"] for own in seen.values()] == 2 * (by_window if slides else by_window[:1] * 2)


def test_refining_stops_each_row_when_its_draft_is_stable_and_every_token_may_change():
    network = Counting()
    slow, fast = greedy(as_denoiser(network, 40), Refining(), [[6], [2]], 4)
    assert (slow.tokens, slow.passes, fast.tokens, fast.passes) == ([6] * 4, 8, [2] * 4, 4)
    assert [draft.pending for draft in fast.drafts] == [(0,) * 4, (1,) * 4, (2,) * 4, ()]
    assert [len(ids) for ids in network.inputs] == [2] * 4 + [1] * 4  # a finished row costs nothing
    assert all(MASK not in ids for ids in network.inputs)


def test_an_unsure_draft_is_restarted_with_new_noise_and_an_empty_state():
    network = Counting(strength=1.0)
    (row,) = greedy(as_denoiser(network, 40), Refining(steps=3, restarts=2, guesses=0), [[9]], 8)
    assert row.passes == 9 and [draft.pending[:1] for draft in row.drafts[:-1]] == ([(0,), (1,), (2,)] * 3)[:-1]
    assert len({tuple(ids[0].tolist()) for ids in network.inputs[::3]}) == 3


def test_with_no_stable_try_the_most_confident_one_is_the_answer():
    tries = iter([(4, 1.0), (5, 2.0), (6, 1.5)])
    model = as_denoiser(lambda ids: sure_of(*next(tries)).expand(*ids.shape, -1), 40)
    assert greedy(model, Refining(steps=1, restarts=2, guesses=0), [[0]], 3)[0].tokens == [5, 5, 5]


def test_a_restart_holds_a_guess_from_the_first_tries_doubtful_tokens():
    inputs = []

    def network(ids):  # it is sure of all but position 2, which is a 3 or a 4, and of position 3 once that is a 4
        inputs.append(ids[0].tolist())
        either = torch.stack([sure_of(3, 30.0) + sure_of(4, 29.5), sure_of(7, 30.0 * (ids[0, 2] == 4) + 1e-3)])
        return torch.cat([sure_of(1, 30.0).expand(2, -1), either])[None]

    model = as_denoiser(network, 40)
    (row,) = greedy(model, Refining(steps=4, restarts=40, guesses=1), [[0]], 3, end_id=None)
    assert row.tokens == [1, 4, 7] and 4 < row.passes < 160
    assert {ids[2] for ids in inputs[(row.passes - 1) // 4 * 4 :]} == {4}


def test_tokens_after_the_end_token_need_not_be_stable():
    def network(ids):
        return torch.stack([sure_of(1), sure_of(2), sure_of(END), *torch.rand(ids.shape[1] - 3, 12)])[None]

    (row,) = greedy(as_denoiser(network, 40), Refining(), [[0]])
    assert (row.tokens, row.finish_reason, row.passes) == ([2], "stop", 2)


def test_a_step_keeps_the_tokens_that_diffusiongemmas_sampler_keeps():
    theirs = pytest.importorskip("transformers.models.diffusion_gemma.generation_diffusion_gemma")
    sampler = theirs.EntropyBoundSampler(theirs.EntropyBoundSamplerConfig(0.1), 16, 12, 8)
    logits = 30 * torch.randn(5, 16, 12, generator=seeded())
    drawn, noise = logits.argmax(-1), torch.full((5, 16), -1)
    ours = renoise(logits, drawn, noise, torch.ones(5, 16, dtype=torch.bool))
    assert torch.equal(ours, sampler.accept_canvas(noise, drawn, logits, 0)) and 0 < (ours == -1).sum() < 75


@pytest.mark.parametrize("settings", [{"steps": 0}, {"restarts": -1}, {"guesses": -1}, {"threshold": 2}, {"gamma": -1}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Refining(**settings)


def test_a_rules_own_defaults_are_left_alone_and_a_module_can_be_a_rule():
    def ramp(logits, masked, progress, generator, start=0.9, state="mine"):
        assert (start, state) == (0.9, "mine")
        return masked

    class Rule(nn.Module):
        def forward(self, logits, masked, progress, generator, start):
            return masked & (start[:, None] > 1)

    model = as_denoiser(lambda ids: sure_of(1).expand(*ids.shape, -1), 40)
    assert [greedy(model, Diffusion(rule=rule), [[0]])[0].passes for rule in (ramp, Rule())] == [1, 3]
