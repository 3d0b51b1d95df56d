"""Draft trees: their growth, their pass, and the text that they give."""

import itertools
import math

import pytest
import torch
from helpers import Scripted, random_network, sure_of
from hypothesis import given
from hypothesis import strategies as st

from dlm_helpers.decoding import Autoregressive, DraftTree, PromptLookup, Sampler, decode
from dlm_helpers.decoding.branching import NgramTree
from dlm_helpers.decoding.constraints import Constraint, WithinBudget
from dlm_helpers.decoding.costs import CostModel, Costs, measured_costs
from dlm_helpers.decoding.forest import SURE_COPY, TreeProposer
from dlm_helpers.decoding.loop import run_passes
from dlm_helpers.decoding.ngrams import Prediction, copy_from_text, token_string
from dlm_helpers.decoding.record import Row
from dlm_helpers.decoding.trees import Tree, grow, independent, walk
from dlm_helpers.transformer import GraphRunner, Runner
from dlm_helpers.transformer.fast.int8.runner import Int8Runner
from dlm_helpers.transformer.session import Shifted

MASK = 11
RUNNERS = {
    "eager": Runner,
    "int8": Int8Runner,
    "shifted": lambda network: Shifted(Runner(network)),
    "chains only": lambda network: GraphRunner(network, capture=lambda function: function),
}
PROMPTS = [[1], [2, 3, 2, 3, 2], [4, 5, 6, 7, 8, 9, 4]]
TREE = DraftTree(draft_length=4, size=24, token_cost=0.0)
NGRAMS = NgramTree(token_cost=0.05, table={(token,): token + 1 for token in range(9)})


@given(st.lists(st.lists(st.floats(0.01, 0.33), min_size=3, max_size=3), min_size=1, max_size=3), st.integers(1, 20))
def test_the_tree_holds_the_likeliest_paths_with_its_trunk_first(marginals, size):
    chances = grow(lambda path: dict(enumerate(marginals[len(path)])) if len(path) < len(marginals) else {}, size)
    every = [
        math.prod(row[token] for row, token in zip(marginals, path, strict=False))
        for depth in range(1, len(marginals) + 1)
        for path in itertools.product(range(3), repeat=depth)
    ]
    assert list(chances.values()) == pytest.approx(sorted(every, reverse=True)[:size])
    tree = Tree.of(list(chances))
    assert len(tree.tokens) == len(chances) and all(parent < node for node, parent in enumerate(tree.parents))
    assert [row[token] for row, token in zip(marginals, tree.trunk, strict=False)] == [
        max(row) for row in marginals[: len(tree.trunk)]
    ]


def test_a_walk_may_take_the_second_branch_at_any_depth():
    tree = Tree.of([(1,), (1, 2), (1, 3), (4,), (1, 3, 5)])
    assert (tree.tokens, tree.parents, tree.trunk) == ([1, 2, 3, 4, 5], [-1, 0, 0, -1, 2], [1, 2])
    assert walk(tree, lambda node, tokens: [1, 3, 5, 9][len(tokens)]) == ([1, 3, 5, 9], [0, 2, 4])
    assert walk(tree, lambda node, tokens: 2) == ([2], [])


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("kind", "error"), [("eager", 1e-4), ("shifted", 1e-4), ("int8", 0.05)])
def test_each_node_gets_the_logits_of_its_own_path(kind, error, rows):
    runner = RUNNERS[kind](random_network())
    trees = [[(1,), (1, 2), (1, 3), (4,), (1, 3, 5)], [(6,), (7,), (7, 8)]][:rows]
    texts = [[9, 8, 7], [5, 4, 3, 2]][:rows]
    session = runner.open(rows, 16)
    session([text[:2] for text in texts], [0] * rows)
    nodes = [Tree.of(paths) for paths in trees]
    tokens = [text[2:] + tree.tokens for text, tree in zip(texts, nodes, strict=True)]
    logits = session(tokens, [2] * rows, 0, 6, parents=[tree.parents for tree in nodes])
    for b, (text, paths) in enumerate(zip(texts, trees, strict=True)):
        expected = torch.cat([runner.open(1, 16)([[*text, *path]], [0])[0] for path in [(), *paths]])
        torch.testing.assert_close(logits[b, -len(expected) :], expected, atol=error, rtol=0)


@pytest.mark.parametrize("kind", RUNNERS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_trees_write_the_ar_text_even_for_a_seed(kind, temperature):
    runner = RUNNERS[kind](random_network(scale=2.0))

    def texts(decoder, prompts, budget):
        rows = decode(runner, decoder, prompts, budget, Sampler(temperature, seed=3, mask_id=MASK), end_id=0)
        return [(row.tokens, row.finish_reason) for row in rows]

    for decoder, budget in itertools.product((TREE, PromptLookup(token_cost=0.0), DraftTree(), NGRAMS), (1, 2, 33)):
        assert [texts(decoder, [each], budget) for each in PROMPTS] == [
            texts(Autoregressive(), [each], budget) for each in PROMPTS
        ]
        if not temperature:
            assert texts(decoder, PROMPTS, budget) == texts(Autoregressive(), PROMPTS, budget)


class OnAGrid(Sampler):
    """Its random numbers are given."""

    def __init__(self, numbers):
        super().__init__(1.0, mask_id=3)
        self.numbers = numbers

    def uniform(self, like):
        return torch.tensor(self.numbers, dtype=torch.float64)


def test_by_enumeration_sampled_text_has_the_ar_distribution():
    """A text is written for just those random numbers that lie in its own box, whose volume is its probability."""
    network = random_network(vocab_size=4, scale=1.0)
    total = 0.0
    saved = 0
    for text in itertools.product(range(3), repeat=4):
        p = network(torch.tensor([[1, *text[:-1]]]))[0, :, :3].double().softmax(-1)
        highs = p.cumsum(-1)[range(4), text]
        widths = p[range(4), text]
        total += widths.prod()
        for share in (0.001, 0.999):
            (row,) = decode(Runner(network), TREE, [[1]], 4, OnAGrid((1 - highs + share * widths).tolist()))
            assert tuple(row.tokens) == text
            saved += 4 - row.passes
    assert total == pytest.approx(1) and saved > 81


def test_side_branches_save_passes_over_a_chain():
    network = random_network(scale=1.0)
    tree, chain = (
        sum(row.passes for row in decode(RUNNERS[kind](network), TREE, PROMPTS, 30, Sampler(1, seed=0, mask_id=MASK)))
        for kind in ("eager", "chains only")
    )
    assert tree < 0.9 * chain


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_a_copy_comes_from_the_latest_longest_match(text):
    ends = [
        (size, at) for size in range(1, 31) for at in range(size, len(text)) if text[at - size : at] == text[-size:]
    ]
    size, at = max(ends, default=(0, len(text)))
    assert copy_from_text(token_string(text), 5) == ((text[at:] * 5)[:5], size)


def test_a_prediction_resumes_at_the_nearest_place_after_a_change():
    prediction = Prediction([1, 9, 2, 3, 4, 5, 6, 7, 9, 8, 9, 10])
    assert prediction.copy([], 2).tokens == [1, 9]
    prediction.copy([1, 9, 2, 3, 4, 5, 6, 70], 2)
    assert prediction.copy([1, 9, 2, 3, 4, 5, 6, 70, 9], 2).tokens == [8, 9]


@pytest.mark.parametrize("change", [[199], [198, 199, 197], []], ids=["replaced", "inserted", "deleted"])
def test_an_edit_costs_a_few_passes(change):
    old = list(range(1, 151))
    new = [*old[:70], *change, *old[71:], 0]
    model = Scripted(lambda text, at, noisy: sure_of(new[min(at - 1, len(new) - 1)], vocab_size=200))
    row = Row([190], 160, 0, prediction=old)
    list(run_passes(model, PromptLookup(token_cost=0.02), [row], Sampler()))
    assert row.tokens == new[:-1] and row.passes <= 6 + len(change)


def test_drafts_that_never_pay_are_given_up_and_tried_again():
    model = Scripted(lambda text, at, noisy: sure_of(0 if noisy else at, vocab_size=400))
    (row,) = decode(model, DraftTree(token_cost=0.2), [[0]], 300, Sampler(mask_id=399))
    drafted = [at for at, draft in enumerate(row.drafts) if draft.pending]
    assert row.tokens == list(range(1, 301)) and 3 < len(drafted) < 30


def test_dearer_tokens_and_larger_batches_raise_the_floor():
    floors = [CostModel(Costs(token, 0.0), rows).min_accept_prob for token, rows in ((0.02, 1), (0.1, 1), (0.1, 8))]
    assert floors == sorted(set(floors))


def test_costs_are_measured_once(monkeypatch):
    model = Scripted(lambda text, at, noisy: sure_of(0))
    seconds = iter([0.010, 0.018])
    monkeypatch.setattr("dlm_helpers.decoding.costs.least_seconds", lambda job: next(seconds))
    assert measured_costs(model) == measured_costs(model) == pytest.approx((0.05, 0.0))


def test_a_tree_drafts_what_a_grammar_forces_and_nothing_that_it_refuses():
    moves = torch.full((4, 12), -1)
    moves[0, [1, 2]] = 1
    moves[1, 3] = 2
    moves[2, [4, 5]] = 3
    grammar = WithinBudget(Constraint(moves, torch.tensor([False, False, False, True]), end_id=0), 8)
    proposer = TreeProposer([Row([9], 8, 0, grammar=grammar)], CostModel(Costs(0.1, 0.0), 1), 8, branches=True)
    proposer.forecast = lambda b: independent([{7: 0.6, 1: 0.4}, {8: 1.0}, {6: 0.5, 5: 0.5}])
    assert proposer.tree(0, 8).tokens == [1, 3, 5]


@pytest.mark.parametrize(("repeated", "saw_copy", "first"), [(2, False, 3), (2, True, 99), (20, True, 21)])
def test_a_drafter_overrules_only_a_short_copy_that_it_has_seen(repeated, saw_copy, first):
    proposer = TreeProposer(
        [Row([*range(1, 30), *range(1, repeated + 1)], 8, 0)], CostModel(Costs(0.0, 0.0), 1), 1, True
    )
    proposer.forecast = lambda b: independent([{99: 0.3}])
    proposer.sure_copy = SURE_COPY if saw_copy else 0.0
    assert proposer.tree(0, 1).tokens == [first]


def test_ngrams_in_a_tree_draft_from_their_table():
    model = Scripted(lambda text, at, noisy: sure_of(at, vocab_size=20))
    with_table, without = (
        decode(model, each, [[0]], 9, Sampler())[0] for each in (NGRAMS, PromptLookup(token_cost=0.05))
    )
    assert with_table.tokens == without.tokens == list(range(1, 10))
    assert (with_table.passes, without.passes) == (1, 9)
