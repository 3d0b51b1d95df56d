"""Old import paths, which keep working. New code should use the new ones."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {  # a module that is gone -> those that now have its names
    "devices": "common.devices",
    "efforts": "model.effort",
    "generation": "model.generation",
    "jupyter": "cli.jupyter",
    "loading": "model.loading model.drafters model.training",
    "prompting": "model.prompts",
    "shipped": "common.shipped",
    "measure.bench": "bench.races bench.likelihood bench.startup",
    "measure.contest": "bench.contest measure.lineup",
    "measure.corpus": "bench.corpus",
    "measure.costs": "bench.costs",
    "measure.decision": "measure.comparison",
    "measure.drafting": "bench.drafting",
    "measure.objectives": "bench.objectives",
    "measure.overhead": "bench.overhead",
    "measure.peers": "bench.peers",
    "measure.results": "bench.results",
    "measure.rivals": "bench.rivals",
    "measure.scaling": "bench.scaling",
    "measure.tables": "bench.tables bench.parts measure.cells",
    "pretrained.drafter": "drafter.network",
    "pretrained.lookup": "drafter.lookup",
    "tasks.base": "records.task",
    "tasks.working": "tasks.chain_of_thought",
    "training.custom": "common.functions",
    "training.files": "common.files",
    "transformer.compiled": "transformer.fast.compiled",
    "transformer.graphs": "transformer.fast.graphs",
    "transformer.packed": "transformer.fast.packed",
}


class MovedModules(MetaPathFinder, Loader):
    """Python asks it last, for a module that no file provides."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for new in MOVED[module.__name__.partition(".")[2]].split():
            names = vars(importlib.import_module(f".{new}", __package__))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})


def install() -> None:
    sys.meta_path.append(MovedModules())


def moved_module(name: str) -> ModuleType:
    """For `dlm_helpers.devices`, where only the package was imported."""
    if name not in MOVED:
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __package__)
