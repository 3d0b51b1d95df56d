"""Three ways to propose a chain of tokens: from n-grams, from the model's own masks, and from a drafter."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .ngrams import NgramDrafter
from .protocols import DraftingSession, DraftPlan
from .record import Row
from .sampling import Sampler
from .speculation import Proposal, Result
from .trees import NO_FORECAST, Forecast, Path


class NgramProposer:
    """Proposes a chain of tokens for each row by n-gram lookup."""

    def __init__(self, drafters: list[NgramDrafter], length: int) -> None:
        self.drafters = drafters
        self.length = length

    def propose(self, rows: list[Row]) -> list[Proposal]:
        return [
            Proposal(
                [] if row.finish_reason else drafter.draft([*row.prompt, *row.prediction, *row.tokens], self.length)
            )
            for row, drafter in zip(rows, self.drafters, strict=True)
        ]

    def observe(self, result: Result) -> None:
        """Ignore the result, since n-gram drafts depend only on the rows' text."""


def likely_lengths(logits: Tensor, threshold: float) -> list[int]:
    """Return the length of each row's longest greedy draft whose joint probability reaches `threshold`."""
    chance = logits.softmax(-1, dtype=torch.float32).amax(-1).cumprod(1)
    return (chance >= threshold).sum(1).tolist()


class MaskProposer:
    """Appends masks to a pass, and draws the next draft from the model's own predictions for them.

    With no `threshold`, passes that draft and passes that verify take turns. With one, every pass does both.
    """

    def __init__(self, rows: list[Row], sampler: Sampler, length: int, threshold: float | None = None) -> None:
        self.rows = rows
        self.sampler = sampler
        self.length = length
        self.threshold = threshold
        self.proposals = [Proposal([], masks=length) for _ in rows]

    def propose(self, rows: list[Row]) -> list[Proposal]:
        return self.proposals

    def observe(self, result: Result) -> None:
        drafts: list[list[int]] = [[] for _ in self.rows]
        q = None
        drafted = self.proposals[0].masks > 1
        if drafted:
            logits = result.mask_logits[:, 1:]  # the AR mode has already chosen the first mask's token
            q = None if self.sampler.greedy else self.sampler.probabilities(logits)
            drafts = (self.sampler.sample(logits) if q is None else self.sampler.draw(q)).tolist()
        if self.threshold is None:
            masks = 0 if self.proposals[0].masks else self.length
        else:
            drafts = self.likely_parts(drafts, likely_lengths(logits, self.threshold), result) if drafted else drafts
            ending = all(row.finish_reason or row.end_id in draft for row, draft in zip(self.rows, drafts, strict=True))
            masks = 0 if ending else self.length
        self.proposals = [
            Proposal(draft, None, None if q is None else q[b, : len(draft)], masks) for b, draft in enumerate(drafts)
        ]

    def likely_parts(self, drafts: list[list[int]], lengths: list[int], result: Result) -> list[list[int]]:
        """Cut each draft where it becomes unlikely. Masks that followed a rejected token have drafted nothing."""
        parts = []
        for b, (row, draft, length) in enumerate(zip(self.rows, drafts, lengths, strict=True)):
            accepted = b in result.acceptances and len(result.acceptances[b].chosen) > len(self.proposals[b].tokens)
            part = draft[: min(length, max(row.room - 1, 0))] if accepted else []
            parts.append(part[: [*part, row.end_id].index(row.end_id) + 1])
        return parts


class DrafterForecasts:
    """Tells a drafter what each pass accepted, and asks it what follows."""

    def __init__(self, session: DraftingSession, rows: list[Row], whole_answers: bool) -> None:
        """Start with no answers, unless the drafter writes `whole_answers` and so drafts before the first pass."""
        self.session = session
        self.rows = rows
        self.whole_answers = whole_answers
        self.answers: dict[int, list[int]] = {b: [] for b in range(len(rows)) if whole_answers}  # as the model chose

    def observe(self, result: Result) -> None:
        for b, (chosen, start, columns) in result.acceptances.items():
            row = self.rows[b]
            if not row.finish_reason:
                self.session.remember(b, start, columns)
                self.answers[b] = row.tokens[: start + len(columns) + 1 - len(chosen) - len(row.prompt)] + chosen

    def forecast(self, b: int, plan: DraftPlan) -> Forecast:
        """Forecast what follows a row's tokens, including tentative ones and any that a grammar forced."""
        if b not in self.answers:
            return NO_FORECAST
        row = self.rows[b]
        answer = self.answers[b]
        forced = tuple(row.tokens[len(answer) :])
        if self.whole_answers:
            return self.session.forecast(b, [*answer, *forced], plan._replace(show=row.record_drafter_pass))
        return partial(after, self.session.forecast(b, answer, plan), forced)


def after(forecast: Forecast, prefix: Path, path: Path) -> dict[int, float]:
    return dict(forecast(prefix + path))


def likeliest_chain(forecast: Forecast, length: int, threshold: float, is_end: Callable[[int], bool]) -> list[int]:
    """Follow the likeliest token while the probability of the whole chain reaches `threshold`."""
    chain: list[int] = []
    chance = 1.0
    while len(chain) < length and (offered := forecast(tuple(chain))):
        token = max(offered, key=offered.__getitem__)
        if (chance := chance * offered[token]) < threshold or is_end(token):
            break
        chain.append(token)
    return chain


class DrafterProposer:
    """Proposes a drafter's likeliest tokens."""

    def __init__(self, forecasts: DrafterForecasts, plan: DraftPlan, length: int, threshold: float) -> None:
        self.forecasts = forecasts
        self.plan = plan
        self.length = length
        self.threshold = threshold

    def propose(self, rows: list[Row]) -> list[Proposal]:
        proposals = []
        for b, row in enumerate(rows):
            length = 0 if row.finish_reason else min(self.length, row.room - 1)
            forecast = self.forecasts.forecast(b, self.plan) if length > 0 else NO_FORECAST
            proposals.append(Proposal(likeliest_chain(forecast, length, self.threshold, row.is_end)))
        return proposals

    def observe(self, result: Result) -> None:
        self.forecasts.observe(result)
