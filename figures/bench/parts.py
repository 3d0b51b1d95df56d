"""The one table of what `dlm bench` can measure."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .calls import bench_calls, describe_calls
from .corpus import bench_corpus
from .costs import bench_costs
from .drafting import bench_pretrained, bench_pretrained_large
from .editing import bench_editing, describe_editing
from .int8 import bench_int8, describe_int8
from .job import bench_job, describe_job
from .likelihood import bench_likelihood, bench_training
from .limits import bench_limits, describe_limits
from .memory import bench_memory
from .objectives import bench_objectives
from .overhead import bench_overhead
from .races import RACES, bench_race
from .scaling import bench_scaling
from .schemas import bench_schemas, describe_schemas
from .startup import bench_startup
from .tables import (
    describe_corpus,
    describe_costs,
    describe_likelihood,
    describe_memory,
    describe_objectives,
    describe_overhead,
    describe_pretrained,
    describe_race,
    describe_scaling,
    describe_startup,
    describe_training,
)


class Part(NamedTuple):
    measure: Callable[..., dict[str, Any]]  # of a device, and perhaps of `modes`, `count`, `file` or `folder`
    describe: Callable[[dict[str, Any]], str]
    usual: bool = True  # or else it must be asked for, since it downloads, trains or takes long

    def run(self, device: str | None, **options: Any) -> dict[str, Any]:
        taken = inspect.signature(self.measure).parameters
        return self.measure(device, **{name: value for name, value in options.items() if name in taken and value})


PARTS = {
    **{name: Part(partial(bench_race, name), partial(describe_race, name)) for name in RACES},
    "costs": Part(bench_costs, describe_costs),
    "scaling": Part(bench_scaling, describe_scaling),
    "overhead": Part(bench_overhead, describe_overhead),
    "memory": Part(bench_memory, describe_memory),
    "likelihood": Part(bench_likelihood, describe_likelihood),
    "startup": Part(bench_startup, describe_startup),
    "calls": Part(bench_calls, describe_calls, usual=False),
    "job": Part(bench_job, describe_job, usual=False),
    "int8": Part(bench_int8, describe_int8, usual=False),
    "pretrained": Part(bench_pretrained, describe_pretrained, usual=False),
    "pretrained_large": Part(bench_pretrained_large, describe_pretrained, usual=False),
    "schemas": Part(bench_schemas, describe_schemas, usual=False),
    "editing": Part(bench_editing, describe_editing, usual=False),
    "corpus": Part(bench_corpus, describe_corpus, usual=False),
    "limits": Part(bench_limits, describe_limits, usual=False),
    "objectives": Part(partial(bench_objectives, folder=Path("runs", "objectives")), describe_objectives, usual=False),
    "training": Part(bench_training, describe_training, usual=False),
}


def describe_part(name: str, report: dict[str, Any]) -> str:
    return PARTS[name].describe(report)
