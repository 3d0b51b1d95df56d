import copy
from functools import partial

import pytest
import torch
from helpers import batch_of, random_network, random_tokens, seeded

from dlm_helpers.diffusion import ar_loss, block_loss, joint_loss, mdlm_loss
from dlm_helpers.transformer import adapters
from dlm_helpers.transformer.adapters import Adapted, adapter_shapes, merge

MASK = 11
LOSSES = {
    "ar": ar_loss,
    "mdlm": mdlm_loss,
    "block": partial(block_loss, block_size=4),
    "joint": partial(joint_loss, block_size=4, blocks=2, shifted=True),
}


def adapted(base, scale=0.1):
    network = Adapted(copy.deepcopy(base), 3, MASK, 0, torch.float32)
    for weight in network.parameters():
        weight.data += scale * torch.randn(weight.shape, generator=seeded(weight.numel()))
    return network


def with_opening(length=5):
    x0 = random_tokens(4, 14)
    x0[:, :length] = x0[0, :length]
    return batch_of(x0, given=8, padding=2)


def test_new_adapters_change_nothing_and_are_all_that_is_stored():
    base, tokens = random_network(qkv_bias=True), random_tokens(2, 9, below=12)
    network = adapted(base, scale=0)
    torch.testing.assert_close(network(tokens), base(tokens), atol=1e-4, rtol=1e-4)
    assert {name: tuple(each.shape) for name, each in network.state_dict().items()} == adapter_shapes(base, 3)


@pytest.mark.parametrize("most_kept", [1000, 0], ids=["kept", "recomputed"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_gradient_are_those_of_the_merged_weights(name, most_kept, monkeypatch):
    """With G the gradient of W + BA, the chain rule gives B^T G for A, and G A^T for B."""
    monkeypatch.setattr(adapters, "MOST_KEPT", most_kept)
    base = random_network(input_only=1, shifted=name == "mdlm")
    network = adapted(base)
    merged = merge(base, network.state_dict(), MASK).requires_grad_(True)
    ours, theirs = (LOSSES[name](each, with_opening(), seeded()) for each in (network, merged))
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    for layer, whole in zip(network.layers, merged.layers, strict=True):
        torch.testing.assert_close(layer.qkv.a.grad, layer.qkv.b.T @ whole.qkv.grad, atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(layer.down.b.grad, whole.down.grad @ layer.down.a.T, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(network.embed.mask.grad, merged.embedding.grad[MASK], atol=1e-4, rtol=1e-3)


def test_a_shared_opening_is_read_once():
    network, read = adapted(random_network()), []
    network.embed.register_forward_pre_hook(lambda _, inputs: read.append(tuple(inputs[0].shape)))
    ar_loss(network, with_opening(5))
    assert read == [(1, 5), (4, 11)]


def test_a_small_update_survives_merging():
    base = random_network()
    weights = adapted(base, scale=0).state_dict()
    base.layers[0].down.fill_(1.0)
    weights["layers.0.down.a"].fill_(0.01)
    weights["layers.0.down.b"].fill_(0.01)
    merged = merge(base, {name: each.half() for name, each in weights.items()}, MASK)
    assert (merged.layers[0].down - 1).mean().item() == pytest.approx(3e-4, rel=0.01)
