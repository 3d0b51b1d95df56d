"""Filling a grid in place. The network reads one token for each cell, and not a prompt followed by an answer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..diffusion.batch import Batch
from ..text.tokenizer import Tokenizer

BLANK = "."


def fold(texts: Tensor, cells: int, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Turn rows of (start, prompt, reply, answer, end) into rows of (start, cells, end), and a mask of their clues.

    A clue is spelled with a byte that no digit uses, so that the network can tell it from a cell that it wrote.
    """
    prompt = texts[:, 1 : cells + 1]
    answer = texts[:, cells + 2 : 2 * cells + 2]
    clue = prompt != tokenizer.encode(BLANK)[0]
    grid = torch.where(clue, (prompt + 128) % 256, answer)
    return F.pad(F.pad(grid, (1, 0), value=tokenizer.start_id), (0, 1), value=tokenizer.end_id), F.pad(clue, (1, 1))


def grid_batch(batch: Batch, cells: int, tokenizer: Tokenizer) -> Batch:
    """Fold a batch of prompts and answers into grids, in which the clues are not scored."""
    x0, clue = fold(batch.x0, cells, tokenizer)
    return Batch(x0, ~clue & (x0 != tokenizer.start_id), batch.mask_id, batch.end_id)


@dataclass(frozen=True)
class GridDenoiser:
    """Adapts a network that reads a grid to decoders that see a prompt and an answer."""

    denoise_cells: Callable[[Tensor], Tensor]
    cells: int
    tokenizer: Tokenizer
    context: int

    def denoise(self, xt: Tensor) -> Tensor:
        logits = self.denoise_cells(fold(xt, self.cells, self.tokenizer)[0])
        return F.pad(logits, (0, 0, self.cells + 1, 0))
