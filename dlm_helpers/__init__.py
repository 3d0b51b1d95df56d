"""Diffusion language models to learn from, test and borrow. `README.md` in this folder is the reference."""

from . import _moved
from .decoding import (
    Ability,
    Autoregressive,
    Decoder,
    Diffusion,
    Drafted,
    Editing,
    NgramDrafting,
    Overlapped,
    Remasking,
    SlidingWindow,
    Speculative,
    TauLeaping,
)
from .measure import compare
from .measure.report import Comparison
from .model import (
    EffortWarning,
    Generation,
    Model,
    UnfamiliarPromptWarning,
    load,
    register_decoder,
    train,
    train_drafter,
    train_twins,
)
from .records import Data
from .records.task import register_task
from .tasks import Example, Task, task
from .training import RECIPES, Objective, Recipe, register_objective

__all__ = [
    "RECIPES",
    "Ability",
    "Autoregressive",
    "Data",
    "Decoder",
    "Diffusion",
    "Drafted",
    "Editing",
    "EffortWarning",
    "Example",
    "Generation",
    "Model",
    "NgramDrafting",
    "Objective",
    "Overlapped",
    "Recipe",
    "Remasking",
    "SlidingWindow",
    "Speculative",
    "Task",
    "TauLeaping",
    "UnfamiliarPromptWarning",
    "compare",
    "load",
    "register_decoder",
    "register_objective",
    "register_task",
    "task",
    "train",
    "train_drafter",
    "train_twins",
]


# How results show themselves in a notebook. `display` is imported only then, since it needs IPython and matplotlib.
def _play(out: Generation) -> bytes:
    from .display import animate

    return animate(out).gif


def _present(report: Comparison) -> None:
    from .display.reports import present

    present(report)


Generation.player = _play
Comparison.presenter = _present
_moved.install()
__getattr__ = _moved.moved_module
