"""From a drafter's passes to the probability of each token after any path of drafted tokens."""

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

MOST_STEPS = 16  # of the sequential head in one block, beyond the block's length. Its other nodes are leaves
UNLIKELY = 0.002  # a token under this probability is offered only if it is the likeliest


class Block:
    """What one pass gave: a state (1, K, W) for each position after the `token_string` text, and the pointer's keys."""

    def __init__(
        self,
        engine: Any,
        states: Tensor,
        keys: Tensor | None,
        shortlist: dict[int, int],
        sources: list[int],
        guesses: list[int],
        text: str,
    ) -> None:
        """`shortlist` gives each of its tokens' columns. The tokens that can only be copied get further columns."""
        self.engine = engine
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
            del self.tokens
        return summed

    @cached_property
    def tokens(self) -> list[int]:
        return list(self.columns)

    @cached_property
    def marginals(self) -> np.ndarray:
        """Each position's probabilities by itself, as one diffusion pass gives them."""
        return self.by_token(self.engine.probabilities(self.states, self.keys), self.guesses)

    def likeliest(self, p: np.ndarray, count: int) -> dict[int, float]:
        """Return up to `count` tokens with their probabilities, the likeliest first."""
        columns = np.flatnonzero(p >= min(UNLIKELY, p.max()))
        ranked = sorted(zip(p[columns].tolist(), columns.tolist(), strict=True), reverse=True)
        return {self.tokens[column]: chance for chance, column in ranked[:count]}

    def step(self, path: Path, before: Tensor | None) -> tuple[Tensor, np.ndarray]:
        """Run the sequential head after `path`, from the state `before`. Return the new state and its probabilities."""
        self.steps += 1
        text = self.text + token_string(path)
        guess, matched = look_up(text, 1)
        own = self.states[:, len(path), None]
        known = torch.tensor([ord(text[-1]), *guess, matched], device=own.device)[:, None, None]
        state = self.engine.corrected(own, torch.zeros_like(own) if before is None else before, *known)
        return state, self.by_token(self.engine.probabilities(state, self.keys), guess)[0]


class Node(NamedTuple):
    """The end of a path."""

    chance: float  # that the whole path is accepted
    offered: dict[int, float]  # the likeliest tokens after it
    block: Block
    place: int  # of those tokens in the block
    state: Tensor | None = None  # the sequential head's


class Paths:
    """A `Forecast` of what follows `answer`. The drafter runs only when a path is asked for that needs it.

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
        return self.nodes[path].offered

    def new_pass(self, path: Path, chance: float) -> Node:
        block = self.denoise([*self.answer, *path], self.size)
        if self.config.sequential:
            state, p = block.step((), None)
            return Node(chance, block.likeliest(p, self.plan.children), block, 0, state)
        p = block.marginals
        if self.plan.show:
            tops = zip(p.argmax(1).tolist(), p.max(1).tolist(), strict=True)
            sure = [block.tokens[column] if top >= self.plan.confidence else self.mask_id for column, top in tops]
            self.plan.show([*self.answer, *path, block.tokens[p[0].argmax()], *sure[1:]])
        return Node(chance, block.likeliest(p[0], self.plan.children), block, 0)

    def after(self, path: Path) -> Node:
        """Extend the node before the last token of `path`. A token that was not offered was forced, or copied."""
        plan = self.plan
        parent = self.nodes[path[:-1]]
        block = parent.block
        place = parent.place + 1
        chance = parent.chance * parent.offered.get(path[-1], 0.0 if self.config.taps else 1.0)
        nothing = Node(chance, {}, block, self.size)
        may_pass = self.config.pointer and chance >= plan.min_prob_for_pass
        if place >= self.size:
            return self.new_pass(path, chance) if may_pass else nothing
        if self.config.sequential:
            if block.steps >= self.size + MOST_STEPS or chance < plan.min_prob_for_step:
                return nothing
            state, p = block.step(path[-place:], parent.state)
            return Node(chance, block.likeliest(p, plan.children), block, place, state)
        offered = block.likeliest(block.marginals[place], plan.children)
        on_course = path[-1] == next(iter(parent.offered))
        if may_pass and not (on_course and max(offered.values()) >= plan.confidence):
            return self.new_pass(path, chance)
        return Node(chance, offered, block, place) if on_course or self.config.taps else nothing
