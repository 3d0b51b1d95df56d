"""Uniform noise with a network that predicts x0, and self-conditioning."""

import math

import pytest
import torch
from helpers import batch_of, random_network, random_tokens, seeded

from dlm_helpers.diffusion import Batch, Language, mdlm_loss, self_conditioned, uniform_bound, uniform_loss
from dlm_helpers.diffusion.refinement import add_uniform_noise, log_scores_of


def test_noise_replaces_scored_tokens_at_the_rate_asked_and_only_with_its_own_ids():
    plain = batch_of(torch.zeros(3, 4001, dtype=torch.long), padding=5)
    batch = Batch(plain.x0, plain.scored, plain.mask_id, plain.end_id, range(3, 7))
    xt = add_uniform_noise(batch, torch.tensor([0.0, 0.3, 1.0]), seeded())
    assert torch.equal(xt[~batch.scored], batch.x0[~batch.scored])
    assert (xt[:, 1:-5] != 0).float().mean(1).tolist() == pytest.approx([0, 0.3, 1], abs=0.03)
    assert (xt[2, 1:-5].bincount() / 4000).tolist() == pytest.approx([0, 0, 0, 0.25, 0.25, 0.25, 0.25], abs=0.03)


@pytest.mark.parametrize("share", [0.0, 0.25])
def test_masks_are_in_the_share_of_rows_asked(share):
    xt = add_uniform_noise(batch_of(random_tokens(2000, 60)), torch.ones(2000), seeded(), share)
    assert float((xt == 11).any(1).float().mean()) == pytest.approx(share, abs=0.03 if share else 0)


def test_the_loss_of_a_uniform_predictor_is_log_v_whatever_the_padding():
    def network(tokens, attention, select):
        return torch.zeros(int(select.sum()), 12)  # the last id is the mask

    for padding in (0, 3):
        assert float(uniform_loss(network, batch_of(random_tokens(4, 9), padding=padding), seeded())) == pytest.approx(
            math.log(11)
        )


def test_the_exact_posterior_gives_the_true_ratios():
    p, t = torch.tensor([0.6, 0.3, 0.1]), 0.4
    q = (1 - t) * torch.eye(3) + t / 3  # from x0 to xt
    posterior, p_t = (p[:, None] * q).T, p @ q
    scores = log_scores_of(posterior.log(), torch.arange(3), torch.full((3,), t)).exp()
    assert torch.allclose(scores, p_t / p_t[:, None], atol=1e-6)


@pytest.mark.parametrize("guess", [[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]])
def test_the_bound_is_above_the_entropy_and_grows_for_a_wrong_model(guess):
    language = Language(torch.arange(3)[:, None], [0.6, 0.3, 0.1])
    x0 = torch.multinomial(language.probabilities, 4000, True, generator=seeded())[:, None]

    def network(xt, attention, select):  # its posterior at t = 1/2, since it is not told t
        return (torch.tensor(guess) * (0.5 * torch.eye(3)[xt[select]] + 0.5 / 3)).log()

    nats = float(uniform_bound(network, Batch.of(x0, 3), seeded(), draws=8).mean())
    entropy = -sum(p * math.log(p) for p in (0.6, 0.3, 0.1))
    cross_entropy = -sum(p * math.log(q) for p, q in zip((0.6, 0.3, 0.1), guess, strict=True))
    assert nats > cross_entropy >= entropy - 1e-9


def test_self_conditioning_reads_only_the_noisy_text_and_begins_with_the_empty_state():
    network = random_network(self_conditioning=True)
    network.state_gain.fill_(1.0)
    calls = []
    network.register_forward_hook(lambda _, given, result: calls.append((given[0], given[5], result[1])))
    batch, counts = batch_of(random_tokens(4, 9), padding=2), set()
    for seed in range(12):
        calls.clear()
        mdlm_loss(self_conditioned(network, seeded(seed)), batch, seeded(seed))
        counts.add(len(calls))
        assert not calls[0][1].any() and (calls[0][0] == batch.mask_id).any()
        for (text, _, made), (same_text, given, _) in zip(calls, calls[1:], strict=False):  # noqa: RUF007
            assert torch.equal(text, same_text) and torch.equal(made, given)
    assert counts == {1, 2, 3}


def test_earlier_passes_do_not_cut_the_gradient_under_autocast():
    network = random_network(self_conditioning=True).requires_grad_(True)
    for seed in range(4):
        network.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = mdlm_loss(self_conditioned(network, seeded(seed)), batch_of(random_tokens(4, 9)), seeded())
        loss.backward()
        assert all(weight.grad is not None for weight in network.parameters())
