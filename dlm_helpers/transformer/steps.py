"""The rule for which token sees which, and one pass as a function of tensors alone.

The same pass runs eager, compiled, or captured as a CUDA graph.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .attention import LayerCache, linear
from .backbone import Transformer
from .config import Encoding, encode_positions


def block_ends(positions: Any, block_size: int) -> Any:
    """Return the last position of each position's block. Blocks are counted from position 0."""
    return positions // block_size * block_size + block_size - 1


def horizons(start: int, length: int, noisy: int, block_size: int) -> list[int]:
    """Return the last position that each token of a pass sees. Every cached pass takes its attention from here.

    A causal token sees up to itself, or to the end of its block. The last `noisy` tokens see the whole pass.
    """
    last = start + length - 1
    causal: Sequence[int] = range(start, last + 1 - noisy)
    if block_size > 1:
        causal = [min(block_ends(position, block_size), last) for position in causal]
    return [*causal, *[last] * min(noisy, length)]


def ancestry(parents: Sequence[int]) -> Tensor:
    """Return whether node j is node i or its ancestor (N, N). Parents come first, and -1 is the text's end."""
    sees: list[list[bool]] = []
    for node, parent in enumerate(parents):
        sees.append([False] * len(parents) if parent < 0 else sees[parent].copy())
        sees[node][node] = True
    return torch.tensor(sees)


def visibility(start: int, length: int, noisy: int, block_size: int, parents: Sequence[int] = ()) -> Tensor:
    """Return which cache slots each token of a pass sees (length, start + length).

    If the pass ends in a tree of `parents`, a node sees only its ancestors. Its position is then the number of slots
    that it sees, less one.
    """
    limits = torch.frombuffer(array("q", horizons(start, length, noisy, block_size)), dtype=torch.long)
    sees = torch.arange(start + length) <= limits[:, None]
    if parents:
        sees[-len(parents) :, -len(parents) :] = ancestry(parents)
    return sees


def plan_pass(
    tokens: list[list[int]], starts: list[int], noisy: int, length: int, spare: int, block_size: int = 1
) -> Tensor:
    """Return the tokens, their positions and their horizons (3, B, length). Left padding goes into the slot `spare`."""
    ids, positions, limits = array("q"), array("q"), array("q")
    for row, start in zip(tokens, starts, strict=True):
        padding = length - len(row)
        ids.extend([0] * padding + row)
        positions.extend([*[spare] * padding, *range(start, start + len(row))])
        limits.extend([0] * padding + horizons(start, len(row), noisy, block_size))
    return torch.frombuffer(ids + positions + limits, dtype=torch.long).view(3, len(tokens), length)


class StaticStep(nn.Module):
    """Runs a pass over a cache of `slots` slots. No shape in it depends on the values of its inputs."""

    encodings: Tensor

    def __init__(self, network: Transformer, slots: int) -> None:
        super().__init__()
        self.network = network
        self.slots = slots
        with torch.inference_mode(False):
            table = encode_positions(torch.arange(slots, device=network.embedding.device)[None], network.config)
            self.register_buffer("encodings", torch.stack(table)[:, 0, 0] if isinstance(table, tuple) else table[0])

    def encode(self, positions: Tensor) -> Encoding:
        if self.network.config.learned_positions:
            return self.encodings[positions]
        cos, sin = self.encodings[:, positions[:, None]]
        return cos, sin

    def forward(self, plan: Tensor, seen: Tensor, wanted: Tensor, *buffers: Tensor) -> Tensor:
        """Attend to the slots `seen`, which count from 0, and return the logits (B, N, V) of N `wanted` columns."""
        tokens, positions, limits = plan
        return self.logits(tokens, positions, positions, seen <= limits[:, None, :, None], wanted, buffers)

    def logits(
        self,
        tokens: Tensor,
        slots: Tensor,
        positions: Tensor,
        visible: Tensor,
        wanted: Tensor,
        buffers: Sequence[Tensor],
    ) -> Tensor:
        """Return the logits of tokens that are cached in `slots`, which differ from their positions only in a tree."""
        pairs = zip(buffers[::2], buffers[1::2], strict=True)
        caches = [LayerCache(keys, values, slots, visible.shape[-1]) for keys, values in pairs]
        hidden = self.network.hidden(tokens, self.encode(positions), visible, caches, wanted=wanted)
        return linear(hidden, self.network.output_weight)

    def new_buffers(self, rows: int, zeroed: int | None = None) -> list[Tensor]:
        """Return each layer's keys and values, zeroed up to slot `zeroed` or wholly, as a masked NaN spreads."""
        config = self.network.config
        shape = (rows, config.kv_heads, self.slots, config.head_width)
        buffers = [self.network.embedding.new_empty(shape) for _ in range(2 * config.layers)]
        for buffer in buffers if zeroed != 0 else ():
            buffer[:, :, :zeroed] = 0
        return buffers


class WholePass(nn.Module):
    """Runs a pass with no cache. Negative ids are padding, and with no `block_size` every token sees all others."""

    def __init__(self, network: Transformer, block_size: int | None = None) -> None:
        super().__init__()
        self.network = network
        self.block_size = block_size

    def forward(self, xt: Tensor, t: Tensor | None = None, **state: Tensor) -> Any:
        positions = torch.arange(xt.shape[1], device=xt.device)
        visible = (xt >= 0)[:, None, None, :]
        if self.block_size:
            visible = visible & (positions <= block_ends(positions[:, None], self.block_size))
        return self.network.forward(xt.clamp_min(0), visible, t=t, **state)
