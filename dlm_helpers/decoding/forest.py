"""A batch's draft trees, verified in one pass.

Only the trunk of a tree is cached where it belongs. So what the model chooses on a side branch is tentative: it leads
the next trunk, and is chosen again there with the same random number. Every final token then comes from the very logits
that plain decoding computes, and no cache is ever rearranged.
"""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from .controls import steer
from .copying import Prediction, copy_from_text
from .pace import Pace
from .protocols import Grammar
from .record import Row
from .sampling import Sampler
from .trees import ROOT, Forecast, Path, Tree, grow, independent, walk

NO_FORECAST = independent([])
SURE_COPY = 0.85  # a drafter that has seen a less likely copy judges it better than its match's length does


def within(grammar: Grammar, answer: list[int], chances: dict[int, float]) -> dict[int, float]:
    """The drafts that may follow `answer`. A forced token is certain, and a refused one is never tried."""
    if (forced := grammar.forced(answer)) is not None:
        return {forced: 1.0}
    return {token: chance for token, chance in chances.items() if grammar.admits([*answer, token])}


class Grower:
    """One row's tree, and what it is grown from."""

    def __init__(self, row: Row, sampler: Sampler) -> None:
        self.row = row
        self.sampler = sampler
        self.uniforms = [] if sampler.greedy else sampler.uniform(torch.empty(row.budget)).tolist()  # by position
        self.prediction = Prediction(row.prediction)
        self.tentative: list[int] = []
        self.forecast: Forecast = NO_FORECAST  # of what follows `text`
        self.forecast_saw_copy = False
        self.tree = Tree([], [])
        self.promised = 0.0  # the number of its nodes that should be accepted
        # Of the latest pass:
        self.start = 0
        self.columns: list[int] = []  # those of its tokens that were accepted, from position `start` on
        self.text: list[int] = []  # as far as it chose
        self.unread: Path = ()  # the tokens that a grammar then forced

    def grow(self, size: int, floor: float, branches: bool) -> None:
        row = self.row
        answer = row.tokens + self.tentative
        depth = 0 if row.is_end(answer[-1] if answer else None) else min(size, row.budget - len(answer) - 1)
        copies = [copy_from_text(row.prompt + answer, depth), self.prediction.copy(answer, depth)] if depth > 0 else []

        def children(path: Path) -> dict[int, float]:
            at = len(path)
            chances = dict(self.forecast(self.unread + path)) if at < depth else {}
            judged = self.forecast_saw_copy and chances and copies[0].chance(at) < SURE_COPY
            for copy in copies[1:] if judged else copies:
                if at < len(copy.tokens) and tuple(copy.tokens[:at]) == path:
                    chances[copy.tokens[at]] = max(chances.get(copy.tokens[at], 0), copy.chance(at))
            if row.grammar and at < depth:
                chances = within(row.grammar, [*answer, *path], chances)
            ranked = sorted(chances, key=chances.__getitem__, reverse=True)[: None if branches else 1]
            return {token: chances[token] for token in ranked if not row.is_end(token)}

        lead = tuple(self.tentative[: row.room - 1])
        lead = lead[:-1] if lead and row.is_end(lead[-1]) else lead
        chances = grow(children, size - len(lead), floor) if size > len(lead) else {}
        self.tree = Tree.of([lead[:end] for end in range(1, len(lead) + 1)] + [lead + path for path in chances])
        self.promised = sum(chances.values())

    def settle(self, logits: Tensor) -> int:
        """From the logits (1 + nodes, V) of the text's last token and the tree. Returns the new nodes accepted."""
        row = self.row

        def choose(node: int, draft: list[int]) -> int:
            own = logits[node - ROOT].clone()
            steer(own, row, draft)
            return int(self.sampler.sample(own, self.uniforms[len(row.tokens) + len(draft)] if self.uniforms else None))

        chosen, nodes = walk(self.tree, choose)
        on_trunk = sum(node < len(self.tree.trunk) for node in nodes)
        accepted = max(len(nodes) - len(self.tentative), 0)
        read = len(row.uncached())
        self.start = row.cached
        self.columns = [*range(read), *(read + node for node in nodes)]
        self.text = row.prompt + row.tokens + chosen

        row.logits = logits if row.logprobs is not None else None
        row.advance(chosen[: on_trunk + 1], cached=on_trunk)
        final = len(row.prompt) + len(row.tokens)
        self.tentative = self.text[final:]
        self.unread = tuple((row.prompt + row.tokens)[len(self.text) :])
        self.forecast = NO_FORECAST
        return accepted


class Forest:
    def __init__(self, session: Any, rows: list[Row], sampler: Sampler, pace: Pace, branches: bool) -> None:
        """Without `branches`, each tree is a chain."""
        self.session = session
        self.growers = [Grower(row, sampler) for row in rows]
        self.pace = pace
        self.branches = branches

    def open(self) -> list[tuple[int, Grower]]:
        return [(b, grower) for b, grower in enumerate(self.growers) if not grower.row.finish_reason]

    def grow(self, size: int) -> None:
        """The new trunks are recorded as the latest pass's drafts."""
        for _, grower in self.open():
            grower.grow(size, self.pace.floor, self.branches)
            if drafts := grower.row.drafts:
                drafts[-1] = drafts[-1]._replace(pending=tuple(grower.tree.trunk), unverified=True)

    def verify(self, masks: tuple[int, ...] = ()) -> Tensor:
        """One pass. Returns the logits of any `masks`, which may follow only chains."""
        active = self.open()
        tokens: list[list[int]] = [[] for _ in self.growers]
        for b, grower in active:
            tokens[b] = [*grower.row.uncached(), *grower.tree.tokens, *masks]
        widest = max(len(grower.tree.tokens) for _, grower in active)
        branched = any(grower.tree.trunk != grower.tree.tokens for _, grower in active)
        shape = {"parents": [grower.tree.parents for grower in self.growers]} if branched else {}
        starts = [grower.row.cached for grower in self.growers]
        logits: Tensor = self.session(tokens, starts, len(masks), 1 + widest + len(masks), **shape)

        promised = fmean(grower.promised for _, grower in active)
        accepted = fmean(
            grower.settle(logits[b, widest - len(grower.tree.tokens) : widest + 1]) for b, grower in active
        )
        self.pace.record(widest + len(masks), promised, accepted)
        return logits[:, widest + 1 :]
