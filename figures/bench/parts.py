"""The one table of what `dlm bench` can measure."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import (
    costs,
    drafting,
    hard_sudoku,
    int8,
    jobs,
    objectives,
    races,
    refinement,
    resources,
    scarce,
    schemas,
    serving,
)


class Part(NamedTuple):
    """Pairs a function that measures with the one that describes its result."""

    measure: Callable[..., dict[str, Any]]  # takes a device, and perhaps `modes`, `count`, `file` or `schemas`
    describe: Callable[[dict[str, Any]], str]
    usual: bool = True  # or else it must be asked for, since it downloads, trains or takes long

    def run(self, device: str | None, **options: Any) -> dict[str, Any]:
        """Measure, with those of the options that were given and that this part takes."""
        taken = inspect.signature(self.measure).parameters
        return self.measure(device, **{name: value for name, value in options.items() if name in taken and value})


PARTS = {
    **{
        name: Part(partial(races.bench_race, name), partial(races.describe_race, name), usual=name in races.RACES)
        for name in (*races.RACES, "sudoku")
    },
    "costs": Part(costs.bench_costs, costs.describe_costs),
    "scaling": Part(costs.bench_scaling, costs.describe_scaling),
    "overhead": Part(costs.bench_overhead, costs.describe_overhead),
    "memory": Part(resources.bench_memory, resources.describe_memory),
    "likelihood": Part(objectives.bench_likelihood, objectives.describe_likelihood),
    "startup": Part(resources.bench_startup, resources.describe_startup),
    "calls": Part(jobs.bench_calls, jobs.describe_calls, usual=False),
    "job": Part(jobs.bench_job, jobs.describe_job, usual=False),
    "int8": Part(int8.bench_int8, int8.describe_int8, usual=False),
    "pretrained": Part(drafting.bench_pretrained, drafting.describe_pretrained, usual=False),
    "pretrained_large": Part(drafting.bench_pretrained_large, drafting.describe_pretrained, usual=False),
    "large_lead": Part(drafting.bench_large_lead, drafting.describe_large_lead, usual=False),
    "serving": Part(serving.bench_serving, serving.describe_serving, usual=False),
    "schemas": Part(schemas.bench_schemas, schemas.describe_schemas, usual=False),
    "editing": Part(drafting.bench_editing, drafting.describe_editing, usual=False),
    "corpus": Part(resources.bench_corpus, resources.describe_corpus, usual=False),
    "limits": Part(resources.bench_limits, resources.describe_limits, usual=False),
    "hard_sudoku": Part(hard_sudoku.bench_hard_sudoku, hard_sudoku.describe_hard_sudoku, usual=False),
    "refinement": Part(refinement.bench_refinement, refinement.describe_refinement, usual=False),
    "scarce": Part(scarce.bench_scarce, scarce.describe_scarce, usual=False),
    "objectives": Part(objectives.bench_objectives, objectives.describe_objectives, usual=False),
    "training": Part(objectives.bench_training, objectives.describe_training, usual=False),
}


def describe_part(name: str, report: dict[str, Any]) -> str:
    """Return the result of the part `name` as Markdown."""
    return PARTS[name].describe(report)
