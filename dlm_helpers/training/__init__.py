"""Objectives, recipes, the training loop and checkpoints."""

from .objectives import Objective, register_objective
from .recipe import Recipe
from .recipes import RECIPES

__all__ = ["RECIPES", "Objective", "Recipe", "register_objective"]
