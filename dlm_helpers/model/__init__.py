"""The text-level object that users hold, and the ways to get one."""

from .decoders import register_decoder
from .drafters import train_drafter
from .effort import EffortWarning
from .generation import Generation, UnsolvedWarning
from .loading import load
from .model import Model
from .prompts import UnfamiliarPromptWarning
from .runners import runner_for
from .training import train, train_twins

__all__ = [
    "EffortWarning",
    "Generation",
    "Model",
    "UnfamiliarPromptWarning",
    "UnsolvedWarning",
    "load",
    "register_decoder",
    "runner_for",
    "train",
    "train_drafter",
    "train_twins",
]
