"""Training a drafter on its distillation data."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.devices import hardware, training_dtype
from ..common.files import locked, read_json
from ..training.data import generator_for
from ..training.loop import Trainer
from ..training.optimizer import Optimizer
from ..training.state import (
    DRAFTER_RUN,
    RESUME,
    Budget,
    Progress,
    RunState,
    read_run,
    require_own_folder,
    require_same_run,
)
from .data import Traces, stacked
from .distillation import DistillationData, DrafterRecipe, Examples
from .files import DRAFTER_CONFIG, Target, save_drafter
from .lookup import Speller
from .loss import drafter_loss
from .network import Drafter, DrafterConfig
from .start import Start

DATA_FOLDER = "lessons"  # as stored runs name it
DATA_SHARE = 0.5  # of `minutes`, the most that the model spends on writing and reading
LOADING_SHARE = 0.02  # of `minutes`, which is kept for saving the drafter and loading it
ROWS_IN_A_STEP = 8  # these two are for a drafter that reads states
BLOCKS_IN_A_ROW = 48
TOKENS_IN_A_STEP = 1200  # for one that reads the text
COVERED = 0.995  # of the tokens that such a drafter cannot copy, by its shortlist


def token_counts(rows: Sequence[Traces], size: int, speller: Speller | None) -> Tensor:
    """Count how often the model chooses each token. With a `speller`, leave out what a pointer could copy."""
    counts = torch.zeros(size)
    for row in rows:
        chances = row.chances
        if speller:
            prompt = row.following[row.likeliest[:, 0] < 0].tolist()
            copyable = torch.tensor([*prompt, *(source.token for source in speller.sources(prompt))], dtype=torch.long)
            chances = chances * ~torch.isin(row.likeliest, copyable)
        counts.index_add_(0, row.likeliest.flatten().clamp_min(0), chances.flatten())
    return counts


def new_drafter(data: DistillationData, rows: Sequence[Traces], speller: Speller) -> Drafter:
    """Make an untrained drafter, whose shortlist has the tokens that the model most often chooses."""
    network, recipe = data.network, data.recipe
    size = len(network.output_weight)
    counts = token_counts(rows, size, None if recipe.states else speller)
    ranked, order = counts.sort(descending=True, stable=True)
    needed = size if recipe.states else 2 + int((ranked.cumsum(0) < COVERED * ranked.sum()).sum())
    sizes = {name: getattr(recipe, name) for name in ("block_size", "width", "layers", "sequential", "pointer")}
    shortlist = min(recipe.shortlist, needed, size)
    drafter = Drafter(
        DrafterConfig(target_width=network.config.width, taps=data.taps, shortlist=shortlist, **sizes), recipe.seed
    )
    drafter.shortlist.copy_(order[:shortlist].sort().values)
    drafter.bias.data[:-1] = ((counts[drafter.shortlist] + 1) / (counts.sum() + size)).log()
    if recipe.states:
        states = torch.cat([row.states for row in rows[:: 1 + len(rows) // 128]]).float()
        drafter.state_moments.copy_(torch.stack([states.mean(0), states.std(0).clamp_min(1e-3)]).half())
    return drafter.to(network.embedding.device).borrow(network.embedding, network.output_weight)


def identity_of(data: DistillationData, start: Start | None) -> dict[str, Any]:
    return asdict(data.recipe) | data.identity | {"the start's hash": start and start.hash}


def budget_of(recipe: DrafterRecipe) -> Budget:
    return Budget(recipe.steps, recipe.minutes and recipe.minutes * (1 - LOADING_SHARE))


def is_finished(folder: Path, identity: dict[str, Any], budget: Budget) -> bool:
    """Return whether `folder` has this run's drafter, so that its data need not be made again."""
    if not all((folder / name).exists() for name in (RESUME, *DRAFTER_RUN.files)):
        return False
    header = read_run(folder / RESUME, copy=False)[1]
    require_same_run(header["identity"], identity, folder)
    progress = Progress(**header["progress"])
    saved_at = read_json(folder / DRAFTER_CONFIG)["training"].get("steps", progress.steps)
    return budget.share_spent(progress) == 1 and saved_at == progress.steps


class DrafterTrainer(Trainer):
    kind = DRAFTER_RUN

    def __init__(self, target: Target, data: DistillationData, start: Start | None, show_progress: bool) -> None:
        self.start_record = {"start": start.record} if start else {}
        self.target = target
        self.recipe = recipe = data.recipe
        self.speller = Speller(target.tokenizer)
        self.references = len(data.examples.references)
        began = time.perf_counter()
        stored = set(data.folder.glob("*.safetensors"))
        self.rows, self.seconds_for_data = data.prepare(60 * DATA_SHARE * (recipe.minutes or math.inf), show_progress)
        self.seconds_before = max(self.seconds_for_data - (time.perf_counter() - began), 0) if stored else 0.0
        self.answers = len(self.rows) - data.windows_read
        self.mean_length = sum(len(row.following) for row in self.rows) / len(self.rows)
        device = target.network.embedding.device
        drafter = new_drafter(data, self.rows, self.speller)
        if start:
            start.lend(drafter, self.rows)
        matrices = [weight for weight in drafter.parameters() if weight.ndim == 2]
        optimizer = Optimizer(drafter, matrices, recipe.learning_rate, 0.05, training_dtype(device))
        super().__init__("drafter", RunState(identity_of(data, start), drafter, optimizer), budget_of(recipe), device)

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Traces, int]]:
        """Yield a step's rows, with the number of blocks to denoise in each. Short and long rows go apart."""
        count = ROWS_IN_A_STEP if self.recipe.states else max(2, round(TOKENS_IN_A_STEP / self.mean_length))
        rows = [self.rows[at] for at in torch.randint(len(self.rows), (count,), generator=generator).tolist()]
        if self.recipe.states:
            yield stacked(rows, multiple=32), BLOCKS_IN_A_ROW
            return
        rows.sort(key=lambda row: len(row.following))
        for half in (rows[: count // 2], rows[count // 2 :]):
            traces = stacked(half, multiple=4)
            answer_length = int((traces.likeliest[..., 0] >= 0).sum()) / len(half)
            yield traces, max(1, round(answer_length / self.recipe.block_size))

    def batch_losses(self, number: int) -> Iterator[Tensor]:
        generator = generator_for("drafter", self.recipe.seed, number)
        batches = list(self.batches(generator))
        total = sum(traces.chances.sum() for traces, _ in batches)
        for traces, blocks in batches:
            on_device = Traces(*(part.to(self.device) for part in traces))
            with self.autocast():
                loss = drafter_loss(self.state.network, on_device, blocks, self.speller, generator)
            yield loss * float(traces.chances.sum() / total)

    def save(self, folder: Path) -> None:
        training = {
            "prompts": self.answers,
            "references": self.references,
            "predictions": sum(int((row.likeliest[..., 0] >= 0).sum()) for row in self.rows),
            "steps": self.state.progress.steps,
            "seconds_for_lessons": self.seconds_for_data,
            "seconds": self.state.progress.seconds,
            "hardware": hardware(self.device),
        }
        record = {"recipe": asdict(self.recipe), "training": training, **self.start_record}
        save_drafter(self.state.network, self.target, record, folder)


def run_drafter_recipe(
    target: Target,
    examples: Examples,
    recipe: DrafterRecipe,
    start: Start | None,
    folder: Path,
    overwrite: bool,
    show_progress: bool,
    began: float,
) -> None:
    """Train in `folder`, continuing the same run if it is there. `minutes` count from the time `began`."""
    require_own_folder(folder, DRAFTER_RUN)
    data = DistillationData(target, examples, recipe, folder / DATA_FOLDER)
    with locked(folder):
        if overwrite:
            data.clear()
        elif is_finished(folder, identity_of(data, start), budget_of(recipe)):
            return
        trainer = DrafterTrainer(target, data, start, show_progress)
        if recipe.minutes and (overwrite or not (folder / RESUME).exists()):
            spent = trainer.state.progress.seconds = trainer.seconds_before + time.perf_counter() - began
            if trainer.share_done == 1:
                raise ValueError(
                    f"minutes={recipe.minutes} is too few: loading the model and the data took {spent:.0f} seconds"
                )
        trainer.run(folder, show_progress, overwrite)
        del trainer  # it maps the files
        data.clear()  # they hold every prompt
