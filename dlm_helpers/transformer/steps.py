"""One pass as a function of tensors alone. The same code runs eager, compiled, or captured as a CUDA graph."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .attention import LayerCache, linear
from .backbone import Transformer
from .config import Encoding, encode_positions


def ancestry(parents: Sequence[int]) -> Tensor:
    """(N, N): whether node j is node i or above it. A parent comes before its children, and -1 is the text's end."""
    sees: list[list[bool]] = []
    for node, parent in enumerate(parents):
        sees.append([False] * len(parents) if parent < 0 else sees[parent].copy())
        sees[node][node] = True
    return torch.tensor(sees)


def tree_layout(parents: Sequence[int], length: int) -> tuple[Tensor, Tensor]:
    """For a pass of `length` tokens that ends in a tree: who sees whom (L, L), and positions from its start (L,)."""
    sees = torch.ones(length, length, dtype=torch.bool).tril()
    if parents:
        sees[-len(parents) :, -len(parents) :] = ancestry(parents)
    return sees, sees.sum(1) - 1


def block_ends(positions: Tensor, block_size: int) -> Tensor:
    """The last position of each position's block. Blocks are counted from position 0."""
    return positions // block_size * block_size + block_size - 1


def plan_pass(
    tokens: list[list[int]], starts: list[int], noisy: int, length: int, spare: int, block_size: int = 1
) -> Tensor:
    """(3, B, length): the tokens, their positions and their horizons. Padding goes on the left, into the slot `spare`.

    A token sees every position up to its horizon: its own position if it is causal, or else the end of its block.
    """
    all_tokens = array("q")
    positions = array("q")
    horizons = array("q")
    for row, start in zip(tokens, starts, strict=True):
        padding = length - len(row)
        end = start + len(row)
        all_tokens.extend([0] * padding + row)
        positions.extend([*[spare] * padding, *range(start, end)])
        horizons.extend([*[0] * padding, *range(start, end - noisy), *[end - 1] * min(noisy, len(row))])
    plan = torch.frombuffer(all_tokens + positions + horizons, dtype=torch.long).view(3, len(tokens), length)
    if block_size > 1:
        plan[2] = block_ends(plan[2], block_size).minimum(plan[2, :, -1:])
    return plan


class StaticStep(nn.Module):
    """A pass over a cache of `slots` slots. No shape in it depends on the values of its inputs."""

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
        tokens, positions, horizons = plan
        return self.logits(tokens, positions, positions, seen <= horizons[:, None, :, None], wanted, buffers)

    def logits(
        self,
        tokens: Tensor,
        slots: Tensor,
        positions: Tensor,
        visible: Tensor,
        wanted: Tensor,
        buffers: Sequence[Tensor],
    ) -> Tensor:
        """Only in a tree is a token's slot not its position."""
        pairs = zip(buffers[::2], buffers[1::2], strict=True)
        caches = [LayerCache(keys, values, slots, visible.shape[-1]) for keys, values in pairs]
        hidden = self.network.hidden(tokens, self.encode(positions), visible, caches, wanted=wanted)
        return linear(hidden, self.network.output_weight)

    def new_buffers(self, rows: int, zeroed: int | None = None) -> list[Tensor]:
        """Each layer's keys, then its values. A masked NaN spreads, so zero the slots that may be seen unwritten."""
        config = self.network.config
        shape = (rows, config.kv_heads, self.slots, config.head_width)
        buffers = [self.network.embedding.new_empty(shape) for _ in range(2 * config.layers)]
        for buffer in buffers if zeroed != 0 else ():
            buffer[:, :, :zeroed] = 0
        return buffers


class WholePass(nn.Module):
    """A pass with no cache. Negative ids are padding, and with no `block_size` every token sees all others."""

    def __init__(self, network: Transformer, block_size: int | None = None) -> None:
        super().__init__()
        self.network = network
        self.block_size = block_size

    def forward(self, xt: Tensor, t: Tensor | None = None) -> Tensor:
        positions = torch.arange(xt.shape[1], device=xt.device)
        visible = (xt >= 0)[:, None, None, :]
        if self.block_size:
            visible = visible & (positions <= block_ends(positions[:, None], self.block_size))
        return self.network.forward(xt.clamp_min(0), visible, t=t)
