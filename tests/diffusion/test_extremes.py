"""Padding, empty masks and the ends of time, for the bounds and for the losses that train on wrong tokens."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import batch_of, random_network, random_tokens, seeded

from dlm_helpers.diffusion import (
    block_bound,
    cosine,
    editing_loss,
    joint_loss,
    mdlm_bound,
    mdlm_loss,
    objectives,
)
from dlm_helpers.diffusion.joint import joint_bound

EDITORS = {"mdlm": editing_loss, "joint": partial(joint_loss, block_size=4, blocks=3, wrong_tokens=0.3)}


def loss_and_gradient(objective, batch, scale=4.0):
    network = random_network(scale=scale).requires_grad_()
    loss = objective(network, batch, seeded())
    loss.backward()
    return loss, torch.cat([weight.grad.flatten() for weight in network.parameters()])


def uniform(tokens, attention="causal", positions=None, select=None):
    return torch.zeros(int(select.sum()), 12)


@pytest.mark.parametrize("block_size", [1, 3, 4, 32])
def test_a_uniform_predictors_block_and_joint_bounds_are_ln_v_a_token(block_size):
    batch = batch_of(random_tokens(5, 21), given=2, padding=3)
    for bound in (block_bound, joint_bound):
        assert bound(uniform, batch, seeded(), block_size, draws=3).tolist() == pytest.approx([19 * math.log(11)] * 5)


def test_a_uniform_predictors_editing_loss_is_ln_v():
    assert editing_loss(uniform, batch_of(random_tokens(6, 21), padding=3), seeded()) == pytest.approx(math.log(11))


def test_the_mdlm_bound_averages_every_mask_rate():
    def worse_with_more_masks(tokens, attention, select):
        chance = (-(select.sum(1, keepdim=True).float() ** 2) / 10).expand_as(select)[select].exp()
        return torch.stack([chance, 1 - chance], -1).log()

    bound = mdlm_bound(worse_with_more_masks, batch_of(torch.zeros(1, 9, dtype=torch.long)), seeded(), draws=8)
    assert bound.item() == pytest.approx(sum(count**2 / 10 for count in range(1, 9)), rel=1e-4)


@pytest.mark.parametrize("name", EDITORS)
def test_what_the_padding_holds_changes_neither_an_editors_loss_nor_its_gradient(name):
    batch = batch_of(random_tokens(6, 12), given=2, padding=5)
    other = replace(batch, x0=torch.cat([batch.x0[:, :12], random_tokens(6, 5, seed=1)], 1))
    torch.testing.assert_close(*(loss_and_gradient(EDITORS[name], each) for each in (batch, other)))


@pytest.mark.parametrize("name", EDITORS)
def test_an_editor_with_nothing_to_score_or_huge_logits_stays_finite(name):
    loss, gradient = loss_and_gradient(EDITORS[name], batch_of(random_tokens(6, 12), padding=1), scale=40.0)
    assert loss > 10 and loss.isfinite() and gradient.isfinite().all()
    loss, gradient = loss_and_gradient(EDITORS[name], batch_of(random_tokens(6, 12), given=12))
    assert loss == 0 and gradient.isfinite().all()


@pytest.mark.parametrize("t", [0.0, 1.0])
@pytest.mark.parametrize(
    ("module", "objective"),
    [(objectives, partial(mdlm_loss, schedule=cosine)), (objectives, editing_loss)],
    ids=["cosine", "editing"],
)
def test_t_at_either_end_stays_finite(module, objective, t, monkeypatch):
    monkeypatch.setattr(module, "stratified_times", lambda count, _: torch.full((count,), t, dtype=torch.float64))
    loss, gradient = loss_and_gradient(objective, batch_of(random_tokens(6, 12)))
    assert loss.isfinite() and gradient.isfinite().all() and (t == 0 or loss > 0)


@pytest.mark.parametrize(("t", "counts"), [(0.0, [1, 1, 0]), (1.0, [4, 2, 0])])
def test_t_at_either_end_masks_one_or_all_of_a_blocks_tokens(t, counts):
    scored = torch.arange(4) < torch.tensor([[4], [2], [0]])
    masked, weight = objectives.mask_k_of_n(scored, torch.full((3,), t), torch.rand(3, 4, generator=seeded()))
    assert masked.sum(1).tolist() == counts and (weight * masked.sum(1)).tolist() == [4, 2, 0]
