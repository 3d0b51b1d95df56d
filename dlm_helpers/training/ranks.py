"""The processes that share a run under torchrun. Alone, a process is the only rank, and all of this does nothing."""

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
    rank: int = 0
    count: int = 1

    @classmethod
    def here(cls) -> "Ranks":
        if "WORLD_SIZE" not in os.environ:
            return cls()
        return cls(int(os.environ.get("RANK", 0)), int(os.environ["WORLD_SIZE"]))

    @property
    def leads(self) -> bool:
        """Only the first rank touches the run's folder, so machines need share no disk."""
        return self.rank == 0

    def own_device(self, device: torch.device) -> torch.device:
        spread = self.count > 1 and device.type == "cuda" and device.index is None
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if spread else device

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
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

    def leaders(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each by its sum over the ranks."""
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()


ALONE = Ranks()
