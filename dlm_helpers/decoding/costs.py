"""Deciding how much drafting saves time on this machine. The unit of cost is a pass over one token."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .protocols import DraftPlan

TRIAL_WIDTH = 16
DECAY = 0.9  # the weight that a running total keeps at each pass
LONGEST_BACKOFF = 32
STEP_SHARE = 0.25  # the cost of one step of the sequential head, as a share of a drafter's call


class Costs(NamedTuple):
    token: float  # the cost of each extra token in a pass
    draft: float  # the cost of one call of a drafter


MEASURED: WeakKeyDictionary[Any, Costs] = WeakKeyDictionary()


def least_seconds(job: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def measured_costs(model: Any) -> Costs:
    """Return a model's costs, which a few timed passes measure on the first call."""
    if model not in MEASURED:
        drafts = hasattr(model, "open_drafting")
        width = min(TRIAL_WIDTH, model.context - 1)
        session = model.open_drafting([[0]], width + 1) if drafts else model.open(1, width + 1)
        narrow = least_seconds(lambda: session([[0]], [0]).sum().item())
        wide = least_seconds(lambda: session([[0] * (width + 1)], [0], keep=width + 1).sum().item())
        if drafts:
            session.remember(0, 0, [0])
        one_pass = DraftPlan(min_prob_for_pass=math.inf)
        draft = least_seconds(lambda: session.forecast(0, [0], one_pass)((0, 0, 0))) if drafts else 0.0
        MEASURED[model] = Costs(max(wide / narrow - 1, 0.0) / width, draft / narrow)
    return MEASURED[model]


class CostModel:
    """Tracks what a batch's recent passes cost, and how many drafted tokens were expected and accepted."""

    def __init__(self, costs: Costs, rows: int, expected: int = 0) -> None:
        """Start as if each pass had written `expected` tokens, where drafts are known to be long."""
        share = rows / (1 + (rows - 1) * costs.token)  # a batch slows a plain pass less than it slows drafts
        self.costs = Costs(costs.token * share, costs.draft * share)
        self.written = 4.0 * expected if expected else 6.0
        self.spent = 4.0 * (1 + expected * (self.costs.token + self.costs.draft / 4))
        self.expected = self.accepted = 4.0 * max(expected, 1)
        self.skips_left = 0
        self.backoff = 1

    @property
    def rate(self) -> float:
        """Return the tokens written for each unit of cost, which is 1 in plain decoding."""
        return self.written / self.spent

    @property
    def min_accept_prob(self) -> float:
        """Return the probability below which a node costs more time than it saves, corrected for overconfidence."""
        return self.costs.token * max(self.rate, 1) * (self.expected + 1) / (self.accepted + 1)

    @property
    def min_prob_for_step(self) -> float:
        """Return the probability below which a path does not repay a step of the drafter's sequential head."""
        return min(self.min_accept_prob + STEP_SHARE * self.costs.draft * max(self.rate, 1), 0.5)

    def min_prob_for_pass(self, gain: float) -> float:
        """Return the chance below which a path does not repay a further pass of a drafter, which adds `gain` tokens."""
        return min(self.min_accept_prob + self.costs.draft * max(self.rate, 1) / gain, (1 + self.min_accept_prob) / 2)

    def pay_for_drafts(self, passes: float) -> None:
        self.spent += passes * self.costs.draft

    def record(self, width: float, expected: float, accepted: float) -> None:
        """Record a pass that verified `width` drafted tokens, with the means over its rows."""
        self.written = DECAY * self.written + 1 + accepted
        self.spent = DECAY * self.spent + 1 + self.costs.token * width
        self.expected = DECAY * self.expected + expected
        self.accepted = DECAY * self.accepted + accepted

    def may_draft(self) -> bool:
        """Return whether a network should draft now. It backs off exponentially while plain decoding is faster."""
        if self.rate >= 1:
            self.backoff = 1
        elif self.skips_left:
            self.skips_left -= 1
            return False
        else:
            self.backoff = self.skips_left = min(2 * self.backoff, LONGEST_BACKOFF)
        self.pay_for_drafts(1)
        return True
