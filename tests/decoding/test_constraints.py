"""The dynamic programme against enumeration, and decoders that must keep to an automaton."""

from collections import Counter
from itertools import product

import pytest
import torch
from helpers import Scripted, random_network, seeded, sure_of
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import chisquare

from dlm_helpers.decoding import (
    Autoregressive,
    Constraint,
    Diffusion,
    Editing,
    Remasking,
    Sampler,
    SlidingWindow,
    decode,
    random_order,
)
from dlm_helpers.transformer import Runner

END, MASK = 10, 11


def random_automaton(seed, states=4, tokens=3):
    generator = seeded(seed)
    moves = torch.randint(-2, states, (states, tokens), generator=generator).clamp_min(-1)
    return moves, torch.rand(states, generator=generator) < 0.4


def accepts(moves, accepting, tokens):
    state = 0
    for token in tokens:
        if (state := int(moves[state, token])) < 0:
            return False
    return bool(accepting[state])


def allowed_blocks(moves, accepting, size, spare):
    tails = [tail for length in range(spare + 1) for tail in product(range(3), repeat=length)]
    blocks = product(range(3), repeat=size)
    return [block for block in blocks if any(accepts(moves, accepting, block + tail) for tail in tails)]


def weight(log_p, block):
    return float(log_p[range(len(block)), block].sum().exp())


@given(st.integers(0, 10_000), st.integers(1, 4), st.integers(0, 2))
def test_the_best_block_and_the_marginals_equal_enumeration(seed, size, spare):
    automaton = random_automaton(seed)
    assume(blocks := allowed_blocks(*automaton, size, spare))
    log_p = torch.randn(size, 3, generator=seeded(seed), dtype=torch.float64).log_softmax(-1)
    best, _ = Constraint(*automaton).choose(log_p, 0, spare, Sampler())
    assert tuple(best) == max(blocks, key=lambda block: weight(log_p, block))
    drawn, marginals = Constraint(*automaton).choose(log_p, 0, spare, Sampler(1.0, seed=seed))
    exact = [[sum(weight(log_p, b) for b in blocks if b[at] == token) for token in range(3)] for at in range(size)]
    assert tuple(drawn) in blocks
    torch.testing.assert_close(marginals.exp(), torch.tensor(exact, dtype=torch.float64))


def test_blocks_are_drawn_at_their_conditional_rates_and_keep_what_is_given():
    parity = torch.tensor([[0, 1, 0], [1, 0, -1]]), torch.tensor([True, False])
    logits, sampler = torch.randn(4, 3, generator=seeded()), Sampler(0.7, seed=0, mask_id=3)
    blocks = [block for block in allowed_blocks(*parity, 4, 0) if block[2] == 1]
    rates = torch.tensor([weight((logits.double() / 0.7).log_softmax(-1), block) for block in blocks]).double()
    constraint = Constraint(*parity)
    seen = Counter(tuple(constraint.complete(logits, [], [3, 3, 1, 3], 0, sampler)[0]) for _ in range(600))
    assert set(seen) <= set(blocks) and len(seen) > 3
    assert chisquare([seen[block] for block in blocks], 600 * rates / rates.sum()).pvalue > 0.001


def test_tokens_that_are_each_allowed_alone_are_not_combined():
    moves = torch.full((4, 12), -1)
    moves[0, 0], moves[1, 0], moves[0, 1], moves[2, 1] = 1, 3, 2, 3  # 0 0 or 1 1
    model = Scripted(lambda text, at, noisy: sure_of(0, 9.0) if at == 1 else sure_of(1, 12.0))
    constraint = Constraint(moves, torch.arange(4) == 3, END)
    (row,) = decode(model, Diffusion(threshold=0), [[5]], 2, Sampler(mask_id=MASK), END, constraint)
    assert (row.tokens, row.passes) == ([1, 1], 1)


DECODERS = [
    Autoregressive(),
    Diffusion(block_size=3),
    Diffusion(block_size=4, cache=False, rule=random_order(2)),
    Editing(block_size=4, threshold=0.3, edit_threshold=0.2),
    Editing(cache=False, reviews=2),
]


@pytest.mark.parametrize("decoder", [*DECODERS, "aligned"], ids=lambda each: type(each).__name__)
@given(st.integers(0, 10_000), st.integers(0, 5), st.sampled_from([(0, 1), (1e-6, 1), (1, 1), (0.7, 0.1)]))
def test_every_output_matches_even_on_the_tightest_budget(decoder, seed, slack, sampling):
    moves, accepting = random_automaton(seed, states=12, tokens=12)
    moves[:, MASK], accepting[:9] = -1, False
    moves = moves.where(torch.rand(moves.shape, generator=seeded(seed + 1)) < 0.3, -1)
    constraint = Constraint(moves, accepting, END)
    assume((fewest := int(constraint.distance[0])) < 20)
    model = Runner(random_network(), 4 if decoder == "aligned" else None)
    decoder, sampler = Diffusion() if decoder == "aligned" else decoder, Sampler(*sampling, seed, MASK)
    for row in decode(model, decoder, [[1], [2, 3, 4]], fewest + slack, sampler, END, constraint):
        assert accepts(moves, accepting, row.tokens)


@pytest.mark.parametrize(
    "decoder", [each for each in DECODERS if not getattr(each, "rule", None)], ids=lambda each: type(each).__name__
)
def test_a_constraint_that_allows_everything_changes_nothing(decoder):
    anything = Constraint(torch.tensor([[0] * 11 + [-1]]), torch.tensor([True]), END)
    free, held = (
        decode(Runner(random_network()), decoder, [[1, 2]], 12, Sampler(mask_id=MASK), END, constraint)[0].tokens
        for constraint in (None, anything)
    )
    assert free == held


def test_a_short_budget_an_empty_language_and_an_unable_decoder_are_refused_before_any_pass():
    model = Scripted(lambda text, at, noisy: sure_of(0))
    three = torch.tensor([[1], [2], [3], [-1]]), torch.arange(4) == 3
    with pytest.raises(ValueError, match="has 3 tokens, but max_new_tokens is 2"):
        decode(model, Diffusion(), [[1]], 2, Sampler(mask_id=MASK), constraint=Constraint(*three))
    with pytest.raises(ValueError, match="no text matches"):
        decode(model, Diffusion(), [[1]], 9, Sampler(mask_id=MASK), constraint=Constraint(three[0], three[1] & False))
    for decoder in (Remasking(), SlidingWindow(Diffusion())):
        with pytest.raises(ValueError, match="cannot keep to a regex"):
            decode(model, decoder, [[1]], 9, Sampler(mask_id=MASK), constraint=Constraint(*three))
    assert model.calls == 0
