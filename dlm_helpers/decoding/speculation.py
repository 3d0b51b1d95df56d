"""The one draft-and-verify loop: propose, run one pass, verify, advance, observe.

Every token is the model's own choice, so a proposer changes the speed and never the text.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .loop import feed, has_logit_processors, open_rows, process_logits, require_mask
from .record import Row
from .sampling import Sampler
from .trees import ROOT, Tree, walk


def verify_greedy(drafts: list[list[int]], choices: list[list[int]]) -> list[list[int]]:
    """Keep the model's own choices up to and including the first that differs from the draft."""
    kept = []
    for draft, chosen in zip(drafts, choices, strict=True):
        agreed = 0
        while agreed < len(draft) and draft[agreed] == chosen[agreed]:
            agreed += 1
        kept.append(chosen[: agreed + 1])
    return kept


def verify_sampled(drafts: Tensor, p: Tensor, q: Tensor, sampler: Sampler) -> list[list[int]]:
    """Accept each token with probability min(1, p/q); replace the first rejected one by a draw from max(p - q, 0).

    `drafts` (B, K) were drawn from `q` (B, K, V). The result has the distribution of `p` (B, K + 1, V).
    """
    p_draft = p.gather(-1, drafts[..., None]).squeeze(-1)
    q_draft = q.gather(-1, drafts[..., None]).squeeze(-1)
    agreed = (sampler.uniform(drafts) * q_draft < p_draft).cumprod(1).sum(1)
    rows = torch.arange(len(drafts), device=p.device)
    q = F.pad(q, (0, 0, 0, 1))  # after a draft accepted whole, draw from p itself
    last = sampler.draw((p[rows, agreed] - q[rows, agreed]).clamp_min(0))
    return [
        [*draft[:n], token] for draft, n, token in zip(drafts.tolist(), agreed.tolist(), last.tolist(), strict=True)
    ]


class Proposal(NamedTuple):
    """Holds what one row's next pass reads after its final tokens. A batch's rows are all chains or all trees."""

    tokens: list[int]
    parents: list[int] | None = None  # of a tree's nodes. None is a chain
    q: Tensor | None = None  # (tokens, V): the distributions that a chain was drawn from, or None if not sampled
    masks: int = 0  # to append to a chain, for a draft of what follows. It is the same for all rows


class Acceptance(NamedTuple):
    """Records how much of one row's proposal a pass accepted."""

    chosen: list[int]  # the model's own tokens: those that it accepted, and one more
    start: int  # the position of the first token that the pass read
    columns: list[int]  # the places in the pass of the tokens that it read and accepted


class Result(NamedTuple):
    acceptances: dict[int, Acceptance]  # by row
    mask_logits: Tensor  # (B, masks, V)


class Proposer(Protocol):
    def propose(self, rows: list[Row]) -> list[Proposal]:
        """Return a proposal for each row, finished or not."""

    def observe(self, result: Result) -> None:
        """Take note of a pass's result, after the rows have been advanced."""


def verify_chains(logits: Tensor, proposals: dict[int, Proposal], sampler: Sampler) -> dict[int, list[int]]:
    """Return each row's accepted tokens and one more. Its logits (B, N, V) end with those after its chain."""
    if all(each.q is None for each in proposals.values()):
        choices = sampler.sample(logits).tolist()
        own = [choices[b][-1 - len(each.tokens) :] for b, each in proposals.items()]
        return dict(zip(proposals, verify_greedy([each.tokens for each in proposals.values()], own), strict=True))
    p = sampler.probabilities(logits)
    chosen: dict[int, list[int]] = {}
    for length in sorted({len(each.tokens) for each in proposals.values()}):
        alike = {b: each for b, each in proposals.items() if len(each.tokens) == length}
        drafts = torch.tensor([each.tokens for each in alike.values()], dtype=torch.long, device=p.device)
        q = torch.stack([p[0, :0] if each.q is None else each.q for each in alike.values()])
        chosen.update(zip(alike, verify_sampled(drafts, p[list(alike), -1 - length :], q, sampler), strict=True))
    return chosen


def chain_pass(session: Any, rows: list[Row], proposals: list[Proposal], sampler: Sampler) -> Result:
    active = {b: proposals[b] for b, _ in open_rows(rows)}
    count = proposals[0].masks
    masks = [require_mask(sampler)] * count if count else []
    checked = 1 + max(len(each.tokens) for each in active.values())
    logits = feed(session, rows, [each.tokens + masks for each in proposals], noisy=count, keep=checked + count)
    causal, mask_logits = logits.split_with_sizes([checked, count], 1)
    acceptances = {}
    for b, chosen in verify_chains(causal, active, sampler).items():
        row = rows[b]
        start = row.cached
        row.advance(chosen, cached=len(chosen) - 1)
        acceptances[b] = Acceptance(chosen, start, list(range(row.cached - start)))
    return Result(acceptances, mask_logits)


def accept_tree(row: Row, tree: Tree, logits: Tensor, sampler: Sampler, uniforms: Sequence[float]) -> Acceptance:
    """Walk down the tree by the logits (1 + nodes, V) of the text's last token and the nodes, and advance the row.

    Only the trunk is cached where it belongs. So what the model chooses on a side branch is tentative: it leads the
    next trunk, and is chosen again there with the same random number, one of `uniforms` for each position. Every final
    token then comes from the very logits that plain decoding computes, and no cache is ever rearranged.
    """
    greedy = sampler.sample(logits).tolist() if sampler.greedy and not has_logit_processors(row) else None

    def choose(node: int, draft: list[int]) -> int:
        if greedy:
            return greedy[node - ROOT]
        own = logits[node - ROOT].clone()
        process_logits(own, row, draft)
        return int(sampler.sample(own, uniforms[len(row.tokens) + len(draft)] if uniforms else None))

    chosen, nodes = walk(tree, choose)
    trunk = len(tree.trunk)
    on_trunk = sum(node < trunk for node in nodes)
    read = len(row.uncached())
    acceptance = Acceptance(chosen, row.cached, [*range(read), *(read + node for node in nodes)])
    row.logits = logits if row.logprobs is not None else None
    row.advance(chosen[: on_trunk + 1], cached=on_trunk)
    return acceptance


def tree_pass(session: Any, rows: list[Row], proposals: list[Proposal], sampler: Sampler, uniforms: Any) -> Result:
    trees = [Tree(each.tokens, each.parents or []) for each in proposals]
    active = open_rows(rows)
    count = proposals[0].masks
    masks = [require_mask(sampler)] * count if count else []
    tokens = [
        [] if row.finish_reason else [*row.uncached(), *tree.tokens, *masks]
        for row, tree in zip(rows, trees, strict=True)
    ]
    widest = max(len(trees[b].tokens) for b, _ in active)
    branched = any(trees[b].trunk != trees[b].tokens for b, _ in active)
    shape = {"parents": [tree.parents for tree in trees]} if branched else {}
    logits = session(tokens, [row.cached for row in rows], count, 1 + widest + count, **shape)
    acceptances = {
        b: accept_tree(row, trees[b], logits[b, widest - len(trees[b].tokens) : widest + 1], sampler, uniforms(b))
        for b, row in active
    }
    return Result(acceptances, logits[:, widest + 1 :])


def draft_and_verify(session: Any, proposer: Proposer, rows: list[Row], sampler: Sampler) -> Iterator[None]:
    """Advance the rows until all are finished, and yield after every pass of the model."""

    @cache
    def uniforms(b: int) -> list[float]:
        return [] if sampler.greedy else sampler.uniform(torch.empty(rows[b].budget)).tolist()

    proposals = proposer.propose(rows)
    while open_rows(rows):
        if proposals[0].parents is None:
            result = chain_pass(session, rows, proposals, sampler)
        else:
            result = tree_pass(session, rows, proposals, sampler, uniforms)
        if active := open_rows(rows):
            proposer.observe(result)
            proposals = proposer.propose(rows)
            for b, row in active:
                tokens, parents, *_ = proposals[b]
                row.show_draft(tokens if parents is None else Tree(tokens, parents).trunk)
        yield
