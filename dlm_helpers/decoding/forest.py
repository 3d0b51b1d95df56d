"""Proposers of trees, which join copies with a forecast from n-grams, the model's masks or a drafter."""

import math
from statistics import fmean
from typing import Any

import torch

from .costs import CostModel
from .ngrams import NgramDrafter, Prediction, copy_from_text, token_string
from .proposers import DrafterForecasts
from .protocols import DraftPlan, Grammar
from .record import Row
from .sampling import Sampler
from .speculation import Proposal, Result
from .trees import NO_FORECAST, Forecast, Path, Tree, grow, independent

CHILDREN = 8  # the most tokens that are tried at one position
SURE_COPY = 0.85  # below this probability, a drafter judges a copy better than the length of its match does


def allowed_drafts(grammar: Grammar, answer: list[int], chances: dict[int, float]) -> dict[int, float]:
    """Return the drafted tokens that the grammar allows after `answer`. A forced token gets probability 1."""
    if (forced := grammar.forced(answer)) is not None:
        return {forced: 1.0}
    return {token: chance for token, chance in chances.items() if grammar.admits([*answer, token])}


class TreeProposer:
    """Proposes a tree of copies, with as many nodes as are likely to save time. A subclass adds a `forecast`."""

    sure_copy = 0.0  # a copy from the text that is less likely than this is left to the forecast
    depth_beside_copy = math.inf  # from this depth on, a confident copy is followed without the forecast

    def __init__(self, rows: list[Row], costs: CostModel, size: int, branches: bool) -> None:
        """Allow up to `size` nodes in a tree, which is a chain unless `branches` is true."""
        self.rows = rows
        self.costs = costs
        self.size = size
        self.branches = branches
        self.predictions = [Prediction(row.prediction) for row in rows]
        self.tentative: list[list[int]] = [[] for _ in rows]  # what the model chose on a side branch
        self.expected = [0.0] * len(rows)  # how many nodes of each tree should be accepted
        self.width = 0  # of the latest pass, beyond one token

    def forecast(self, b: int) -> Forecast:
        """Forecast what follows a row's final and tentative tokens."""
        return NO_FORECAST

    def tree(self, b: int, size: int) -> Tree:
        row = self.rows[b]
        answer = row.tokens + self.tentative[b]
        depth = 0 if row.is_end(answer[-1] if answer else None) else min(size, row.budget - len(answer) - 1)
        lead = tuple(self.tentative[b][: row.room - 1])
        lead = lead[:-1] if lead and row.is_end(lead[-1]) else lead
        chances = {}
        if depth > 0 and size > len(lead):
            chances = grow(self.children(b, answer, depth), size - len(lead), self.costs.min_accept_prob)
        self.expected[b] = sum(chances.values())
        return Tree.of([lead[:end] for end in range(1, len(lead) + 1)] + [lead + path for path in chances])

    def children(self, b: int, answer: list[int], depth: int) -> Forecast:
        """Join the forecast with the copies from the text and from any prediction, within any grammar."""
        row = self.rows[b]
        forecast = self.forecast(b)
        own = copy_from_text(token_string(row.prompt + answer), depth)
        predicted = self.predictions[b].copy(answer, depth)

        def children(path: Path) -> dict[int, float]:
            if (at := len(path)) >= depth:
                return {}
            copies = [each for each in (own, predicted) if at < len(each.tokens) and tuple(each.tokens[:at]) == path]
            copying = at >= self.depth_beside_copy and any(each.chance(at) >= self.sure_copy for each in copies)
            chances = {} if copying else dict(forecast(path))
            if chances and own.chance(at) < self.sure_copy:
                copies = [each for each in copies if each is not own]
            for copy in copies:
                chances[copy.tokens[at]] = max(chances.get(copy.tokens[at], 0), copy.chance(at))
            if row.grammar:
                chances = allowed_drafts(row.grammar, [*answer, *path], chances)
            ranked = sorted(chances, key=chances.__getitem__, reverse=True)[: None if self.branches else 1]
            return {token: chances[token] for token in ranked if not row.is_end(token)}

        return children

    def proposals(self, size: int, masks: int = 0) -> list[Proposal]:
        trees = [Tree([], []) if row.finish_reason else self.tree(b, size) for b, row in enumerate(self.rows)]
        self.width = masks + max(len(tree.tokens) for tree in trees)
        return [Proposal(*tree, masks=masks) for tree in trees]

    def propose(self, rows: list[Row]) -> list[Proposal]:
        return self.proposals(self.size)

    def observe(self, result: Result) -> None:
        accepted = []
        for b, (chosen, start, columns) in result.acceptances.items():
            row = self.rows[b]
            accepted.append(max(len(chosen) - 1 - len(self.tentative[b]), 0))
            beyond = start + len(columns) + 1 - len(row.prompt) - len(row.tokens)
            self.tentative[b] = chosen[-beyond:] if beyond > 0 else []
        self.costs.record(self.width, fmean(self.expected[b] for b in result.acceptances), fmean(accepted))


class NgramTreeProposer(TreeProposer):
    """Adds the guesses of n-grams to the tree, all with the same probability `chance`."""

    def __init__(self, *tree: Any, drafters: list[NgramDrafter], chance: float) -> None:
        super().__init__(*tree)
        self.drafters = drafters
        self.chance = chance

    def forecast(self, b: int) -> Forecast:
        row = self.rows[b]
        text = [*row.prompt, *row.tokens, *self.tentative[b]]
        return lambda path: dict.fromkeys(self.drafters[b].draft([*text, *path], 1), self.chance)


class MaskTreeProposer(TreeProposer):
    """Adds the model's predictions for a block of masks to the tree. Every other pass is spent on the masks."""

    def __init__(self, *tree: Any, sampler: Sampler, length: int) -> None:
        super().__init__(*tree)
        self.sampler = sampler
        self.length = length
        self.forecasts: dict[int, Forecast] = {}

    def forecast(self, b: int) -> Forecast:
        return self.forecasts.get(b, NO_FORECAST)

    def propose(self, rows: list[Row]) -> list[Proposal]:
        if not self.forecasts and self.costs.may_draft():
            return self.proposals(0, self.length)  # the masks follow only the tentative tokens
        return self.proposals(self.size)

    def observe(self, result: Result) -> None:
        super().observe(result)
        self.forecasts = {}
        if result.mask_logits.shape[1]:
            logits = self.sampler.without_mask(result.mask_logits)[:, 1:]  # the AR mode chose the first mask's token
            chances, tokens = logits.softmax(-1, dtype=torch.float32).topk(min(CHILDREN, logits.shape[-1]))
            for b, (_, start, columns) in result.acceptances.items():
                row = self.rows[b]
                forced = max(len(row.prompt) + len(row.tokens) - (start + len(columns) + 1), 0)
                positions = zip(tokens[b, forced:].tolist(), chances[b, forced:].tolist(), strict=True)
                self.forecasts[b] = independent([dict(zip(*each, strict=True)) for each in positions])


class DrafterTreeProposer(TreeProposer):
    """Adds a drafter's likeliest paths. The drafter goes on for as long as the expected gain beats its cost."""

    def __init__(self, *tree: Any, forecasts: DrafterForecasts, plan: DraftPlan, block_size: int) -> None:
        super().__init__(*tree)
        self.forecasts = forecasts
        self.plan = plan
        self.depth_beside_copy = block_size
        self.gain = max(min(plan.block_size or block_size, block_size) / 3, 1)  # the tokens that a further pass adds
        self.sure_copy = math.inf if forecasts.whole_answers else SURE_COPY
        self.drafting = False

    def forecast(self, b: int) -> Forecast:
        if not self.drafting:
            return NO_FORECAST
        plan = self.plan._replace(
            min_prob_for_step=self.costs.min_prob_for_step, min_prob_for_pass=self.costs.min_prob_for_pass(self.gain)
        )
        return self.forecasts.forecast(b, plan)

    def propose(self, rows: list[Row]) -> list[Proposal]:
        self.drafting = bool(self.forecasts.answers) and self.costs.may_draft()
        before = sum(len(row.drafter_passes) for row in rows)
        proposals = self.proposals(self.size)
        self.costs.pay_for_drafts(max((sum(len(row.drafter_passes) for row in rows) - before) / len(rows) - 1, 0))
        return proposals

    def observe(self, result: Result) -> None:
        super().observe(result)
        self.forecasts.observe(result)
