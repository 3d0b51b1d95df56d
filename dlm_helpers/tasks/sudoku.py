"""Sudoku with unique solutions. A prompt is the grid row by row, with `.` or `0` for a blank."""

import random
import re
from functools import cache
from itertools import product
from operator import itemgetter

from .base import EffortLevels, Example, Task

Box = tuple[int, int]  # its rows and columns
TRAINING_PUZZLES = 2048


@cache
def units_of_cells(box: Box) -> list[tuple[int, int, int]]:
    """Return each cell's row, column and box. For a side of n, they are numbered from 0, n and 2n."""
    rows, columns = box
    n = rows * columns
    return [(r, n + c, 2 * n + r // rows * rows + c // columns) for r, c in product(range(n), repeat=2)]


def solve(grid: list[int], box: Box, rng: random.Random, banned: tuple[int, int] = (-1, 0)) -> list[int] | None:
    """Return a random solution without the `banned` (cell, digit), by backtracking, or None. 0 is a blank."""
    n = box[0] * box[1]
    units = units_of_cells(box)
    grid = grid.copy()
    used = [0] * 3 * n  # for each row, column and box, a bit for each digit that it holds
    digits = 2 ** (n + 1) - 2  # the bits of 1 to n
    for digit, cell_units in zip(grid, units, strict=True):
        for unit in cell_units if digit else ():
            if used[unit] >> digit & 1:
                return None
            used[unit] |= 1 << digit

    def search(blanks: list[int]) -> bool:
        if not blanks:
            return True
        fewest = n + 1  # branch on the blank with the fewest options
        for blank in blanks:
            r, c, b = units[blank]
            free = digits & ~(used[r] | used[c] | used[b] | (blank == banned[0]) << banned[1])
            if free.bit_count() < fewest:
                cell = blank
                options = free
                fewest = free.bit_count()
                if fewest <= 1:
                    break
        rest = [blank for blank in blanks if blank != cell]
        choices = [digit for digit in range(1, n + 1) if options >> digit & 1]
        rng.shuffle(choices)
        for digit in choices:
            grid[cell] = digit
            for unit in units[cell]:
                used[unit] ^= 1 << digit
            if search(rest):
                return True
            for unit in units[cell]:
                used[unit] ^= 1 << digit
        return False

    blanks = sorted((cell for cell, digit in enumerate(grid) if not digit), key=lambda cell: cell != banned[0])
    return grid if search(blanks) else None


def new_puzzle(box: Box, clues: int, rng: random.Random) -> Example:
    """Fill a random grid, then blank cells in random order, each only if the solution stays unique."""
    cells = len(units_of_cells(box))
    while solution := solve([0] * cells, box, rng):
        grid = solution.copy()
        for cell in rng.sample(range(cells), cells):
            grid[cell] = 0
            if solve(grid, box, rng, banned=(cell, solution[cell])):
                grid[cell] = solution[cell]
            if cells - grid.count(0) == clues:
                return Example("".join(map(str, grid)).replace("0", "."), "".join(map(str, solution)))
    raise AssertionError("an empty grid always has a solution")


@cache
def training_puzzle(box: Box, clues: tuple[int, int], index: int) -> Example:
    rng = random.Random(f"training puzzle {box} {index}")
    return new_puzzle(box, rng.randint(*clues), rng)


def random_symmetry(example: Example, box: Box, rng: random.Random) -> Example:
    """Return the puzzle with its digits renamed, and its rows and columns shuffled so that the boxes are kept."""
    n = box[0] * box[1]

    def shuffled(count: int) -> list[int]:
        return sorted(range(count), key=lambda _: rng.random())

    rows, columns = ([band * size + line for band in shuffled(n // size) for line in shuffled(size)] for size in box)
    down, across = (1, n) if box[0] == box[1] and rng.random() < 0.5 else (n, 1)
    move = itemgetter(*[r * down + c * across for r in rows for c in columns])
    rename = {ord("1") + old: ord("1") + new for old, new in enumerate(shuffled(n))}
    return Example(*("".join(move(text)).translate(rename) for text in (example.prompt, example.answer)))


def bare_grid(text: str) -> str:
    """Return a grid's cells alone, without white space or drawn lines, and with `.` for each blank."""
    return re.sub(r"[\s+|=\-\u2500-\u257f]", "", text).replace("0", ".")


class Sudoku(Task):
    name = "sudoku"
    box = (3, 3)
    clues = (30, 36)
    cells = 81
    symbols = "19"
    max_new_tokens = 82
    sample_size = 64
    effort_levels: EffortLevels = ((0.0, 2), (0.7, 2), (0.9, 4), (0.99, 8))  # chosen on validation examples

    def draw(self, rng: random.Random, split: str) -> Example:
        """Draw a new puzzle, or for training a symmetry of one from a fixed stock, since making one is slow."""
        if split == "train":
            return random_symmetry(
                training_puzzle(self.box, self.clues, rng.randrange(TRAINING_PUZZLES)), self.box, rng
            )
        return new_puzzle(self.box, rng.randint(*self.clues), rng)

    @property
    def spacing(self) -> list[str]:
        down, across = self.box
        return [
            (" " if column % across else "   ") if column else "" if not row else "\n" if row % down else "\n\n"
            for row, column in product(range(down * across), repeat=2)
        ]

    def prepare(self, prompt: str, effort: str = "high") -> str:
        """Return the grid as one character for each cell. White space and drawn lines are ignored."""
        grid = bare_grid(prompt)
        side = self.box[0] * self.box[1]
        if odd := set(grid) - set(".123456789"[: side + 1]):
            raise ValueError(f"a grid holds the digits 1 to {side}, and . or 0 for a blank, but this has {min(odd)!r}")
        if len(grid) != self.cells:
            raise ValueError(f"a grid has {self.cells} cells, but this has {len(grid)}")
        return grid

    def clash(self, grid: str) -> str | None:
        """Describe the first digit that occurs twice in a row, column or box, or return None."""
        seen = set()
        side = self.box[0] * self.box[1]
        for digit, units in zip(grid, units_of_cells(self.box), strict=True):
            for unit in units if digit != "." else ():
                if (unit, digit) in seen:
                    return f"{('row', 'column', 'box')[unit // side]} {unit % side + 1} has two {digit}s"
                seen.add((unit, digit))
        return None

    def unsolved(self, prompt: str, answer: str) -> str | None:
        grid = bare_grid(answer)
        if not re.fullmatch(f"[{'-'.join(self.symbols)}]{{{self.cells}}}", grid):
            return "the answer is not a full grid"
        if any(clue not in (".", digit) for clue, digit in zip(self.prepare(prompt), grid, strict=True)):
            return "the answer changes a clue"
        return self.clash(grid)

    def check(self, example: Example, answer: str) -> bool:
        """Return whether `answer` is a full grid that keeps the clues and breaks no rule."""
        return self.unsolved(example.prompt, answer) is None

    def unfamiliar(self, prompt: str) -> str | None:
        grid = self.prepare(prompt)
        if clash := self.clash(grid):
            return f"it has no solution, since {clash}"
        if (count := self.cells - grid.count(".")) < self.clues[0]:
            return f"it has {count} clues, and the examples have {self.clues[0]} to {self.clues[1]}"
        return None


class SmallSudoku(Sudoku):
    name = "sudoku6"
    box = (2, 3)
    clues = (12, 16)
    cells = 36
    symbols = "16"
    max_new_tokens = 37
    effort_levels = ()
