"""Turns a drafter's passes into the probability of each token after any path of drafted tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..decoding.ngrams import token_string
from ..decoding.protocols import DraftPlan
from ..decoding.trees import Path
from .lookup import MASK, look_up
from .network import DrafterConfig

MAX_EXTRA_STEPS = 16  # of the sequential head in one block, beyond the block's length. Its other nodes are leaves
MIN_PROB = 0.002  # a token under this probability is a candidate only if it is the likeliest


class Block:
    """Holds one pass's result: a state (1, K, W) for each position after the text, and the pointer's keys."""

    def __init__(
        self,
        backend: Any,
        states: Tensor,
        keys: Tensor | None,
        shortlist: dict[int, int],
        sources: list[int],
        guesses: list[int],
        text: str,
    ) -> None:
        """Give each token a column: its own in `shortlist`, or a further one if it can only be copied."""
        self.backend = backend
        self.states = states
        self.keys = keys
        self.guesses = guesses
        self.text = text
        self.steps = 0
        self.listed = len(shortlist)
        self.columns = shortlist.copy()
        self.source_columns = np.array([self.column_of(token) for token in sources], int)

    def column_of(self, token: int) -> int:
        return self.columns.setdefault(token, len(self.columns))

    def by_token(self, p: np.ndarray, guesses: Sequence[int]) -> np.ndarray:
        """Add up the ways to write each token: (rows, S + 1 + C) -> (rows, columns)."""
        guessed = [self.column_of(guess) for guess in guesses]
        unmatched = self.column_of(MASK)
        summed = np.zeros((len(p), len(self.columns)), np.float32)
        summed[:, : self.listed] = p[:, : self.listed]
        summed[range(len(p)), guessed] += p[:, self.listed]
        np.add.at(summed.T, self.source_columns, p[:, self.listed + 1 :].T)
        summed[:, unmatched] = 0
        if len(self.tokens) < len(self.columns):
            del self.tokens  # it is cached, and a new guess has added a column
        return summed

    @cached_property
    def tokens(self) -> list[int]:
        return list(self.columns)

    @cached_property
    def marginals(self) -> np.ndarray:
        """Return each position's probabilities (K, columns) by itself, as one diffusion pass gives them."""
        return self.by_token(self.backend.probabilities(self.states, self.keys), self.guesses)

    def top_tokens(self, p: np.ndarray, count: int) -> dict[int, float]:
        """Return up to `count` tokens with their probabilities, the likeliest first."""
        columns = np.flatnonzero(p >= min(MIN_PROB, p.max()))
        ranked = sorted(zip(p[columns].tolist(), columns.tolist(), strict=True), reverse=True)
        return {self.tokens[column]: prob for prob, column in ranked[:count]}

    def step(self, path: Path, before: Tensor | None) -> tuple[Tensor, np.ndarray]:
        """Run the sequential head after `path`, from the state `before`. Return the new state and its probabilities."""
        self.steps += 1
        text = self.text + token_string(path)
        guess, matched = look_up(text, 1)
        own = self.states[:, len(path), None]
        known = torch.tensor([ord(text[-1]), *guess, matched], device=own.device)[:, None, None]
        state = self.backend.corrected(own, torch.zeros_like(own) if before is None else before, *known)
        return state, self.by_token(self.backend.probabilities(state, self.keys), guess)[0]


class Node(NamedTuple):
    """Holds what the drafter expects after one path."""

    prob: float  # the probability that the whole path is accepted
    candidates: dict[int, float]  # the likeliest tokens after it
    block: Block
    place: int  # of those tokens in the block
    state: Tensor | None = None  # the sequential head's


class DraftForecast:
    """Forecasts what follows `answer` and any path after it, running the drafter only when a path needs it.

    A block serves while a path keeps to its confident tokens. At the first unsure position, or at its end, a new pass
    starts from the path so far, if that is likely enough to be accepted.
    """

    def __init__(
        self,
        denoise: Callable[[Sequence[int], int], Block],
        config: DrafterConfig,
        answer: list[int],
        plan: DraftPlan,
        mask_id: int,
    ) -> None:
        self.denoise = denoise
        self.config = config
        self.answer = answer
        self.plan = plan
        self.mask_id = mask_id
        self.size = min(plan.block_size or config.block_size, config.block_size)
        self.nodes: dict[Path, Node] = {}

    def __call__(self, path: Path) -> dict[int, float]:
        if path not in self.nodes:
            known = next((end for end in range(len(path), 0, -1) if path[: end - 1] in self.nodes), 0)
            for end in range(known, len(path) + 1):
                self.nodes[path[:end]] = self.after(path[:end]) if end else self.new_pass((), 1.0)
        return self.nodes[path].candidates

    def new_pass(self, path: Path, prob: float) -> Node:
        block = self.denoise([*self.answer, *path], self.size)
        if self.config.sequential:
            state, p = block.step((), None)
            return Node(prob, block.top_tokens(p, self.plan.children), block, 0, state)
        p = block.marginals
        if self.plan.show:
            tops = zip(p.argmax(1).tolist(), p.max(1).tolist(), strict=True)
            sure = [block.tokens[column] if top >= self.plan.confidence else self.mask_id for column, top in tops]
            self.plan.show([*self.answer, *path, block.tokens[p[0].argmax()], *sure[1:]])
        return Node(prob, block.top_tokens(p[0], self.plan.children), block, 0)

    def after(self, path: Path) -> Node:
        """Extend the node before the last token of `path`. A token that was no candidate was forced, or copied."""
        plan = self.plan
        parent = self.nodes[path[:-1]]
        block = parent.block
        place = parent.place + 1
        prob = parent.prob * parent.candidates.get(path[-1], 0.0 if self.config.taps else 1.0)
        leaf = Node(prob, {}, block, self.size)
        may_pass = self.config.pointer and prob >= plan.min_prob_for_pass
        if place >= self.size:
            return self.new_pass(path, prob) if may_pass else leaf
        if self.config.sequential:
            if block.steps >= self.size + MAX_EXTRA_STEPS or prob < plan.min_prob_for_step:
                return leaf
            state, p = block.step(path[-place:], parent.state)
            return Node(prob, block.top_tokens(p, plan.children), block, place, state)
        candidates = block.top_tokens(block.marginals[place], plan.children)
        took_top = path[-1] == next(iter(parent.candidates))
        if may_pass and not (took_top and max(candidates.values()) >= plan.confidence):
            return self.new_pass(path, prob)
        return Node(prob, candidates, block, place) if took_top or self.config.taps else leaf
