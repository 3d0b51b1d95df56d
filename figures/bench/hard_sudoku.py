"""The shipped `sudoku` at each level of effort, on easy and hard puzzles, beside an ordinary solver."""

import statistics
import time
import warnings
from typing import Any

from dlm_helpers.measure.intervals import wilson_interval
from dlm_helpers.model import Model, UnsolvedWarning
from dlm_helpers.model.loading import load
from dlm_helpers.tasks.base import EFFORTS, task
from dlm_helpers.tasks.exact_cover import solution_of
from dlm_helpers.tasks.hard_sudoku import diabolical, norvig_top95

from .tables import Column, paragraphs, table

NO_GUESSES = "high, without guesses"
SOLVER = "an ordinary solver"
COLUMNS = (
    Column("Solved", "solved", ".1%"),
    Column("Count", "count"),
    Column("Mean passes", "passes", ".0f"),
    Column("Median ms", "median_seconds", ".1f", scale=1000),
    Column("Mean ms", "mean_seconds", ".1f", scale=1000),
)


def puzzle_sets(count: int) -> dict[str, list[str]]:
    return {
        "easy": [each.prompt for each in task("sudoku").examples(count, "test")],
        "diabolical": diabolical("test")[:count],
        "Norvig's top 95": norvig_top95()[:count],
    }


def share(solved: list[bool]) -> dict[str, Any]:
    return {"solved": wilson_interval(sum(solved), len(solved)), "count": f"{sum(solved)} of {len(solved)}"}


def summary(solved: list[bool], seconds: list[float]) -> dict[str, Any]:
    return share(solved) | {"median_seconds": statistics.median(seconds), "mean_seconds": statistics.fmean(seconds)}


def at_effort(model: Model, puzzles: list[str], effort: str) -> dict[str, Any]:
    """Solve one puzzle at a time. The task's checker sees only the finished answer."""
    with warnings.catch_warnings(action="ignore", category=UnsolvedWarning):
        outputs = [model.generate(puzzle, effort=effort) for puzzle in puzzles]
    found = summary([out.unsolved is None for out in outputs], [out.seconds for out in outputs])
    settings = {name: getattr(model.decoder(effort=effort), name) for name in ("steps", "restarts")}
    return found | settings | {"passes": statistics.fmean(out.passes for out in outputs)}


def without_guesses(model: Model, puzzles: list[str]) -> dict[str, Any]:
    """Restart as `high` does, but from new noise alone. Each failure takes every try, so this is one untimed batch."""
    with warnings.catch_warnings(action="ignore", category=UnsolvedWarning):
        outputs = model.generate(puzzles, decoder=model.decoder(effort="high", guesses=0), progress=False)
    return share([out.unsolved is None for out in outputs]) | {
        "passes": statistics.fmean(out.passes for out in outputs)
    }


def by_solver(puzzles: list[str]) -> dict[str, Any]:
    solution_of(puzzles[0])  # builds its tables
    solved, seconds = [], []
    for puzzle in puzzles:
        began = time.perf_counter()
        solution = solution_of(puzzle)
        seconds.append(time.perf_counter() - began)
        solved.append(task("sudoku").unsolved(puzzle, solution or "") is None)
    return summary(solved, seconds)


def bench_hard_sudoku(device: str | None, count: int = 300) -> dict[str, Any]:
    model = load("sudoku", device, dtype="float32")
    return {
        name: {effort: at_effort(model, puzzles, effort) for effort in EFFORTS}
        | {NO_GUESSES: without_guesses(model, puzzles), SOLVER: by_solver(puzzles)}
        for name, puzzles in puzzle_sets(count).items()
    }


def describe_hard_sudoku(report: dict[str, Any]) -> str:
    levels = (
        "`{0}` has up to {steps} passes and {restarts} restarts".format(each, **report["easy"][each])
        for each in EFFORTS
    )
    rows = {f"{name}, {label}": row for name, own in report.items() for label, row in own.items()}
    return paragraphs("; ".join(levels) + ".", table("Puzzles and effort", rows, *COLUMNS))
