"""Hard Sudoku: a public bank of puzzles, sparse ones of our own, and Peter Norvig's, which are only for testing."""

import random
from functools import cache
from pathlib import Path

from ..common.downloads import PublicFile
from .base import EffortLevels, Example, split_by
from .exact_cover import grid_of, minimal_puzzle, solution_of
from .sudoku import Sudoku, bare_grid, random_symmetry

BANK = PublicFile(
    "grantm/sudoku-exchange-puzzle-bank",
    "63957e92bb9f02432c20583443742337f22b49c2",
    "diabolical.txt",
    "84b626dc1f85c9ccde8b0f2a98bec412bc955bb6b5fdb3b41f955acd69c1169c",
)
NORVIG = PublicFile(
    "norvig/pytudes",
    "414fe258a4181c2a819959d9a29bfcbe4c4b19c7",
    "py/sudoku-top95.txt",
    "b16eff35fbe41fb7b122f21c5c6ba30b85861b47946d33257070df1a69cddd36",
)
SPARSE = Path(__file__).with_name("sparse_puzzles.txt")


@cache
def solved(grid: str) -> Example:
    return Example(grid, solution_of(grid) or "")


@cache
def diabolical(split: str) -> list[str]:
    """Return the bank's puzzles in one split. A puzzle's hash decides its split."""
    grids = (bare_grid(line.split()[1]) for line in BANK.read().decode().splitlines())
    return [grid for grid in grids if split_by(grid) == split]


def norvig_top95() -> list[str]:
    return NORVIG.read().decode().split()


@cache
def sparse() -> list[str]:
    return SPARSE.read_text(encoding="utf-8").split()


class HardSudoku(Sudoku):
    """Trains on the bank and on sparse puzzles. Its held-out puzzles are new ones, and so need no download."""

    name = "sudoku_hard"
    clues = (17, 81)
    # Chosen on validation puzzles. The last two numbers are the passes in a try at refining, and the restarts.
    effort_levels: EffortLevels = ((0.0, 2, 8, 0), (0.7, 2, 24, 0), (0.9, 4, 128, 0), (0.99, 8, 48, 63))

    def draw(self, rng: random.Random, split: str) -> Example:
        """Draw a symmetry of a training puzzle, which in one draw of four gets extra clues, or else a new puzzle."""
        if split != "train":
            return solved(grid_of(minimal_puzzle(rng)))
        example = solved(rng.choice(sparse() if rng.random() < 0.4 else diabolical("train")))
        extra = rng.uniform(-0.9, 0.3)
        cells = zip(example.prompt, example.answer, strict=True)
        prompt = "".join(digit if rng.random() < extra else clue for clue, digit in cells)
        return random_symmetry(Example(prompt, example.answer), self.box, rng)
