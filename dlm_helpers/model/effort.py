"""The effort dial: how much the diffusion decoder refines at each level."""

from ..decoding.base import Ability, Decoder, Effort
from ..decoding.denoising import Diffusion
from ..decoding.editing import Editing
from ..decoding.leaping import TauLeaping
from ..decoding.refining import Refining
from ..tasks.base import EFFORTS, task
from ..training.recipe import Recipe

USUAL_LEVELS = (Effort(0.0, None, 4), Effort(0.5, 1, 16), Effort(0.9, 2, 64), Effort(0.99, 8, 256))


class EffortWarning(UserWarning):
    """An effort was asked for where it can change nothing."""


def require_effort(effort: object) -> None:
    if effort is not None and effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")


def effort_level(recipe: Recipe, effort: str) -> Effort:
    """Return the settings of a level of effort, from the task's own levels if it has any."""
    require_effort(effort)
    index = EFFORTS.index(effort)
    own = task(recipe.task).effort_levels if recipe.task else ()
    given = own[index] if own else ()
    return Effort(*given, *USUAL_LEVELS[index][len(given) :])


def effort_decoder(recipe: Recipe, effort: str, edit: bool = False) -> Decoder:
    """Return the diffusion decoder for a level of effort.

    It edits if the model can and the level has reviews, unless the model reveals in order. `edit` edits regardless.
    """
    level = effort_level(recipe, effort)
    if Ability.SCORES in recipe.abilities:
        return TauLeaping(steps=level.steps)
    if Ability.MASKS not in recipe.abilities and Ability.REFINES in recipe.abilities:
        return Refining(steps=level.steps, restarts=level.restarts)
    in_order = recipe.reveals_in_order
    reviews = level.reviews is not None and not in_order
    if Ability.EDITS in recipe.abilities and (edit or reviews):
        return Editing(threshold=level.threshold, reviews=level.reviews or 0, in_order=in_order)
    return Diffusion(threshold=level.threshold, in_order=in_order)
