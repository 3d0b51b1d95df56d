"""The tuned path on a GPU: the same steps, in a few fixed shapes, captured as CUDA graphs. A pass is one launch.

The decoding loop still reads each pass's tokens back to the host.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextvars import copy_context
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import shapes_are_few
from ..backbone import Transformer
from ..session import CachedSession, Runner
from ..steps import StaticStep, plan_pass

Function = Callable[..., Tensor]


def bucket(length: int) -> int:
    """Round a pass's length up to one of a few, since each length is a separate graph."""
    step = 1 if length == 1 else 8 if length <= 16 else 16 if length <= 96 else 32
    return -(-length // step) * step


class Replayed:
    """Captures a function as a CUDA graph for each shape of its inputs, and replays it."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self.graphs:
            self.graphs[shapes] = copy_context().run(self.capture, [tensor.clone() for tensor in inputs])
        graph, slots, result = self.graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return result.clone()

    def capture(self, slots: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        shapes_are_few.set(True)
        with torch.cuda.device(slots[0].device):
            self.function(*slots)  # libraries set themselves up in a first run; a step may safely run twice
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                return graph, slots, self.function(*slots)


class GraphSession(CachedSession):
    """Holds a cache, and the captured step that writes to it. The step attends to every slot."""

    def __init__(self, step: StaticStep, rows: int, capture: Callable[[Function], Function], block_size: int) -> None:
        self.buffers = buffers = step.new_buffers(rows)
        self.block_size = block_size
        self.spare = step.slots - 1
        self.count_to = cache(partial(torch.arange, device=step.encodings.device))
        seen = self.count_to(step.slots)
        self.step = capture(lambda plan, wanted: step.forward(plan, seen, wanted, *buffers))

    def __call__(self, tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Tensor:
        plan = plan_pass(tokens, starts, noisy, bucket(max(keep, *map(len, tokens))), self.spare, self.block_size)
        wanted = self.count_to(-bucket(keep), 0)
        return self.step(plan.to(wanted.device), wanted)[:, -keep:]


class GraphRunner(Runner):
    """Runs passes as CUDA graphs. A graph is tied to its cache, so both are reused once a session is dropped.

    `capture` wraps a function of fixed shapes. Without a GPU, `lambda function: function` runs the same steps.
    """

    reads_trees = False

    def __init__(
        self, network: Transformer, block_size: int | None = None, capture: Callable[[Function], Function] = Replayed
    ) -> None:
        super().__init__(network, block_size)
        self.capture = capture
        self.stateless = capture(self.whole_pass)
        self.idle: dict[tuple[int, int], list[GraphSession]] = defaultdict(list)

    def open(self, rows: int, length: int) -> GraphSession:
        idle = self.idle[rows, slots := self.slots(length)]
        if not idle:
            idle.append(GraphSession(StaticStep(self.network, slots), rows, self.capture, self.block_size or 1))
        session = copy.copy(owner := idle.pop())
        weakref.finalize(session, idle.append, owner)
        return session

    def denoise(self, xt: Tensor, t: Tensor | None = None, **state: Tensor) -> Tensor:
        if state:  # only a pass without state is compiled
            return super().denoise(xt, t, **state)
        length = xt.shape[1]
        return self.stateless(*self.on_device(F.pad(xt, (0, bucket(length) - length), value=-1), t))[:, :length]
