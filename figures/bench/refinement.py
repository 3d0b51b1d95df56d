"""Does refining help? Each method gets the same network, data and compute, with three seeds, on Sudoku and on text."""

import json
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlm_helpers.decoding import Autoregressive, Decoder, Diffusion, Editing, Refining, left_to_right
from dlm_helpers.diffusion.batch import Batch, Network
from dlm_helpers.diffusion.objectives import masked_losses
from dlm_helpers.measure.evaluation import chrf_of
from dlm_helpers.model import Model, UnsolvedWarning
from dlm_helpers.model.training import train
from dlm_helpers.tasks import Example, Task, register_task, task
from dlm_helpers.tasks.hard_sudoku import diabolical, solved
from dlm_helpers.tasks.scoring import Case
from dlm_helpers.training import Recipe, register_network
from dlm_helpers.training.sudoku_network import SudokuNetwork

from .tables import paragraphs, table

FOLDER = Path("runs", "refinement")
SEEDS = (0, 1, 2)
TUNING_PROMPTS = 40
LONGEST_REQUEST = 45  # characters
THRESHOLDS = (0.9, 1.0)  # the second reveals one token a pass
AR, REFINED, BACKBONE = "AR", "whole draft, refined", "whole draft, on a transformer"


class SmallSudokuNetwork(SudokuNetwork):
    width = 16
    hidden = 32


@cache
def short_calls(split: str) -> list[Example]:
    """Return SNIPS's short requests, each with its intent and then its slots' values: `GetWeather, Lyon, at noon`."""
    examples = []
    for example in task("calls").every_example(split):
        call = json.loads(example.answer)
        values = list(call["arguments"].values())
        if len(example.prompt) <= LONGEST_REQUEST and all(isinstance(value, str) for value in values):
            examples.append(Example(example.prompt, ", ".join([call["name"], *values])))
    return examples


class ShortCalls(Task):
    """A text task whose answers are short enough for a tiny model with full attention to learn in two minutes."""

    name = "short_calls"
    max_new_tokens = 28

    def draw(self, rng: Random, split: str) -> Example:
        return rng.choice(short_calls(split))


def reading_order_loss(network: Network, batch: Batch, generator: torch.Generator) -> Tensor:
    """Mask each grid from a random cell on, which trains a network with full attention as an AR model.

    Only the first mask is used in decoding. The loss covers them all, so that each pass has many targets.
    """
    kept = (torch.rand(len(batch.x0), 1, generator=generator).to(batch.x0.device) * batch.scored.sum(1, True)).long()
    masked = batch.scored & (batch.scored.cumsum(1) > kept)
    return masked_losses(network, batch, batch.x0.masked_fill(masked, batch.mask_id), masked).sum() / masked.sum()


class Method(NamedTuple):
    settings: dict[str, Any]  # of the recipe
    decoders: Sequence[Decoder]  # the best on validation prompts is tested


def methods(name: str) -> dict[str, Method]:
    unmasking = [Diffusion(threshold=each, block_size=256) for each in THRESHOLDS]
    refining = [Refining()]
    rollout = 64 if name == "sudoku" else 4
    refined = {"objective": "uniform", "self_conditioning": True, "rollout": rollout, "keep": "last"}
    found = {
        AR: Method({"objective": "ar"}, [Autoregressive()]),
        "masks alone": Method({}, unmasking),
        "masks, with editing": Method({"wrong_tokens": 0.3}, [Editing(threshold=each) for each in THRESHOLDS]),
        "masks, with state": Method({"self_conditioning": True}, unmasking),
        REFINED: Method(refined, refining),
        "whole draft, without state": Method(refined | {"self_conditioning": False}, refining),
        "whole draft, without rollouts": Method(refined | {"rollout": 0}, refining),
    }
    if name == "sudoku":
        found[AR] = Method({"loss": reading_order_loss}, [Diffusion(rule=left_to_right())])
        found[BACKBONE] = Method(refined | {"network": None, "size": "nano", "learned_positions": True}, refining)
    return found


def shared_recipe(name: str) -> Recipe:
    shared = Recipe(objective="mdlm", batch_size=16, weight_decay=0.05, positions=3_000_000)
    if name == "sudoku":
        register_network(SmallSudokuNetwork)
        return replace(shared, task="sudoku_hard", network="SmallSudokuNetwork", vocab_size=260, context=168)
    register_task(ShortCalls)
    return replace(shared, task=ShortCalls.name, size="nano", vocab_size=512, context=96)


def held_out(name: str, split: str, count: int) -> list[Example]:
    return list(map(solved, diabolical(split)[:count])) if name == "sudoku" else short_calls(split)[:count]


def score(model: Model, decoder: Decoder, examples: list[Example]) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore", category=UnsolvedWarning):
        outputs = model.generate([each.prompt for each in examples], decoder=decoder, progress=False)
    pairs = list(zip(examples, outputs, strict=True))
    assert model.task
    return {
        "right": statistics.fmean(model.task.check(each, out.text) for each, out in pairs),
        "chrf": statistics.fmean(chrf_of(Case(each.prompt, [each.answer]), out.text) for each, out in pairs),
        "passes": statistics.fmean(out.passes for out in outputs),
    }


def control_run(name: str, label: str, seed: int, count: int, device: str | None) -> dict[str, Any]:
    """Train one model, or continue it, and score it on `count` test prompts."""
    settings, decoders = methods(name)[label]
    out = FOLDER / "-".join([name, *label.replace(",", "").split(), str(seed)])
    model = train(replace(shared_recipe(name), seed=seed, **settings), out=out, device=device, progress=False)
    tuning = held_out(name, "validation", TUNING_PROMPTS)

    def quality(decoder: Decoder) -> tuple[float, float]:
        found = score(model, decoder, tuning)
        return found["right"], found["chrf"]

    decoder = max(decoders, key=quality) if len(decoders) > 1 else decoders[0]
    found = score(model, decoder, held_out(name, "test", count))
    return found | {"threshold": getattr(decoder, "threshold", None), "steps": model.training["steps"]}


def bench_refinement(device: str | None, count: int = 200) -> dict[str, Any]:
    return {
        name: {
            "prompts": count,
            "positions": shared_recipe(name).positions,
            "rows": {
                label: [control_run(name, label, seed, count, device) for seed in SEEDS] for label in methods(name)
            },
        }
        for name in ("sudoku", "calls")
    }


def describe_refinement(report: dict[str, Any]) -> str:
    def cell(runs: list[dict[str, Any]], key: str, form: str) -> str:
        values = [run[key] for run in runs]
        return f"{statistics.fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    columns = {
        "Sudoku solved": ("sudoku", "right", ".0%"),
        "Its passes": ("sudoku", "passes", ".0f"),
        "Calls right": ("calls", "right", ".0%"),
        "Their chrF": ("calls", "chrf", ".0f"),
        "Their passes": ("calls", "passes", ".0f"),
    }
    rows = {
        label: {
            heading: cell(report[name]["rows"][label], key, form) if label in report[name]["rows"] else ""
            for heading, (name, key, form) in columns.items()
        }
        for label in report["sudoku"]["rows"]
    }
    title = "Each run had {positions:,} positions of compute, and {prompts} test prompts.".format(**report["sudoku"])
    return paragraphs(f"{title} A cell has the mean of three seeds, and their range.", table("Method", rows))
