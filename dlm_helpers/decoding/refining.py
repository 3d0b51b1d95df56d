"""Refining a whole draft, as DiffusionGemma does. Every position starts as noise, and any can change in any pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .base import Ability, Decoder, Effort, Settings, Traits
from .checks import require_count, require_share
from .denoising import candidates_for, useful_length
from .editing import free_positions
from .loop import open_rows, require_mask
from .protocols import Denoiser
from .readers import canvas_reader
from .record import Row
from .rules import entropy_bound, highest
from .sampling import Sampler

GAMMA = 0.1  # DiffusionGemma's entropy bound, in nats


def renoise(logits: Tensor, drawn: Tensor, noise: Tensor, free: Tensor, gamma: float = GAMMA) -> Tensor:
    """Return the next input (B, L): the `drawn` tokens that are within the entropy bound, and elsewhere `noise`."""
    return torch.where(entropy_bound(gamma)(logits, free, free, torch.default_generator), drawn, noise)


class Ending(NamedTuple):
    """Holds how one row's try ended."""

    log_p: float  # of its likeliest draft, or 0 if that was stable
    tokens: list[int]
    logits: Tensor | None  # (L, V), kept only for the first try


@dataclass(frozen=True, kw_only=True)
class Refining(Decoder):
    """Predicts the whole answer in every pass, keeps the confident tokens, and replaces the rest with fresh noise.

    It stops when a pass leaves the draft unchanged, and gives each of its tokens a probability of `threshold` or more.
    `gamma` is the entropy bound, and a constraint acts on the last pass alone.

    If `steps` passes do not get there, it starts again from new noise and an empty state, up to `restarts` times. Each
    restart also holds `guesses` tokens fixed, which it draws where the first try was in doubt, and which a grid's model
    reads as clues. That is search, though no checker takes part. If no try is stable, the most confident one wins.
    """

    steps: int = 64
    restarts: int = 0
    guesses: int = 2
    threshold: float = 0.9
    gamma: float = GAMMA
    needs = frozenset({Ability.REFINES})
    keeps_constraints = True
    keeps_first_tokens = True

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("restarts", self.restarts, smallest=0)
        require_count("guesses", self.guesses, smallest=0)
        require_share("threshold", self.threshold)
        entropy_bound(self.gamma)  # refuses a bad one

    def effort_settings(self, effort: Effort) -> Settings:
        return {"steps": effort.steps, "restarts": effort.restarts}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [{"steps": steps} for steps in (4, 16, 64)]

    def passes(self, model: Denoiser, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        mask_id = require_mask(sampler)
        width = max(row.budget for row in rows)
        given = torch.tensor([row.block([], width, mask_id) for row in rows])
        free = free_positions(rows, width)
        uniforms = (sampler.noise(len(rows), width, label) for label in count())
        endings: list[list[Ending]] = [[] for _ in rows]
        yield from self.one_try(model, rows, sampler, given, torch.zeros(free.shape), uniforms, endings)
        while active := open_rows(rows):
            start = given.masked_fill(free, mask_id)
            chances = torch.zeros(free.shape)
            where, which = next(uniforms), next(uniforms)
            for b, row in active:
                p = cast(Tensor, endings[b][0].logits).softmax(-1, dtype=torch.float64)
                doubtful = free[b] & (p.amax(-1) < self.threshold)
                doubtful[useful_length(row, p.argmax(-1).tolist()) :] = False
                guessed = highest(where[b, None], doubtful[None], self.guesses)[0]
                start[b, guessed] = sampler.draw(p[guessed], which[b, guessed, None])
                chances[b, guessed] = p[guessed, start[b, guessed]].float()
            yield from self.one_try(model, rows, sampler, start, chances, uniforms, endings)

    def one_try(
        self,
        model: Any,
        rows: list[Row],
        sampler: Sampler,
        start: Tensor,
        chances: Tensor,
        uniforms: Iterator[Tensor],
        endings: list[list[Ending]],
    ) -> Iterator[None]:
        """Refine the drafts `start` (B, L), whose masks begin as noise. A row ends once stable, or out of tries.

        `chances` (B, L) has the probability of each guess in `start`, and is 0 elsewhere.
        """
        guessed = chances > 0
        mask_id = require_mask(sampler)
        ids = getattr(model, "noise_ids", None) or range(sampler.vocab_size or mask_id)
        noises = (ids.start + (uniform * len(ids)).long() for uniform in uniforms)
        free = free_positions(rows, start.shape[1]) & ~guessed
        held = model.as_clues(start) if hasattr(model, "as_clues") else start
        read = canvas_reader(model, rows, mask_id)  # a new reader has an empty state
        xt = next(noises).where(start == mask_id, start)
        draft = xt.clone()
        for step in range(1, 1 + self.steps):
            if not (active := open_rows(rows)):
                return
            live = [b for b, _ in active]
            logits = sampler.without_mask(read(held.where(guessed, xt).tolist())[live]).cpu()
            confidence, likeliest = logits.softmax(-1, dtype=torch.float32).max(-1)
            confidence = confidence.where(free[live], 1.0)
            likeliest = likeliest.where(free[live], start[live])
            drawn = likeliest if sampler.greedy else sampler.sample(logits).where(free[live], start[live])
            stable = (likeliest == draft[live]) & (confidence >= self.threshold)
            draft[live] = likeliest
            xt[live] = renoise(logits, drawn, next(noises)[live], free[live], self.gamma).where(free[live], drawn)
            for at, (b, row) in enumerate(active):
                shown = likeliest[at].tolist()
                useful = slice(useful_length(row, shown))
                if (done := bool(stable[at, useful].all())) or step == self.steps:
                    tokens = self.answer(logits[at], (likeliest if done else drawn)[at], row, sampler)
                    log_p = 0.0 if done else float(confidence[at].where(~guessed[b], chances[b])[useful].log().sum())
                    done = done or len(endings[b]) == self.restarts
                    endings[b].append(Ending(log_p, tokens, None if done or endings[b] else logits[at]))
                row.advance(max(reversed(endings[b]), key=itemgetter(0)).tokens if done else [], pending=shown)
            yield

    def answer(self, logits: Tensor, draft: Tensor, row: Row, sampler: Sampler) -> list[int]:
        """Return the draft (L,), or under a constraint the best text that it allows, by the logits (L, V)."""
        if not row.constraint:
            return draft.tolist()
        masked = draft.masked_fill(free_positions([row], len(draft))[0], require_mask(sampler))
        return candidates_for(logits[None], [row], [masked.tolist()], sampler).draw()[0]
