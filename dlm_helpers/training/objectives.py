"""The table of objectives. Other code reads an entry's fields, and never tests its name."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..common.functions import is_reference
from ..common.settings import NotRegistered
from ..decoding.base import Ability
from ..diffusion.batch import Batch, Network
from ..diffusion.blocks import block_bound, block_loss
from ..diffusion.joint import joint_bound, joint_loss
from ..diffusion.objectives import TokenLoss, ar_loss, ar_nll, editing_loss, mdlm_bound, mdlm_loss, token_losses
from ..diffusion.refinement import uniform_bound, uniform_loss
from ..diffusion.schedules import Schedule
from ..diffusion.sedd import sedd_bound, sedd_loss

SETTINGS: tuple[str, ...] = ("schedule", "noise", "block_size", "blocks", "diffusion_weight", "wrong_tokens")
SETTINGS += ("shifted", "in_order", "mask_share")


def settings_of(function: Callable[..., Any]) -> list[str]:
    """Return the fields of a recipe that a loss or a bound has parameters for."""
    return [name for name in SETTINGS if name in inspect.signature(function).parameters]


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Describes a way to train, and what the trained model can do. The defaults are those of masked diffusion."""

    loss: Callable[..., Tensor]  # (network, batch, generator) -> nats for each scored token
    bound: Callable[..., Tensor] = mdlm_bound  # (network, batch, generator, draws=) -> nats for each sequence
    attention: Literal["causal", "block", "full"] = "full"  # over finished text
    abilities: Collection[Ability] = (Ability.MASKS, Ability.ANY_CANVAS)
    decoder: str = "diffusion"  # the default one
    diffusion_bound: Callable[..., Tensor] | None = None  # of its diffusion mode, if `bound` is of its AR mode

    def __post_init__(self) -> None:
        if not (callable(self.loss) and callable(self.bound)):
            raise ValueError("an objective's loss and bound must be functions")
        if self.attention not in ("causal", "block", "full"):
            raise ValueError(f"attention must be 'causal', 'block' or 'full', not {self.attention!r}")
        if (Ability.NEXT_TOKEN in self.abilities) != (self.attention == "causal"):
            raise ValueError("Ability.NEXT_TOKEN and attention='causal' go together")

    @property
    def has_both_modes(self) -> bool:
        """Return whether the model both predicts the next token and fills masks."""
        return Ability.NEXT_TOKEN in self.abilities and Ability.MASKS in self.abilities

    def takes(self, setting: str) -> bool:
        """Return whether a recipe's `setting` has an effect under this objective."""
        by_kind = {
            "ar_steps": self.has_both_modes,
            "self_conditioning": self.attention == "full",
            "network": self.attention == "full" and Ability.SCORES not in self.abilities,
            "rollout": Ability.REFINES in self.abilities,
        }
        return by_kind[setting] if setting in by_kind else setting in settings_of(self.loss)


def exact_nats(network: Network, batch: Batch, generator: torch.Generator, draws: int) -> Tensor:
    """Return a causal model's exact negative log-likelihood, with the signature of a bound."""
    return ar_nll(network, batch)


def masked_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    schedule: Schedule,
    wrong_tokens: float,
    token_loss: TokenLoss = token_losses,
) -> Tensor:
    """Return the MDLM loss, or the editing loss if some visible tokens are wrong."""
    if wrong_tokens:
        return editing_loss(network, batch, generator, wrong_tokens, token_loss)
    return mdlm_loss(network, batch, generator, schedule, token_loss)


OBJECTIVES = {
    "ar": Objective(
        loss=ar_loss, bound=exact_nats, attention="causal", abilities=(Ability.NEXT_TOKEN,), decoder="autoregressive"
    ),
    "mdlm": Objective(loss=masked_loss, bound=mdlm_bound),
    "sedd": Objective(loss=sedd_loss, bound=sedd_bound, abilities=(Ability.SCORES, Ability.MASKS), decoder="tweedie"),
    "uniform": Objective(
        loss=uniform_loss, bound=uniform_bound, abilities=(Ability.REFINES, Ability.ANY_CANVAS), decoder="refining"
    ),
    "block": Objective(loss=block_loss, bound=block_bound, attention="block", abilities=(Ability.MASKS,)),
    "joint": Objective(
        loss=joint_loss,
        bound=exact_nats,
        diffusion_bound=joint_bound,
        attention="causal",
        abilities=(Ability.NEXT_TOKEN, Ability.MASKS),
        decoder="speculative",
    ),
}
BUILT_IN = frozenset(OBJECTIVES)


def register_objective(name: str, objective: Objective) -> None:
    """Let recipes and checkpoints use an objective by `name`. It replaces any of yours with that name."""
    if not isinstance(name, str) or not isinstance(objective, Objective):
        raise ValueError("register_objective takes a name and a dlm.Objective")
    if name in BUILT_IN:
        raise ValueError(f"{name!r} is the name of a built-in objective; choose another")
    OBJECTIVES[name] = objective


def find_objective(name: Any) -> Objective:
    if callable(name) or is_reference(name):
        raise ValueError("pass your function as loss=, with objective= naming the kind of model that it trains")
    if not isinstance(name, str) or name not in OBJECTIVES:
        raise NotRegistered(
            f"objective must be one of {', '.join(OBJECTIVES)}, not {name!r}. dlm.register_objective adds one"
        )
    return OBJECTIVES[name]


def objectives_where(condition: Callable[[Objective], bool]) -> str:
    """Return the names of the objectives that meet a condition, as text for an error message."""
    return " or ".join(repr(name) for name, objective in OBJECTIVES.items() if condition(objective))
