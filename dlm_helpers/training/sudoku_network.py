"""The network of `sudoku`, which has a vector for each digit of each cell, and shares its weights among them all.

It is told which cells share a row, a column or a box, and that digits are interchangeable. It is not told the rules.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FIRST_DIGIT = 16  # the id of "1" in a tokenizer of bytes
CLUE = 128  # what `grids.fold` adds to a clue's id
UNLIKELY = -30.0  # the logit of every token that is no digit


class UnitLayer(nn.Module):
    """Mixes each candidate with the sums over its cell's other digits, and over its row, its column and its box."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.own = nn.Linear(width, hidden)
        self.cell, self.line, self.box = (nn.Linear(width, hidden, bias=False) for _ in range(3))
        self.out = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Update x (B, bands, rows in a band, stacks, columns in a stack, digits, width)."""
        z = F.rms_norm(x, x.shape[-1:])
        in_row, in_column = z.sum(4, keepdim=True) / 3, z.sum(2, keepdim=True) / 3  # within one box
        row, column, box = in_row.sum(3, keepdim=True), in_column.sum(1, keepdim=True), in_row.sum(2, keepdim=True)
        mixed = self.own(z) + self.cell(z.sum(5, keepdim=True) / 3)
        mixed += self.line(row) + self.box(box)
        mixed += self.line(column)
        update: Tensor = self.out(mixed.relu_())
        return x + update


class SudokuNetwork(nn.Module):
    """Reads a 9x9 or 6x6 grid between a start and an end token. Its state is every candidate's last vector."""

    width = 32
    hidden = 64
    depth = 2

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.state_width = 9 * self.width
        self.kinds = nn.Parameter(
            0.3 * torch.randn(5, self.width)
        )  # masked; drafted or given, as another digit or this
        self.state_gain = nn.Parameter(torch.ones(self.width))
        self.layers = nn.Sequential(*(UnitLayer(self.width, self.hidden) for _ in range(self.depth)))
        self.readout = nn.Parameter(0.1 * torch.randn(self.width))
        self.belief = nn.Parameter(0.5 * torch.randn(self.width))  # adds a candidate's probability to its state

    def forward(self, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        B, L = ids.shape
        if L - 2 not in (36, 81):
            raise ValueError(f"SudokuNetwork reads a grid of 81 or 36 cells, not {L - 2} tokens")
        n = math.isqrt(L - 2)
        cells = ids[:, 1:-1, None]
        digit = cells % CLUE - FIRST_DIGIT
        is_this = digit == torch.arange(n, device=ids.device)
        kind = (1 + 2 * (cells >= CLUE) + is_this) * is_this.any(-1, keepdim=True)
        x = F.embedding(kind, self.kinds) + self.state_gain * state[:, 1:-1].unflatten(2, (9, -1))[:, :, :n]
        x = F.rms_norm(self.layers(x.view(B, 3, n // 3, n // 3, 3, n, -1)), (self.width,)).view_as(x)
        digits = x @ self.readout  # (B, cells, n)
        new = (x + digits.softmax(-1)[..., None] * self.belief).flatten(2)
        end_id = self.vocab_size - 4
        logits = F.pad(
            digits - digits.amax(-1, keepdim=True), (FIRST_DIGIT, end_id + 1 - FIRST_DIGIT - n, 1, 1), value=UNLIKELY
        )
        logits[:, -1, end_id] = 0.0
        return logits, F.pad(new, (0, self.state_width - new.shape[2], 1, 1))
