"""Whether a draft pays on this machine. Costs are in passes of one token."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .protocols import DraftPlan

TRIAL_WIDTH = 16
MEMORY = 0.9  # the weight that a running total keeps at each pass
LONGEST_REST = 32
STEP_SHARE = 0.25  # of a drafter's call, for one step along a path


class Costs(NamedTuple):
    token: float  # of each further token in a pass
    draft: float  # of one call of a drafter


MEASURED: WeakKeyDictionary[Any, Costs] = WeakKeyDictionary()


def least_seconds(job: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def measured_costs(model: Any) -> Costs:
    """Time a few passes, once for each model."""
    if model not in MEASURED:
        drafts = hasattr(model, "open_drafting")
        width = min(TRIAL_WIDTH, model.context - 1)
        session = model.open_drafting([[0]], width + 1) if drafts else model.open(1, width + 1)
        narrow = least_seconds(lambda: session([[0]], [0]).sum().item())
        wide = least_seconds(lambda: session([[0] * (width + 1)], [0], keep=width + 1).sum().item())
        if drafts:
            session.remember(0, 0, [0])
        one_pass = DraftPlan(least_for_pass=math.inf)
        draft = least_seconds(lambda: session.forecast(0, [0], one_pass)((0, 0, 0))) if drafts else 0.0
        MEASURED[model] = Costs(max(wide / narrow - 1, 0.0) / width, draft / narrow)
    return MEASURED[model]


class Pace:
    """Running totals of what a batch's recent passes cost, what their drafts promised, and what they gave."""

    def __init__(self, costs: Costs, rows: int, expected: int = 0) -> None:
        """`expected` is the number of tokens that a pass should write, if drafts are known to be long."""
        share = rows / (1 + (rows - 1) * costs.token)  # a batch's plain pass is dearer, but less so than its drafts
        self.costs = Costs(costs.token * share, costs.draft * share)
        self.written = 4.0 * expected if expected else 6.0
        self.spent = 4.0 * (1 + expected * (self.costs.token + self.costs.draft / 4))
        self.promised = self.accepted = 4.0 * max(expected, 1)
        self.resting = 0
        self.rest = 1

    @property
    def rate(self) -> float:
        """Tokens for each unit of cost. Plain decoding has 1."""
        return self.written / self.spent

    @property
    def floor(self) -> float:
        """The chance below which a node would cost more time than it saves, discounted by how drafts have fared."""
        return self.costs.token * max(self.rate, 1) * (self.promised + 1) / (self.accepted + 1)

    @property
    def least_for_step(self) -> float:
        """The chance below which a path does not repay a drafter's step after it."""
        return min(self.floor + STEP_SHARE * self.costs.draft * max(self.rate, 1), 0.5)

    def least_for_pass(self, gain: float) -> float:
        """Return the chance below which a path does not repay a further pass of a drafter, which adds `gain` tokens."""
        return min(self.floor + self.costs.draft * max(self.rate, 1) / gain, (1 + self.floor) / 2)

    def pay_for_drafts(self, passes: float) -> None:
        self.spent += passes * self.costs.draft

    def record(self, width: float, promised: float, accepted: float) -> None:
        """One pass with `width` further tokens, as the mean of its rows."""
        self.written = MEMORY * self.written + 1 + accepted
        self.spent = MEMORY * self.spent + 1 + self.costs.token * width
        self.promised = MEMORY * self.promised + promised
        self.accepted = MEMORY * self.accepted + accepted

    def may_draft(self) -> bool:
        """While plain decoding would be faster, a network drafts ever more seldom."""
        if self.rate >= 1:
            self.rest = 1
        elif self.resting:
            self.resting -= 1
            return False
        else:
            self.rest = self.resting = min(2 * self.rest, LONGEST_REST)
        self.pay_for_drafts(1)
        return True
