"""A joint model whose noisy positions predict the next one: its loss, its bound and its sessions must agree."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import batch_of, random_network, random_tokens, seeded

from dlm_helpers.decoding import Autoregressive, Diffusion, Overlapped, Sampler, Speculative, decode
from dlm_helpers.diffusion import ar_loss, joint, joint_loss
from dlm_helpers.transformer import Runner
from dlm_helpers.transformer.session import Shifted

MASK = 11


def by_hand(network, clean, block):
    """The logits for each position of the block: those of the token before it."""
    sees = torch.ones(len(clean + block), len(clean + block)).tril().bool()
    sees[len(clean) :] = True
    return network(torch.tensor([clean + block]), sees)[0, len(clean) - 1 : -1]


def test_the_loss_scores_each_mask_at_the_token_before_it(monkeypatch):
    network, x0 = random_network(input_only=1), random_tokens(1, 12)
    masked = torch.tensor([[[True, True, False, True], [True, False, True, True]]])
    monkeypatch.setattr(joint, "draw_blocks", lambda *_: (torch.tensor([[2, 7]]), torch.tensor([[4, 4]]), masked))
    losses = []
    for start, hidden in zip((2, 7), masked[0], strict=True):
        wanted = x0[0, start : start + 4]
        logits = by_hand(network, x0[0, :start].tolist(), wanted.masked_fill(hidden, MASK).tolist())
        losses += F.cross_entropy(logits, wanted, reduction="none")[1:][hidden[1:]].tolist()
    loss = joint_loss(network, batch_of(x0), seeded(), 4, 2, diffusion_weight=1.0, shifted=True)
    assert float(loss - ar_loss(network, batch_of(x0))) == pytest.approx(sum(losses) / 4, rel=1e-4)


@pytest.mark.parametrize("shifted", [False, True])
def test_in_order_a_mask_counts_by_the_chance_that_those_before_it_are_right(monkeypatch, shifted):
    network, x0 = random_network(input_only=1).requires_grad_(), random_tokens(1, 12)
    masked = torch.tensor([[[True, True, False, True], [True, True, True, True]]])
    monkeypatch.setattr(joint, "draw_blocks", lambda *_: (torch.tensor([[2, 7]]), torch.tensor([[4, 4]]), masked))
    terms = []
    for start, hidden in zip((2, 7), masked[0], strict=True):
        wanted = x0[0, start : start + 4]
        text = torch.cat([x0[0, :start], wanted.masked_fill(hidden, MASK)])
        sees = torch.ones(len(text), len(text)).tril().bool()
        sees[start:] = True
        p = network(text[None], sees)[0].softmax(-1)
        chance = 1.0
        for at in range(shifted, 4):
            if hidden[at]:
                right = p[start + at - shifted, wanted[at]]
                terms.append(-(joint.LEAST_WEIGHT + chance) * right.log())
                chance *= float(right.detach())
    expected = ar_loss(network, batch_of(x0)) + sum(terms) / len(terms)
    loss = joint_loss(network, batch_of(x0), seeded(), 4, 2, diffusion_weight=1.0, shifted=shifted, in_order=True)
    weights = list(network.parameters())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))


def test_with_wrong_tokens_each_guess_and_each_loss_comes_from_the_token_before(monkeypatch):
    network, x0 = random_network(input_only=1), torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8]])
    masked = torch.tensor([[[True, False, True, True]]])
    monkeypatch.setattr(joint, "draw_blocks", lambda *_: (torch.tensor([[2]]), torch.tensor([[4]]), masked))
    guesses = []

    def spoil(predict, batch, xt, *_):
        guesses.append(predict(slice(1), xt == MASK))
        return torch.tensor([[9, 9, 5, MASK]])

    monkeypatch.setattr(joint, "add_wrong_tokens", spoil)
    loss = joint_loss(network, batch_of(x0), seeded(), 4, 1, diffusion_weight=1.0, wrong_tokens=0.2, shifted=True)
    torch.testing.assert_close(guesses[0], by_hand(network, [1, 2], [MASK, 4, MASK, MASK])[masked[0, 0]])
    denoising = F.cross_entropy(by_hand(network, [1, 2], [9, 9, 5, MASK])[1:], x0[0, 3:6])
    torch.testing.assert_close(loss, ar_loss(network, batch_of(x0)) + denoising)


def test_with_blocks_of_one_the_bound_is_the_ar_likelihood():
    network, batch = random_network(input_only=1), batch_of(random_tokens(3, 9), given=3, padding=2)
    bound = joint.joint_bound(network, batch, seeded(), 1, shifted=True)
    assert float(bound.sum() / batch.scored.sum()) == pytest.approx(float(ar_loss(network, batch)), rel=1e-4)


def test_the_bound_of_a_block_of_two_is_the_mean_over_both_orders():
    network, (a, b) = random_network(input_only=1), (3, 7)
    nats = {
        (at, tuple(block)): -float(by_hand(network, [1, 2], block).log_softmax(-1)[at, (a, b)[at]])
        for at, block in ((0, [MASK, MASK]), (1, [MASK, MASK]), (1, [a, MASK]), (0, [MASK, b]))
    }
    bound = joint.joint_bound(network, batch_of(torch.tensor([[1, 2, a, b]] * 2000), 2), seeded(), 2, 2, shifted=True)
    assert math.isclose(bound.mean(), sum(nats.values()) / 2, rel_tol=0.02)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_session_gives_noisy_positions_the_logits_before_them(rows):
    network, clean = random_network(), [1, 2, 3]
    session = Shifted(Runner(network)).open(rows, 20)
    first = session([clean + [MASK] * 3] * rows, [0] * rows, noisy=3, keep=4)[-1]
    again = session([[MASK, 5, MASK]] * rows, [3] * rows, noisy=3, keep=3)[-1]
    torch.testing.assert_close(first[1:], by_hand(network, clean, [MASK] * 3), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(again, by_hand(network, clean, [MASK, 5, MASK]), atol=1e-4, rtol=1e-4)
    assert torch.equal(first[0], first[1])


def test_drafts_keep_the_ar_text_and_a_batch_equals_its_rows():
    model, prompts = Shifted(Runner(random_network(input_only=1))), [[1], [2, 3, 4], [5] * 7]

    def texts(decoder, prompts):
        return [row.tokens for row in decode(model, decoder, prompts, 17, Sampler(mask_id=MASK), end_id=10)]

    for decoder in (Speculative(draft_length=4), Overlapped(draft_length=4, threshold=0)):
        assert texts(decoder, prompts) == texts(Autoregressive(), prompts)
    alone = Diffusion(block_size=4, threshold=0.5)
    assert texts(alone, prompts) == [texts(alone, [prompt])[0] for prompt in prompts]
