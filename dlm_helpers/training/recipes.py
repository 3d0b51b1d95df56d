"""A recipe is everything that decides what a training run produces. Each shipped checkpoint is the product of one."""

import math
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ..diffusion.batch import Objective
from ..diffusion.schedules import SCHEDULES, Schedule, require_schedule
from ..diffusion.sedd import NOISES
from ..pretrained.hub import is_hub_name
from ..records.source import Data, as_data
from ..tasks import task as find_task
from ..text.tokenizer import SMALLEST_VOCABULARY
from .custom import STORED_PREFIX, is_reference, load_function, stored_name

OBJECTIVES = ("ar", "mdlm", "sedd", "block", "joint")
DEFAULT_MINUTES = 5
PRETRAINED_DEFAULTS = {"objective": "mdlm", "learning_rate": 1e-4, "weight_decay": 0.01}
LORA_DEFAULTS = {"objective": "joint", "learning_rate": 0.01, "weight_decay": 0.0, "diffusion_weight": 1.0}
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
}
LARGEST = {"context": 8192, "vocab_size": 65_536, "batch_size": 4096, "lora": 512}
MOST_TOKENS_IN_A_BATCH = 2**19
BUDGETS = ("steps", "minutes", "positions")
# A setting that the objective would ignore is refused: (its default, the objectives that use it).
ONLY_FOR = {
    "schedule": ("linear", ("mdlm", "sedd")),
    "noise": ("absorbing", ("sedd",)),
    "wrong_tokens": (0, ("mdlm", "joint")),
    "ar_steps": (0, ("joint",)),
    "shifted": (False, ("joint",)),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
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
    loss: str | Objective | None = None  # in place of the objective's own
    pretrained: str | None = None  # a published model to start from: its hub name or folder
    lora: int | None = None  # the rank of adapters, which are trained in place of its weights
    shifted: bool = False  # joint: a noisy position predicts the next one, as a clean one does
    start: str | None = None  # a model of ours to start from: its name or folder

    @property
    def causal(self) -> bool:
        """Whether the model predicts the next token, and so has an exact likelihood."""
        return self.objective in ("ar", "joint")

    @property
    def in_place(self) -> bool:
        return self.objective == "mdlm" and self.task is not None and find_task(self.task).cells > 0

    def as_stored(self) -> "Recipe":
        """With no code in it, and no path of the machine that ran it."""
        functions = {name: value for name in ("schedule", "loss") if callable(value := getattr(self, name))}
        names: dict[str, Any] = {name: stored_name(function) for name, function in functions.items()}
        names |= {name: Path(path).name for name in ("file", "start") if (path := getattr(self, name))}
        if self.pretrained and not is_hub_name(self.pretrained):
            names["pretrained"] = Path(self.pretrained).name
        return replace(self, **names)

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_numbers()

    def _check_choices(self) -> None:
        if callable(self.objective) or is_reference(self.objective):
            raise ValueError("pass your function as loss=, with objective= naming the kind of model that it trains")
        for name, choices in (("objective", OBJECTIVES), ("size", tuple(SIZES)), ("noise", NOISES)):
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
        for name, (default, users) in ONLY_FOR.items():
            if getattr(self, name) != default and self.objective not in users:
                raise ValueError(
                    f"{name} applies to objective={' or '.join(map(repr, users))} only, not to {self.objective!r}"
                )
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
        if not isinstance(self.shifted, bool):
            raise ValueError(f"shifted must be True or False, not {self.shifted!r}")
        if self.shifted and self.wrong_tokens:
            raise ValueError("shifted cannot be combined with wrong_tokens")
        if self.start is not None and not (isinstance(self.start, str) and self.start):
            raise ValueError(f"start must be a model's name or folder, not {self.start!r}")
        if self.opening_steps and not (self.task and self.causal and self.loss is None):
            raise ValueError("opening_steps applies only to a task, with the usual loss of objective='ar' or 'joint'")

    def _check_pretrained(self) -> None:
        if not isinstance(self.pretrained, str) or not self.pretrained:
            raise ValueError(f"pretrained must be a hub name or a folder, not {self.pretrained!r}")
        if self.objective == "sedd":
            raise ValueError("objective='sedd' needs a time input, which pretrained weights lack; use 'mdlm'")
        if self.task and not find_task(self.task).finite:
            raise ValueError("a synthetic task cannot be combined with pretrained")
        for name in ("size", "vocab_size", "learned_positions", "wrong_tokens"):
            if getattr(self, name) != getattr(Recipe, name):
                raise ValueError(f"{name} cannot be combined with pretrained")

    def _check_numbers(self) -> None:
        unused = [name for name in BUDGETS if getattr(self, name) is None]
        if len(unused) != len(BUDGETS) - 1:
            raise ValueError("give either steps or minutes, or else positions")
        unused += ["lora"] if self.lora is None else []
        for name, smallest in SMALLEST.items():
            value = getattr(self, name)
            if name not in unused and (not isinstance(value, int) or value < smallest):
                raise ValueError(f"{name} must be a whole number of at least {smallest}, not {value!r}")
        for name in ("minutes", "learning_rate", "held_out", "weight_decay", "diffusion_weight"):
            value, may_be_zero = getattr(self, name), name in ("weight_decay", "diffusion_weight")
            valid = isinstance(value, int | float) and (0 < value < math.inf or (may_be_zero and value == 0))
            if name not in unused and not valid:
                raise ValueError(f"{name} must be {'zero or ' * may_be_zero}a positive number, not {value!r}")
        for name, largest in LARGEST.items():
            if name not in unused and getattr(self, name) > largest:
                raise ValueError(f"{name} can be at most {largest:,}, not {getattr(self, name):,}")
        if self.batch_size * self.context > MOST_TOKENS_IN_A_BATCH:
            raise ValueError(
                f"batch_size times context can be at most {MOST_TOKENS_IN_A_BATCH:,}; for larger steps, use accumulate"
            )
        if self.held_out >= 1:
            raise ValueError(f"held_out is a share of the file, so it must be below 1, not {self.held_out}")
        if not isinstance(self.wrong_tokens, int | float) or not 0 <= self.wrong_tokens <= 1:
            raise ValueError(f"wrong_tokens must be from 0 to 1, not {self.wrong_tokens!r}")
        if self.objective == "block" and self.block_size > self.context:
            raise ValueError(f"block_size ({self.block_size}) cannot exceed the context ({self.context})")


_PYTHON = Recipe(size="small", batch_size=16, steps=2600, weight_decay=0.05, blocks=4, diffusion_weight=0.15)
_JOINT_TASK = Recipe(steps=5000, weight_decay=0.05, diffusion_weight=1.0)
_PROGRAMS = replace(_JOINT_TASK, task="programs", batch_size=32, block_size=32, blocks=3, wrong_tokens=0.2)
_ARITHMETIC = replace(
    _JOINT_TASK,
    task="arithmetic",
    context=320,
    steps=4600,
    batch_size=20,
    block_size=16,
    blocks=6,
    wrong_tokens=0.1,
)
_APPS = replace(
    _JOINT_TASK,
    task="apps",
    context=768,
    vocab_size=1280,
    steps=4900,
    opening_steps=900,
    batch_size=6,
    learning_rate=0.004,
    block_size=32,
    blocks=6,
    diffusion_weight=0.5,
)
_SUPPORT = replace(
    _JOINT_TASK, task="support", context=320, steps=2600, batch_size=24, block_size=32, blocks=2, wrong_tokens=0.2
)
_STORY = replace(
    _JOINT_TASK, task="story", context=352, steps=4400, batch_size=16, block_size=24, blocks=3, wrong_tokens=0.1
)
_SUDOKU = Recipe(
    task="sudoku",
    objective="mdlm",
    size="micro",
    vocab_size=260,
    context=168,
    learned_positions=True,
    steps=4000,
    batch_size=128,
    learning_rate=0.02,
    weight_decay=0.05,
    wrong_tokens=0.3,
)
_CALLS = Recipe(
    task="calls",
    pretrained=CHAT_MODEL,
    lora=8,
    shifted=True,
    context=192,
    positions=1_180_000,
    ar_steps=800,
    batch_size=8,
    learning_rate=0.01,
    weight_decay=0.0,
    block_size=16,
    blocks=2,
    diffusion_weight=1.0,
)

# A joint step also runs its noisy blocks, so a twin takes more rows or more steps to get at least the same compute.
RECIPES = {
    "programs": _PROGRAMS,
    "programs-ar": replace(_PROGRAMS, objective="ar", wrong_tokens=0.0, batch_size=66),
    "python": _PYTHON,
    "python-ar": replace(_PYTHON, objective="ar", steps=3060),
    "python-mdlm": Recipe(objective="mdlm", size="small", batch_size=64, steps=4000),  # five times its twin's compute
    "sudoku": _SUDOKU,
    "sudoku-ar": replace(_SUDOKU, objective="ar", wrong_tokens=0.0),
    "arithmetic": _ARITHMETIC,
    "arithmetic-ar": replace(_ARITHMETIC, objective="ar", wrong_tokens=0.0, batch_size=37),
    "apps": _APPS,
    "apps-ar": replace(_APPS, objective="ar", steps=5120, batch_size=8),
    "support": _SUPPORT,
    "support-ar": replace(_SUPPORT, objective="ar", wrong_tokens=0.0, batch_size=43),
    "story": _STORY,
    "story-ar": replace(_STORY, objective="ar", wrong_tokens=0.0, batch_size=27),
    "calls": _CALLS,
    "calls-ar": replace(_CALLS, objective="ar", shifted=False, ar_steps=0),
}


def is_recipe(data: Any) -> bool:
    """A string that is exactly a recipe's name means that recipe. `./name`, or any `Path`, means a file."""
    return isinstance(data, Recipe) or (isinstance(data, str) and data in RECIPES)


def data_for(data: Any) -> Data | None:
    return None if data is None or is_recipe(data) else as_data(data)


def recipe_for(data: Any, settings: dict[str, Any]) -> Recipe:
    known = [field.name for field in fields(Recipe)]
    if unknown := settings.keys() - set(known):
        raise ValueError(f"there is no setting {min(unknown)!r}; the settings are: {', '.join(known)}")
    if isinstance(data, str) and data in RECIPES:
        data = RECIPES[data]
    if isinstance(data, Recipe):
        base = dict(vars(data))
    else:
        base = {"file": None if data is None else as_data(data).name, "minutes": DEFAULT_MINUTES}
    settings = {name: value for name, value in settings.items() if value is not None}
    settings |= {
        name: load_function(settings[name]) for name in ("schedule", "loss") if is_reference(settings.get(name))
    }
    for name, schedule in SCHEDULES.items():
        if settings.get("schedule") is schedule:
            settings["schedule"] = name
    if "pretrained" in settings and not base.get("pretrained"):
        base |= LORA_DEFAULTS if "lora" in settings else PRETRAINED_DEFAULTS
        base["shifted"] = "lora" in settings and settings.get("objective", "joint") == "joint"
    elif settings.get("objective", "joint") != "joint":
        base["shifted"] = False
    for name in ("pretrained", "start"):
        if isinstance(settings.get(name), os.PathLike):
            settings[name] = os.path.abspath(settings[name])
    if settings.keys() & set(BUDGETS):
        base |= dict.fromkeys(BUDGETS)
    return Recipe(**base | settings)
