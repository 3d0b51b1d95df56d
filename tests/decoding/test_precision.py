"""Draws that fp32 would get wrong."""

import pytest
import torch

from dlm_helpers.decoding import Sampler


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_tail_too_rare_for_fp32_has_its_exact_share_of_the_draws(dtype):
    logits = torch.cat([torch.zeros(1), torch.full((1000,), -28.0)]).to(dtype)
    each = torch.tensor(-28.0, dtype=torch.float64).exp()
    places = torch.tensor([0.5, 499.5, 999.5, 1000.5], dtype=torch.float64)  # counted from the tail's far end
    sampler = Sampler(1.0)
    sampler.uniform = lambda like: (places * each).view_as(like)
    assert sampler.sample(logits.expand(4, -1)).tolist() == [1000, 501, 1, 0]


def test_uniform_numbers_are_finer_than_fp32():
    draws = Sampler(1.0, seed=0).uniform(torch.empty(100, dtype=torch.bfloat16))
    assert (draws * 2**24).frac().ne(0).all()
