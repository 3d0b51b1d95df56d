"""Decoders that verify a tree of drafts in each pass. Their text is the AR mode's own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .base import LONGEST_BLOCK, Ability, Decoder, Lossless, Settings, Traits
from .checks import require_count, require_share
from .forest import Forest
from .loop import open_session, require_mask
from .pace import Costs, Pace, measured_costs
from .protocols import CachedModel, DraftingModel
from .record import Row
from .sampling import Sampler
from .trees import independent

CHILDREN = 8  # the most tokens that are tried at one position
LARGEST_TREE = 1024
USUAL_DRAFT_COST = 0.1


@dataclass(frozen=True, kw_only=True)
class PromptLookup(Lossless):
    """Drafts of any length, copied from the text or from a prediction, for as far as they are likely to pay.

    `token_cost` is the time that a further token adds to a pass of one, as a share of it. None measures it.
    """

    size: int = 64  # the most nodes in a tree
    token_cost: float | None = None
    takes_predictions = True

    def __post_init__(self) -> None:
        require_count("size", self.size, largest=LARGEST_TREE)
        if self.token_cost is not None:
            require_share("token_cost", self.token_cost)

    def forest(self, model: Any, session: Any, rows: list[Row], sampler: Sampler) -> Forest:
        drafter_cost = USUAL_DRAFT_COST if hasattr(model, "open_drafting") else 0.0
        costs = measured_costs(model) if self.token_cost is None else Costs(self.token_cost, drafter_cost)
        branches = hasattr(session, "forecast") or getattr(model, "reads_trees", False)
        forest = Forest(session, rows, sampler, Pace(costs, len(rows)), branches)
        forest.grow(self.size)
        return forest

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        forest = self.forest(model, open_session(model, rows, self.size), rows, sampler)
        while forest.open():
            forest.verify()
            forest.grow(self.size)
            yield


@dataclass(frozen=True, kw_only=True)
class DraftedTree(PromptLookup):
    """A drafter gives the chance of each path through a block. The likeliest paths join the copies."""

    needs = frozenset({Ability.NEXT_TOKEN, Ability.DRAFTER})

    def passes(self, model: DraftingModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = model.open_drafting(len(rows), max(len(row.prompt) + row.budget for row in rows) + self.size)
        forest = self.forest(model, session, rows, sampler)
        while forest.open():
            forest.verify()
            drafting = forest.pace.may_draft()
            for b, grower in forest.open():
                session.remember(b, grower.start, grower.columns)
                if drafting:
                    grower.forecast = session.forecast(b, grower.text, CHILDREN, forest.pace.worth_extending)
                    grower.forecast_saw_copy = True
            forest.grow(self.size)
            yield


@dataclass(frozen=True, kw_only=True)
class DraftTree(PromptLookup):
    """The same from a joint model's own diffusion mode, which takes every other pass."""

    draft_length: int = 8
    needs = frozenset({Ability.NEXT_TOKEN, Ability.MASKS})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("draft_length", self.draft_length, largest=LONGEST_BLOCK)

    def usual_settings(self, traits: Traits) -> Settings:
        return {"draft_length": traits.draft_length}

    def fitted_to(self, traits: Traits) -> Decoder:
        """A model that has a drafter leaves the drafts to that."""
        return DraftedTree(size=self.size, token_cost=self.token_cost) if Ability.DRAFTER in traits.abilities else self

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        forest = self.forest(model, open_session(model, rows, self.size + self.draft_length), rows, sampler)
        while forest.open():
            if forest.pace.may_draft():
                self.draft(forest, sampler)
                forest.grow(self.size)
                yield
            if forest.open():
                forest.verify()
                forest.grow(self.size)
                yield

    def draft(self, forest: Forest, sampler: Sampler) -> None:
        """One pass over the tentative tokens and a block of masks, whose first position the AR mode settles."""
        forest.grow(0)
        logits = sampler.without_mask(forest.verify((require_mask(sampler),) * self.draft_length))[:, 1:]
        chances, tokens = logits.softmax(-1, dtype=torch.float32).topk(min(CHILDREN, logits.shape[-1]))
        for b, grower in forest.open():
            positions = zip(tokens[b].tolist(), chances[b].tolist(), strict=True)
            grower.forecast = independent([dict(zip(*each, strict=True)) for each in positions])
