"""Lossless decoders that verify a tree of drafted tokens in each pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .base import LONGEST_BLOCK, Ability, Decoder, Lossless, Settings, Traits
from .checks import require_count, require_share
from .costs import CostModel, Costs, measured_costs
from .forest import CHILDREN, DrafterTreeProposer, MaskTreeProposer, NgramTreeProposer, TreeProposer
from .loop import open_drafting, open_session
from .ngrams import NgramDrafter, NgramTable
from .proposers import DrafterForecasts
from .protocols import CachedModel, DraftingModel, DraftPlan
from .record import Row
from .sampling import Sampler
from .speculation import draft_and_verify

LARGEST_TREE = 1024
USUAL_DRAFT_COST = 0.1
NGRAM_CONTEXT = 6


@dataclass(frozen=True, kw_only=True)
class PromptLookup(Lossless):
    """Copies drafts from the text or from a prediction, for as far as they are likely to save time.

    `token_cost` is the time that each extra token adds to a pass, as a share of a one-token pass. None measures it.
    """

    size: int = 64  # the most nodes in a tree
    token_cost: float | None = None
    takes_predictions = True

    def __post_init__(self) -> None:
        require_count("size", self.size, largest=LARGEST_TREE)
        if self.token_cost is not None:
            require_share("token_cost", self.token_cost)

    def cost_model(self, model: Any, rows: list[Row], expected: int = 0) -> CostModel:
        drafter_cost = USUAL_DRAFT_COST if hasattr(model, "open_drafting") else 0.0
        costs = measured_costs(model) if self.token_cost is None else Costs(self.token_cost, drafter_cost)
        return CostModel(costs, len(rows), expected)

    def tree_arguments(self, model: Any, rows: list[Row]) -> tuple[list[Row], CostModel, int, bool]:
        """Return the arguments that every `TreeProposer` takes."""
        return rows, self.cost_model(model, rows), self.size, getattr(model, "reads_trees", False)

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows, self.size)
        return draft_and_verify(session, TreeProposer(*self.tree_arguments(model, rows)), rows, sampler)


@dataclass(frozen=True, kw_only=True)
class NgramTree(PromptLookup):
    """Adds the guesses of `NgramDrafting` to the tree, each with probability `chance`. It is a drafter's baseline."""

    chance: float = 0.8
    shortest_own: int = 3
    table: NgramTable | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("chance", self.chance)
        require_count("shortest_own", self.shortest_own)

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [{"chance": chance, "shortest_own": own} for chance in (0.55, 0.7, 0.85) for own in (2, 6)]

    def fitted_to(self, traits: Traits) -> Decoder:
        return replace(self, table=traits.ngrams) if self.table is None else self

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        drafters = [NgramDrafter(self.table or {}, NGRAM_CONTEXT, self.shortest_own) for _ in rows]
        proposer = NgramTreeProposer(*self.tree_arguments(model, rows), drafters=drafters, chance=self.chance)
        return draft_and_verify(open_session(model, rows, self.size), proposer, rows, sampler)


@dataclass(frozen=True, kw_only=True)
class DraftedTree(PromptLookup):
    """Adds a drafter's likeliest paths to the tree of copies.

    A position that is less sure than `confidence` waits for the drafter's next pass. With `block_size=1`, the drafter
    writes one token a pass, as an AR model would.
    """

    confidence: float = 0.8
    block_size: int | None = None  # None is the drafter's own
    needs = frozenset({Ability.NEXT_TOKEN, Ability.DRAFTER})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("confidence", self.confidence)
        if self.block_size is not None:
            require_count("block_size", self.block_size, largest=LONGEST_BLOCK)

    def passes(self, model: DraftingModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_drafting(model, rows, self.size)
        costs = self.cost_model(model, rows, model.drafter_block if model.whole_answers else 0)
        forecasts = DrafterForecasts(session, rows, model.whole_answers)
        plan = DraftPlan(CHILDREN, self.confidence, self.block_size)
        proposer = DrafterTreeProposer(
            rows, costs, self.size, session.reads_trees, forecasts=forecasts, plan=plan, block_size=model.drafter_block
        )
        return draft_and_verify(session, proposer, rows, sampler)


@dataclass(frozen=True, kw_only=True)
class DraftTree(PromptLookup):
    """Adds the likeliest paths of a joint model's diffusion mode to the tree of copies. Every other pass drafts."""

    draft_length: int = 8
    needs = frozenset({Ability.NEXT_TOKEN, Ability.MASKS})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("draft_length", self.draft_length, largest=LONGEST_BLOCK)

    def usual_settings(self, traits: Traits) -> Settings:
        return {"draft_length": traits.draft_length}

    def fitted_to(self, traits: Traits) -> Decoder:
        """Return `DraftedTree` for a model that has a drafter."""
        return DraftedTree(size=self.size, token_cost=self.token_cost) if Ability.DRAFTER in traits.abilities else self

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows, self.size + self.draft_length)
        proposer = MaskTreeProposer(*self.tree_arguments(model, rows), sampler=sampler, length=self.draft_length)
        return draft_and_verify(session, proposer, rows, sampler)
