"""Objectives, recipes, the training loop and checkpoints.

A `Recipe` says what to train. `sources` and `pairs` make its batches, `trainer` builds its network and its loss, and
`loop` takes the steps. `state` holds what resuming needs, and `checkpoint` what the finished model needs.
"""

from .networks import register_network
from .objectives import Objective, register_objective
from .policy import Policy, prompts_of
from .recipe import Recipe
from .recipes import RECIPES

__all__ = ["RECIPES", "Objective", "Policy", "Recipe", "prompts_of", "register_network", "register_objective"]
