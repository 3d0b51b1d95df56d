"""The processes that share a run under torchrun. Without torchrun there is one rank, which exchanges nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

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
