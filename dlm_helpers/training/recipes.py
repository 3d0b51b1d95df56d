"""The named recipes. Each shipped checkpoint is the product of one, or of a few in turn."""

from dataclasses import replace
from typing import Any

from .recipe import Recipe

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


_PLAIN_AR: dict[str, Any] = {"objective": "ar", "wrong_tokens": 0.0, "shifted": False, "in_order": False}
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
_ARITHMETIC_STAGE2 = replace(
    _ARITHMETIC, start="runs/arithmetic", shifted=True, in_order=True, steps=1800, learning_rate=0.004, seed=1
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
    task="sudoku_hard",
    objective="uniform",
    network="SudokuNetwork",
    self_conditioning=True,
    rollout=64,
    mask_share=0.25,
    vocab_size=260,
    context=168,
    steps=8000,
    batch_size=16,
    learning_rate=0.007,
    weight_decay=0.05,
    keep="last",
)
_SUDOKU_AR = Recipe(
    task="sudoku",
    objective="ar",
    size="micro",
    vocab_size=260,
    context=168,
    learned_positions=True,
    steps=4000,
    batch_size=128,
    learning_rate=0.02,
    weight_decay=0.05,
)
_CALLS = Recipe(
    task="calls",
    pretrained=CHAT_MODEL,
    lora=8,
    shifted=True,
    context=192,
    positions=1_250_000,
    ar_steps=640,
    batch_size=8,
    learning_rate=0.004,
    weight_decay=0.0,
    block_size=16,
    blocks=2,
    diffusion_weight=1.0,
)
_CALLS_STAGE2 = replace(_CALLS, start="runs/calls", ar_steps=0, batch_size=16, learning_rate=0.002, seed=1)

# A joint step also runs its noisy blocks, so a twin takes more rows or more steps to get at least the same compute.
RECIPES = {
    "programs": _PROGRAMS,
    "programs-ar": replace(_PROGRAMS, objective="ar", wrong_tokens=0.0, batch_size=66),
    "apps": _APPS,
    "apps-ar": replace(_APPS, objective="ar", steps=5120, batch_size=8),
    "support": _SUPPORT,
    "support-ar": replace(_SUPPORT, objective="ar", wrong_tokens=0.0, batch_size=43),
    "arithmetic": _ARITHMETIC,
    "arithmetic-ar": replace(_ARITHMETIC, objective="ar", wrong_tokens=0.0, batch_size=37),
    "arithmetic-stage2": _ARITHMETIC_STAGE2,
    "arithmetic-stage2-ar": replace(_ARITHMETIC_STAGE2, start="runs/arithmetic-ar", batch_size=37, **_PLAIN_AR),
    "sudoku": _SUDOKU,
    "sudoku-ar": _SUDOKU_AR,
    "story": _STORY,
    "story-ar": replace(_STORY, objective="ar", wrong_tokens=0.0, batch_size=27),
    "python": _PYTHON,
    "python-ar": replace(_PYTHON, objective="ar", steps=3060),
    "python-mdlm": Recipe(objective="mdlm", size="small", batch_size=64, steps=4000),  # five times its twin's compute
    "calls": _CALLS,
    "calls-ar": replace(_CALLS, objective="ar", shifted=False, ar_steps=0, positions=1_251_000),
    "calls-stage2": _CALLS_STAGE2,
    "calls-stage2-ar": replace(
        _CALLS_STAGE2, start="runs/calls-ar", objective="ar", shifted=False, positions=1_252_000
    ),
    "calls-stage3-ar": replace(
        _CALLS_STAGE2,
        **_PLAIN_AR,
        task="calls_or_none",
        start="runs/calls-stage2-ar",
        positions=240_000,
        learning_rate=0.0006,
        seed=2,
        keep="last",
    ),
}

DRAFTER_STEPS = {"calls": 10_000}  # that shipped drafter's other settings are the defaults of `train_drafter`
STAGES = {
    "arithmetic": ("arithmetic", "arithmetic-stage2"),
    "arithmetic-ar": ("arithmetic-ar", "arithmetic-stage2-ar"),
    "calls-converted": ("calls", "calls-stage2"),
    "calls-ar": ("calls-ar", "calls-stage2-ar", "calls-stage3-ar"),
}


def stages_of(checkpoint: str) -> tuple[str, ...]:
    """Return the recipes that make a shipped checkpoint. Each after the first starts from the run before it."""
    return STAGES.get(checkpoint, (checkpoint,))
