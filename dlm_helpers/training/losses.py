"""From a recipe to the function that its run minimises."""

from dataclasses import replace
from functools import partial

from ..diffusion import ar_loss, block_loss, editing_loss, joint_loss, mdlm_loss, sedd_loss
from ..diffusion.batch import Objective
from ..diffusion.schedules import SCHEDULES
from .custom import STORED_PREFIX
from .recipes import OPENING_TOKENS, Recipe


def objective_of(recipe: Recipe) -> Objective:
    for name, value in (("loss", recipe.loss), ("schedule", recipe.schedule)):
        if isinstance(value, str) and value.startswith(STORED_PREFIX):
            raise ValueError(f"a checkpoint stores no code, so pass the function {value.split()[1]} again, as {name}=")
    if callable(recipe.loss):
        return recipe.loss
    schedule = SCHEDULES[recipe.schedule] if isinstance(recipe.schedule, str) else recipe.schedule
    joint = {name: getattr(recipe, name) for name in ("block_size", "blocks", "diffusion_weight", "wrong_tokens")}
    losses: dict[str, Objective] = {
        "ar": ar_loss,
        "mdlm": partial(editing_loss, wrong_tokens=recipe.wrong_tokens)
        if recipe.wrong_tokens
        else partial(mdlm_loss, schedule=schedule),
        "sedd": partial(sedd_loss, noise=recipe.noise, schedule=schedule),
        "block": partial(block_loss, block_size=recipe.block_size),
        "joint": partial(joint_loss, **joint, shifted=recipe.shifted),
    }
    return losses[recipe.objective]


def opening_objective(recipe: Recipe, step: int) -> Objective:
    """The loss at one of `opening_steps`. A joint model's AR mode learns first, and its denoiser soon follows.

    In a long answer that is mostly fixed text, the few tokens that are copied from the prompt can stay at chance for
    thousands of steps. A short opening is soon learned, and then all of the gradient is theirs.
    """
    if step < 0.4 * recipe.opening_steps:
        return ar_loss
    return objective_of(replace(recipe, blocks=min(recipe.blocks, -(-OPENING_TOKENS // recipe.block_size))))
