"""`Recipe`, its limits and its checks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..common.functions import STORED_PREFIX, stored_name
from ..common.hub import is_hub_name
from ..common.settings import convert_numpy_fields, require_positive
from ..decoding.base import LONGEST_BLOCK, Ability
from ..decoding.checks import require_count, require_flags, require_share
from ..diffusion.batch import Loss
from ..diffusion.schedules import SCHEDULES, Schedule, require_schedule
from ..diffusion.sedd import NOISES
from ..tasks.base import task
from ..text.tokenizer import SMALLEST_VOCABULARY
from ..transformer.config import TransformerConfig
from .networks import find_network
from .objectives import Objective, find_objective, objectives_where, settings_of

OPENING_TOKENS = 56
SIZES = {
    "nano": {"width": 64, "layers": 2, "heads": 2, "kv_heads": 2, "mlp_width": 192},
    "micro": {"width": 96, "layers": 6, "heads": 4, "kv_heads": 4, "mlp_width": 192},
    "tiny": {"width": 128, "layers": 4, "heads": 4, "kv_heads": 4, "mlp_width": 320},
    "small": {"width": 160, "layers": 4, "heads": 5, "kv_heads": 5, "mlp_width": 448},
    "10m": {"width": 384, "layers": 6, "heads": 6, "kv_heads": 6, "mlp_width": 1024},
    "40m": {"width": 512, "layers": 12, "heads": 8, "kv_heads": 8, "mlp_width": 1408},
    "125m": {"width": 768, "layers": 16, "heads": 12, "kv_heads": 12, "mlp_width": 2304},
}
SMALLEST = {
    "steps": 1,
    "positions": 1,
    "opening_steps": 0,
    "ar_steps": 0,
    "accumulate": 1,
    "batch_size": 1,
    "context": 16,
    "vocab_size": SMALLEST_VOCABULARY,
    "seed": 0,
    "block_size": 1,
    "blocks": 1,
    "lora": 1,
    "rollout": 0,
}
LARGEST = {
    "context": 8192,
    "vocab_size": 65_536,
    "batch_size": 4096,
    "lora": 512,
    "block_size": LONGEST_BLOCK,
    "blocks": 512,
}
MOST_TOKENS_IN_A_BATCH = 2**19
NO_ROLLOUT = "rollout needs prompts with one right answer. For text, where a draft may rightly differ, give rollout=0"
BUDGETS = ("steps", "minutes", "positions")
# Each is refused under an objective that would ignore it.
OBJECTIVE_SETTINGS: tuple[str, ...] = ("schedule", "noise", "wrong_tokens", "ar_steps", "shifted", "in_order")
OBJECTIVE_SETTINGS += ("self_conditioning", "rollout", "mask_share", "network")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Holds everything that decides what a training run produces.

    Attributes:
        file, task, held_out: The data, and the share of it that is kept for validation and test.
        steps, minutes, positions: The budget; give one. `minutes` excludes loading, and is not repeatable.
        opening_steps: For a task, first steps that read only 56 tokens of each answer.
        ar_steps: For joint, first steps with only the next-token loss.
        context, vocab_size, batch_size: The tokens in a sequence, the most ids, and the sequences in a batch.
        accumulate: The batches in a step. `train` defaults to one for each process.
        learning_rate, weight_decay: For Muon. AdamW trains the other weights at 0.6 of the rate.
        schedule: For mdlm and sedd: "linear", "cosine", or a function from times to the clean share.
        noise: For sedd: "absorbing" or "uniform".
        block_size: For block and joint, the tokens in a noisy block.
        blocks, diffusion_weight: For joint, the noisy blocks in a sequence, and the weight of their loss.
        shifted: For joint, a noisy position predicts the next one.
        in_order: For joint, a mask's loss is weighted by the chance that those before it in its block are right.
        wrong_tokens: For mdlm and joint, the largest share of visible tokens replaced at random, to teach editing.
        learned_positions: Replaces rotary positions, for grids.
        loss: A function of (network, batch, generator). `objective` still decides decoding and scoring.
        pretrained, lora: A published model to start from, and the rank of its adapters.
        keep: Stores the weights with the "best" held-out loss, or the "last".
        self_conditioning: For mdlm, sedd and uniform: each pass also reads the state of the pass before.
        rollout: For uniform, on prompts that have one right answer: trains on the decoder's own drafts, and keeps each
            example for up to this many passes. `keep` then defaults to "last", since one pass says little of them.
        mask_share: For uniform, the share of sequences whose noise has masks, so that the model can also fill masks.
        network: For mdlm and uniform, a class of your own in place of the backbone; see `register_network`.
    """

    file: str | None = None  # with neither a file nor a task, the standard library's source
    task: str | None = None
    held_out: float = 0.1  # the share of `file`: half for validation, and half for the test
    objective: str = "joint"
    size: str = "tiny"
    context: int = 256
    vocab_size: int = 1024
    steps: int | None = None
    minutes: float | None = None  # in place of `steps`; not repeatable
    positions: int | None = None  # in place of either: an amount of compute, such as another run's
    opening_steps: int = 0  # the first of `steps`, which read only the opening of each answer
    ar_steps: int = 0  # joint: the first steps have no noisy blocks, so they learn the task sooner
    batch_size: int = 8
    accumulate: int = 1  # the batches in a step, over all processes
    learning_rate: float = 0.01
    weight_decay: float = 0.1
    seed: int = 0
    schedule: str | Schedule = "linear"
    noise: str = "absorbing"
    block_size: int = 8  # block and joint: the tokens in a noisy block
    blocks: int = 8  # joint: the noisy blocks in a row,
    diffusion_weight: float = 0.3  # and the weight of their loss
    wrong_tokens: float = 0.0  # above 0, the model learns to edit
    learned_positions: bool = False
    loss: str | Loss | None = None  # in place of the objective's own
    pretrained: str | None = None  # a published model to start from: its hub name or folder
    lora: int | None = None  # the rank of adapters, which are trained in place of its weights
    shifted: bool = False  # joint: a noisy position predicts the next one, as a clean one does
    in_order: bool = False  # joint: for a decoder that reveals a block's confident prefix, which becomes its usual one
    start: str | None = None  # a model of ours to start from: its name or folder
    config: TransformerConfig | None = None  # a shape of your own, in place of `size`
    keep: str = "best"  # the weights that are stored: those with the lowest held-out loss, or the "last"
    self_conditioning: bool = False
    rollout: int = 0
    mask_share: float = 0.0
    network: str | None = None

    @property
    def method(self) -> Objective:
        """Return the objective's entry in the table."""
        return find_objective(self.objective)

    @property
    def abilities(self) -> frozenset[Ability]:
        """Return what the trained model can do."""
        abilities = set(self.method.abilities)
        if self.noise == "uniform":
            abilities.discard(Ability.MASKS)
        if self.wrong_tokens:
            abilities.add(Ability.EDITS)
        if self.mask_share:
            abilities |= {Ability.MASKS, Ability.EDITS}
        return frozenset(abilities)

    @property
    def full_attention(self) -> bool:
        return self.method.attention == "full"

    @property
    def timed(self) -> bool:
        """Return whether the network is told the noise level."""
        return Ability.SCORES in self.abilities

    @property
    def causal(self) -> bool:
        """Return whether the model predicts the next token, and so has an exact likelihood."""
        return Ability.NEXT_TOKEN in self.abilities

    @property
    def reveals_in_order(self) -> bool:
        """Return whether blocks are unmasked from the left. A shifted model is far better at the first position."""
        return self.in_order or self.shifted or (self.task is not None and task(self.task).in_order)

    @property
    def in_place(self) -> bool:
        """Return whether the model fills a grid's cells, instead of writing an answer after a prompt."""
        return Ability.ANY_CANVAS in self.abilities and self.task is not None and task(self.task).cells > 0

    def with_settings(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Bind to a loss or a bound those fields of this recipe that it has parameters for."""
        settings = {name: getattr(self, name) for name in settings_of(function)}
        if isinstance(settings.get("schedule"), str):
            settings["schedule"] = SCHEDULES[settings["schedule"]]
        return partial(function, **settings)

    def as_stored(self) -> "Recipe":
        """Return this recipe with names in place of its functions, and with no path of this machine."""
        functions = {name: value for name in ("schedule", "loss") if callable(value := getattr(self, name))}
        names: dict[str, Any] = {name: stored_name(function) for name, function in functions.items()}
        names |= {name: Path(path).name for name in ("file", "start") if (path := getattr(self, name))}
        if self.pretrained and not is_hub_name(self.pretrained):
            names["pretrained"] = Path(self.pretrained).name
        return replace(self, **names)

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        if isinstance(self.config, dict):  # as JSON has it
            object.__setattr__(self, "config", TransformerConfig(**self.config))
        require_flags(learned_positions=self.learned_positions, shifted=self.shifted, in_order=self.in_order)
        require_flags(self_conditioning=self.self_conditioning)
        self._check_choices()
        self._check_refinement()
        self._check_numbers()

    def _check_choices(self) -> None:
        method = self.method
        for name, choices in (("size", tuple(SIZES)), ("noise", NOISES), ("keep", ("best", "last"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name, named in (("schedule", tuple(SCHEDULES)), ("loss", (None,))):
            value = getattr(self, name)
            if not (callable(value) or value in named or str(value).startswith(STORED_PREFIX)):
                raise ValueError(
                    f"{name} must be {', '.join(map(str, named))}, a function or my.py:name, not {value!r}"
                )
        if callable(self.schedule):
            require_schedule(self.schedule)
        for name in OBJECTIVE_SETTINGS:
            if getattr(self, name) != getattr(Recipe, name) and not method.takes(name):
                users = objectives_where(partial(Objective.takes, setting=name))
                raise ValueError(f"{name} applies to objective={users} only, not to {self.objective!r}")
        if not isinstance(self.config, TransformerConfig | None):
            raise ValueError(f"config must be a TransformerConfig, not {type(self.config).__name__}")
        if self.config and self.config.shifted:
            raise ValueError(
                "a config with shifted=True is a published denoiser's; for a joint model, give shifted=True"
            )
        if self.config and self.size != Recipe.size:
            raise ValueError("give size or config, not both")
        if self.schedule != "linear" and (self.loss or self.wrong_tokens):
            raise ValueError(
                "schedule belongs to the objective's usual loss; it has no effect with loss or wrong_tokens"
            )
        if self.file is not None and self.task is not None:
            raise ValueError("give a file or a task, not both")
        if self.pretrained is not None:
            self._check_pretrained()
        elif self.lora is not None:
            raise ValueError("lora adapts a published model, so it needs pretrained=")
        if self.start is not None and not (isinstance(self.start, str) and self.start):
            raise ValueError(f"start must be a model's name or folder, not {self.start!r}")
        if self.opening_steps and not (self.task and self.causal and self.loss is None):
            raise ValueError("opening_steps applies only to a task, with the usual loss of objective='ar' or 'joint'")

    def _check_refinement(self) -> None:
        if self.rollout and self.loss:
            raise ValueError("rollout has a loss of its own, so it cannot be combined with loss")
        if self.rollout and self.file is None and self.task is None:
            raise ValueError(NO_ROLLOUT)
        if self.config and self.config.self_conditioning and not self.self_conditioning:
            raise ValueError("a config with self_conditioning=True needs that setting of the recipe too")
        if self.network is None:
            return
        find_network(self.network)
        for name in ("size", "config", "learned_positions"):
            if getattr(self, name) != getattr(Recipe, name):
                raise ValueError(f"{name} describes our backbone, so it cannot be combined with network")

    def _check_pretrained(self) -> None:
        if not isinstance(self.pretrained, str) or not self.pretrained:
            raise ValueError(f"pretrained must be a hub name or a folder, not {self.pretrained!r}")
        if Ability.REFINES in self.abilities:
            raise ValueError(f"objective={self.objective!r} cannot be combined with pretrained; use 'mdlm'")
        if self.timed:
            raise ValueError(
                f"objective={self.objective!r} needs a time input, which pretrained weights lack; use 'mdlm'"
            )
        for name in (
            "size",
            "config",
            "vocab_size",
            "learned_positions",
            "wrong_tokens",
            "self_conditioning",
            "network",
        ):
            if getattr(self, name) != getattr(Recipe, name):
                raise ValueError(f"{name} cannot be combined with pretrained")

    def _check_numbers(self) -> None:
        if sum(getattr(self, name) is not None for name in BUDGETS) != 1:
            raise ValueError("give either steps or minutes, or else positions")
        for name, smallest in SMALLEST.items():
            if getattr(self, name) is not None or getattr(Recipe, name) is not None:
                require_count(name, getattr(self, name), smallest, LARGEST.get(name, math.inf))
        if self.minutes is not None:
            require_positive("minutes", self.minutes)
        require_positive("learning_rate", self.learning_rate)
        require_positive("held_out", self.held_out)
        require_positive("weight_decay", self.weight_decay, or_zero=True)
        require_positive("diffusion_weight", self.diffusion_weight, or_zero=True)
        require_share("wrong_tokens", self.wrong_tokens)
        require_share("mask_share", self.mask_share)
        if self.batch_size * self.context > MOST_TOKENS_IN_A_BATCH:
            raise ValueError(
                f"batch_size times context can be at most {MOST_TOKENS_IN_A_BATCH:,}; for larger steps, use accumulate"
            )
        if self.held_out >= 1:
            raise ValueError(f"held_out is a share of the file, so it must be below 1, not {self.held_out}")
        if self.method.attention == "block" and self.block_size > self.context:
            raise ValueError(f"block_size ({self.block_size}) cannot exceed the context ({self.context})")
