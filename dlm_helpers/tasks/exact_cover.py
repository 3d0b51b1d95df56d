"""An ordinary solver for 9x9 Sudoku, and a search for sparse puzzles. They make data, and no decoder uses them.

A grid is solved when each of 324 constraints is met once: a cell has a digit, or a row, column or box has a given
digit. One integer holds them all, with nine bits for the choices that could still meet each, and a guard bit above
those. So a few operations on that integer look at every constraint at once.
"""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, count, islice

Choice = int  # 9 * cell + digit - 1
LOWEST = sum(1 << 10 * constraint for constraint in range(324))
GUARDS = LOWEST << 9
MOST_SOLUTIONS = 100  # a swap is given up if the grid has this many without the clue


@cache
def bits_of(choice: Choice) -> list[int]:
    """Return where a choice stands in each of its four constraints."""
    cell, digit = divmod(choice, 9)
    row, column = divmod(cell, 9)
    box, place = row // 3 * 3 + column // 3, row % 3 * 3 + column % 3
    units = ((9 + row, column), (18 + column, row), (27 + box, place))
    return [10 * cell + digit, *(10 * (9 * unit + digit) + at for unit, at in units)]


@cache
def tables() -> tuple[dict[int, Choice], list[int]]:
    """Return the choice at each bit, and the bits that each choice leaves: not its rivals', nor its guards."""
    choice_at = {bit: choice for choice in range(729) for bit in bits_of(choice)}
    leaves = []
    for choice in range(729):
        firsts = [bit // 10 * 10 for bit in bits_of(choice)]
        gone = {bit for first in firsts for at in range(9) for bit in bits_of(choice_at[first + at])}
        leaves.append((1 << 3240) - 1 - sum(1 << bit for bit in gone | {first + 9 for first in firsts}))
    return choice_at, leaves


def solutions(
    clues: Iterable[Choice], banned: Choice | None = None, rng: random.Random | None = None, guess: bool = True
) -> Iterator[list[Choice]]:
    """Yield each full grid, by backtracking on the constraint with the fewest choices. `rng` shuffles the guesses."""
    choice_at, leaves = tables()
    chosen = list(clues)
    state = (1 << 3240) - 1 - (0 if banned is None else sum(1 << bit for bit in bits_of(banned)))
    for clue in chosen:
        if not state >> bits_of(clue)[0] & 1:
            return
        state &= leaves[clue]
    waiting = [(state, chosen)]
    while waiting:
        state, chosen = waiting.pop()
        while unmet := state & GUARDS:
            rest = state
            while (lowered := rest - (unmet >> 9)) & unmet == unmet:  # drop one choice from each, until one has none
                rest &= lowered
            first = (unmet & ~lowered).bit_length() - 10
            bits = state >> first & 511
            if bits.bit_count() != 1:
                options = [choice_at[first + at] for at in range(9) if bits >> at & 1 and guess]
                options = rng.sample(options, len(options)) if rng else options
                waiting += [(state & leaves[option], [*chosen, option]) for option in options]
                break
            chosen.append(choice_at[first + bits.bit_length() - 1])
            state &= leaves[chosen[-1]]
        else:
            yield chosen


def choices_of(grid: str) -> list[Choice]:
    return [9 * cell + int(digit) - 1 for cell, digit in enumerate(grid) if digit not in ".0"]


def grid_of(choices: Iterable[Choice]) -> str:
    digits = {choice // 9: str(choice % 9 + 1) for choice in choices}
    return "".join(digits.get(cell, ".") for cell in range(81))


def solution_of(grid: str) -> str | None:
    """Return a solution of a grid of 81 characters, or None if it has none."""
    return next(map(grid_of, solutions(choices_of(grid))), None)


def without_spare_clues(clues: list[Choice], rng: random.Random) -> list[Choice]:
    """Remove, in a random order, each clue that the solution stays unique without."""
    for clue in rng.sample(clues, len(clues)):
        fewer = [each for each in clues if each != clue]
        if not any(solutions(fewer, banned=clue)):
            clues = fewer
    return clues


def needs_a_guess(clues: list[Choice]) -> bool:
    """Return whether single candidates alone, of a cell or of a unit, fail to solve a puzzle."""
    return not any(solutions(clues, guess=False))


def minimal_puzzle(rng: random.Random) -> list[Choice]:
    """Return a random puzzle that has no spare clue and needs a guess. It has about 24 clues."""
    while not needs_a_guess(clues := without_spare_clues(next(solutions([], rng=rng)), rng)):
        pass
    return clues


def sparse_puzzles(seed: int, steps: int = 2500) -> Iterator[str]:
    """Walk towards fewer clues, by swapping one at each step and removing any that are then spare.

    It yields the puzzles on the way that need a guess, and leaves those for an easier one only to lose a clue.
    """
    rng = random.Random(f"sparse {seed}")
    clues = minimal_puzzle(rng)
    for _ in range(steps):
        dropped, *kept = rng.sample(clues, len(clues))
        grids = list(islice(solutions(kept), MOST_SOLUTIONS))
        counts = Counter(choice for grid in grids for choice in grid)
        deciding = sorted(choice for choice, times in counts.items() if times == 1 and choice != dropped)
        if deciding and len(grids) < MOST_SOLUTIONS:
            new = without_spare_clues([*kept, rng.choice(deciding)], rng)
            if hard := needs_a_guess(new):
                yield grid_of(new)
            if hard or len(new) < len(clues) or not needs_a_guess(clues):
                clues = new


if __name__ == "__main__":  # this writes sparse_puzzles.txt, in about five minutes
    ends_of_walks = (list(dict.fromkeys(sparse_puzzles(walk)))[-80:] for walk in count())
    print(*islice(chain.from_iterable(ends_of_walks), 1700), sep="\n")
