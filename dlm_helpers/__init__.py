"""Diffusion language models to learn from, test and borrow. `README.md` in this folder is the manual."""

from .decoding import (
    Ability,
    Autoregressive,
    Decoder,
    Diffusion,
    Drafted,
    DraftTree,
    Editing,
    NgramDrafting,
    Overlapped,
    PromptLookup,
    Remasking,
    SlidingWindow,
    Speculative,
    TauLeaping,
)
from .measure import compare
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
from .posttraining import distill, reinforce
from .records import Data
from .tasks import Example, Task, task
from .tasks.base import register_task
from .training import RECIPES, Objective, Recipe, register_objective

__all__ = [
    "RECIPES",
    "Ability",
    "Autoregressive",
    "Data",
    "Decoder",
    "Diffusion",
    "DraftTree",
    "Drafted",
    "Editing",
    "EffortWarning",
    "Example",
    "Generation",
    "Model",
    "NgramDrafting",
    "Objective",
    "Overlapped",
    "PromptLookup",
    "Recipe",
    "Remasking",
    "SlidingWindow",
    "Speculative",
    "Task",
    "TauLeaping",
    "UnfamiliarPromptWarning",
    "compare",
    "distill",
    "load",
    "register_decoder",
    "register_objective",
    "register_task",
    "reinforce",
    "task",
    "train",
    "train_drafter",
    "train_twins",
]
