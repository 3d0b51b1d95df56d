"""Constrained decoding of a block at a time, under a finite automaton (after DINGO).

A pass predicts its K positions independently, and a token that is allowed alone may clash with its neighbours. So the
block is chosen as a whole, by dynamic programming over positions and the automaton's S states.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from .sampling import Sampler

START = 0
NEVER = 2**40  # the distance of a state from which no match can be reached


def reduce_groups(values: Tensor, groups: Tensor, count: int, best: bool) -> Tensor:
    """Reduce log-weights (..., N) to (..., count): each group's maximum if `best`, and otherwise its log-sum-exp."""
    empty = values.new_full((*values.shape[:-1], count), -torch.inf)
    top = empty.scatter_reduce(-1, groups.expand_as(values), values, "amax")
    if best:
        return top
    top = top.nan_to_num(neginf=0.0)
    return top + torch.zeros_like(top).index_add_(-1, groups, (values - top[..., groups]).exp()).log()


class Constraint:
    """Constrains a text by a deterministic automaton over token ids, which starts in state 0.

    `moves` (S, V) gives the state after each token, or -1 where it is not allowed, and `accepting` (S,) says where a
    text may stop. The column of `end_id` is ignored: the end token is allowed in just those states.
    """

    def __init__(self, moves: Tensor, accepting: Tensor, end_id: int | None = None) -> None:
        (S, V) = moves.shape
        moves = moves.cpu().long()
        accepting = accepting.cpu()
        self.moves = torch.cat([moves.where(moves >= 0, S + 1), torch.full((1, V), S), torch.full((1, V), S + 1)])
        if end_id is not None:  # the added state S follows the end token, and S + 1 is the dead state
            self.moves[:S, end_id] = torch.where(accepting, S, S + 1)
        self._moves_from = cache(lambda state: self.moves[state].tolist())
        self._group_moves()
        self.distance = torch.where(torch.cat([accepting, torch.tensor([True, False])]), 0, NEVER)
        while True:  # the fewest tokens from each state to a whole match
            nearer = self.distance.scatter_reduce(0, self._source, self.distance[self._target] + 1, "amin")
            if nearer.equal(self.distance):
                break
            self.distance = nearer

    def _group_moves(self) -> None:
        """Merge the tokens between two states into one arc. Arcs with the same tokens share one class."""
        S, V = self.moves.shape
        state, token = (self.moves != S - 1).nonzero().T
        arcs, arc = (state * S + self.moves[state, token]).unique(return_inverse=True)
        codes = torch.randint(2**62, (V,), generator=torch.Generator().manual_seed(0))
        classes, self._class = torch.zeros_like(arcs).index_add(0, arc, codes[token]).unique(return_inverse=True)
        members = (self._class[arc] * V + token).unique()
        self._source = arcs // S
        self._target = arcs % S
        self._classes = len(classes)
        self._member_class = members // V
        self._member_token = members % V

    def state_after(self, tokens: Sequence[int], state: int = START) -> int:
        for token in tokens:
            state = self._moves_from(state)[token]
        return state

    def require_room(self, budget: int) -> None:
        if (fewest := int(self.distance[START])) >= NEVER:
            raise ValueError("no text matches this constraint")
        if fewest > budget:
            raise ValueError(f"the shortest text that matches has {fewest} tokens, but max_new_tokens is {budget}")

    def sweep(self, arcs: Tensor, first: Tensor, leaving: Tensor, reaching: Tensor, best: bool) -> Tensor:
        """Propagate the states' log-weights (S,) along the arcs (K, A), and return them at each step (K + 1, S)."""
        weights = [first]
        for position in arcs:
            weights.append(reduce_groups(weights[-1][leaving] + position, reaching, len(first), best))
        return torch.stack(weights)

    def choose(self, log_p: Tensor, state: int, spare: int, sampler: Sampler) -> tuple[list[int], Tensor]:
        """Return the likeliest block, or an exact sample, among those after which `spare` tokens can finish a match.

        `log_p` is (K, V). The second result is each token's log-weight (K, V) over those blocks.
        """
        best = sampler.greedy
        (S, V) = self.moves.shape
        arcs = reduce_groups(log_p[:, self._member_token], self._member_class, self._classes, best)[:, self._class]
        can_finish = (self.distance <= spare).double().log()
        ahead = self.sweep(arcs.flip(0), can_finish, self._target, self._source, best).flip(0)
        if ahead[0, state] == -torch.inf:
            raise ValueError("no text both matches the constraint and keeps the tokens that are given")
        behind = self.sweep(arcs, (torch.arange(S) == state).double().log(), self._source, self._target, best)
        through = reduce_groups(behind[:-1, self._source] + ahead[1:, self._target], self._class, self._classes, best)
        tokens = []
        for position, rest in zip(log_p, ahead[1:], strict=True):
            weights = position + rest[self.moves[state]]
            tokens.append(int(weights.argmax() if best else sampler.draw(weights.softmax(-1))))
            state = self.state_after(tokens[-1:], state)
        return tokens, log_p + reduce_groups(through[:, self._member_class], self._member_token, V, best)

    def complete(
        self, logits: Tensor, before: Sequence[int], block: list[int], spare: int, sampler: Sampler
    ) -> tuple[list[int], Tensor]:
        """Fill the masks of a block that follows `before`. Return it, and logits that reflect the constraint.

        Masks past the end of `logits` (K, V) may be anything.
        """
        V = self.moves.shape[1]
        state = self.state_after(before)
        own = sampler.without_mask(logits)[:, :V].cpu()
        if sampler.greedy and len(own) == len(block):
            free = [
                guess if token == sampler.mask_id else token
                for token, guess in zip(block, own.argmax(-1).tolist(), strict=True)
            ]
            if self.distance[self.state_after(free, state)] <= spare:  # the best of all blocks is allowed
                return free, logits
        log_p = torch.nn.functional.pad(sampler.log_weights(own), (0, 0, 0, len(block) - len(own)))
        given = torch.tensor(block)[:, None]
        log_p = log_p.where(
            torch.tensor([[token == sampler.mask_id] for token in block]), (torch.arange(V) == given).double().log()
        )
        tokens, weights = self.choose(log_p, state, spare, sampler)
        weights = (weights[: len(own)] - weights[: len(own)].amax(-1, keepdim=True)) * (sampler.temperature or 1)
        return tokens, torch.nn.functional.pad(weights, (0, logits.shape[1] - V), value=-torch.inf).to(logits)


class WithinBudget:
    """Presents a constraint as a `Grammar`, which allows only tokens that leave a match within the budget."""

    def __init__(self, constraint: Constraint, budget: int) -> None:
        self.constraint = constraint
        self.budget = budget

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        moves = self.constraint.moves
        if max(answer, default=0) >= moves.shape[1]:
            return None
        still_needed = self.constraint.distance[moves[self.constraint.state_after(answer)]]
        allowed = still_needed < self.budget - len(answer)
        return allowed if allowed.any() else None

    def admits(self, answer: Sequence[int]) -> bool:
        constraint = self.constraint
        if max(answer, default=0) >= constraint.moves.shape[1]:
            return False
        return bool(constraint.distance[constraint.state_after(answer)] <= self.budget - len(answer))

    def forced(self, answer: Sequence[int]) -> int | None:
        allowed = self.allowed(answer)
        return int(allowed.nonzero()) if allowed is not None and allowed.sum() == 1 else None
