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
    Refining,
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
    UnsolvedWarning,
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
from .training import RECIPES, Objective, Recipe, register_network, register_objective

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
    "Refining",
    "Remasking",
    "SlidingWindow",
    "Speculative",
    "Task",
    "TauLeaping",
    "UnfamiliarPromptWarning",
    "UnsolvedWarning",
    "compare",
    "distill",
    "load",
    "register_decoder",
    "register_network",
    "register_objective",
    "register_task",
    "reinforce",
    "task",
    "train",
    "train_drafter",
    "train_twins",
]
