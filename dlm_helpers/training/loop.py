"""The one training loop, for models and drafters."""

import math
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from ..common.devices import hardware, has_fast_bf16
from ..common.files import scratch_folder
from .optimizer import rate_share
from .pairs import SORTED_BATCHES
from .state import RESUME, Budget, RunKind, RunState, clear_run

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Holds this process's rank, and the number of processes."""

    rank: int = 0
    count: int = 1

    @classmethod
    def here(cls) -> "Ranks":
        if "WORLD_SIZE" not in os.environ:
            return cls()
        return cls(int(os.environ.get("RANK", 0)), int(os.environ["WORLD_SIZE"]))

    @property
    def leads(self) -> bool:
        """Return whether this is the first rank. Only it uses the run's folder, so machines need share no disk."""
        return self.rank == 0

    def own_device(self, device: torch.device) -> torch.device:
        spread = self.count > 1 and device.type == "cuda" and device.index is None
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if spread else device

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        """Join the process group for the length of a `with` block, unless that has been done."""
        if self.count == 1 or dist.is_initialized():
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Another machine may still be tokenizing.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
        try:
            yield
        finally:
            dist.destroy_process_group()

    def broadcast(self, value: T) -> T:
        """Return the first rank's `value` on every rank."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()


ALONE = Ranks()


EVALUATIONS = 10
FORECAST_STEP = SORTED_BATCHES  # by then, short and long batches have both been timed
BAR = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"
SECONDS_BETWEEN_SAVES = 30


def descend(state: RunState, loss: torch.Tensor, share_done: float) -> float:
    """Take one optimizer step along the gradient that `loss` has left, and return the loss as a number."""
    progress = state.progress
    gradient_norm = torch.nn.utils.clip_grad_norm_(state.network.parameters(), 1.0)
    value, norm = torch.stack([loss.detach().float(), gradient_norm]).tolist()
    if not math.isfinite(value + norm):
        raise FloatingPointError(
            f"the loss or its gradient is not finite at step {progress.steps + 1}. "
            "What was saved before is intact. Try a lower learning_rate."
        )
    state.optimizer.step(rate_share(progress.steps, share_done))
    progress.steps += 1
    return float(value)


class Trainer(ABC):
    """Takes the steps of a run, and can resume after any of them. A subclass gives the loss and what is saved."""

    kind: RunKind
    large = False  # whether its state takes gigabytes, and so is saved less often

    def __init__(
        self,
        label: str,
        state: RunState,
        budget: Budget,
        device: torch.device,
        accumulate: int = 1,
        ranks: Ranks = ALONE,
    ) -> None:
        if accumulate % ranks.count:
            raise ValueError(f"accumulate={accumulate} must be a multiple of the {ranks.count} processes")
        self.label = label
        self.state = state
        self.budget = budget
        self.device = device
        self.accumulate = accumulate
        self.ranks = ranks
        self.autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=has_fast_bf16(device))

    @abstractmethod
    def batch_losses(self, number: int) -> Iterator[Tensor]:
        """Yield terms that add up to the loss of batch `number`. The batch depends on that number alone."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the run's product, such as a checkpoint, to `folder`."""

    def evaluate_if_worthwhile(self) -> bool:
        """Evaluate or not, and return which. It is called at the start, and at each tenth of the run."""
        return False

    @property
    def can_be_saved(self) -> bool:
        """Return whether `save` has anything to write yet."""
        return True

    @property
    def share_done(self) -> float:
        return self.budget.share_spent(self.state.progress)

    def compute_gradient(self) -> Tensor:
        """Backpropagate the mean loss of this step's batches, which the ranks share, and return it."""
        progress = self.state.progress
        ranks = self.ranks
        before = progress.positions
        total = torch.zeros((), device=self.device)
        for part in range(ranks.rank, self.accumulate, ranks.count):
            for loss in self.batch_losses(progress.steps * self.accumulate + part):
                (loss / self.accumulate).backward()
                total += loss.detach() / self.accumulate
        if ranks.count > 1:  # gradients are exchanged after the backward pass, not during it
            positions = torch.tensor(progress.positions - before, device=self.device)
            gradients = [weight.grad for weight in self.state.network.parameters() if weight.grad is not None]
            ranks.all_reduce([total, positions, *gradients])
            progress.positions = before + int(positions)
        return total

    def step(self) -> float:
        loss = self.compute_gradient()
        return descend(self.state, loss, self.share_done)

    def forecast(self) -> str:
        """Return a message to show early in the run, or an empty string."""
        return ""

    def resume(self, folder: Path, overwrite: bool = False) -> None:
        """Restore any state that is saved in `folder`, and give every rank that of the first."""
        if self.ranks.leads and not overwrite:
            self.state.resume(folder, self.kind.files)
        if self.ranks.count > 1:
            self.state.restore(*self.ranks.broadcast(self.state.snapshot()), folder)

    def replace_run(self, folder: Path) -> None:
        """Save this run beside the one in `folder`, and only then put it in that one's place."""
        with scratch_folder(folder / "run") as scratch:
            self.state.save(scratch)
            self.save(scratch)
            clear_run(folder, self.kind)
            for name in (RESUME, *reversed(self.kind.files)):
                if (scratch / name).exists():
                    os.replace(scratch / name, folder / name)

    @torch.enable_grad()
    def run(self, folder: Path, show_progress: bool, overwrite: bool = False) -> None:
        """Train, continuing the same run if it is in `folder`. With `overwrite`, the first save replaces it."""
        self.resume(folder, overwrite)
        progress = self.state.progress
        if self.share_done < 1 or not progress.machine:  # opening a finished run elsewhere does not change its record
            precision = "bf16 autocast" if has_fast_bf16(self.device) else "fp32"
            progress.machine = {"hardware": hardware(self.device), "precision": precision}
        if not progress.steps:
            self.evaluate_if_worthwhile()
        pause = SECONDS_BETWEEN_SAVES * (10 if self.large else 1)
        last_save = progress.seconds
        began = time.perf_counter() - progress.seconds
        done = self.share_done
        with tqdm(
            desc=self.label, total=1.0, initial=done, bar_format=BAR, mininterval=2, disable=not show_progress
        ) as bar:
            while done < 1:
                loss = self.step()
                progress.seconds = self.ranks.broadcast(time.perf_counter() - began)
                new_tenth = int(self.share_done * EVALUATIONS) > int(done * EVALUATIONS)
                done = self.share_done
                if done == 1:
                    self.state.pools.clear()  # they hold whole examples, which only resuming needs
                evaluated = new_tenth and self.evaluate_if_worthwhile()
                if show_progress and progress.steps == FORECAST_STEP and (forecast := self.forecast()):
                    bar.write(forecast, file=sys.stderr)

                due = done == 1 or progress.seconds - last_save > pause or (evaluated and not self.large)
                if due and self.ranks.leads and overwrite and self.can_be_saved:
                    self.replace_run(folder)
                    overwrite = False
                elif due and self.ranks.leads and not overwrite:
                    self.state.save(folder)
                    last_save = progress.seconds
                    if done < 1 and (evaluated or self.large):
                        self.save(folder)
                held_out = f", held out {progress.curve[-1]['bits_per_byte']:.3f} bits/byte" if progress.curve else ""
                bar.set_postfix_str(f"step {progress.steps}, loss {loss:.3f}{held_out}", refresh=False)
                bar.update(done - bar.n)
        if self.ranks.leads:
            self.save(folder)
