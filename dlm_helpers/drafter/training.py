"""Trains a drafter on its distillation data, from scratch or from a trained drafter.

A warm start may come from a smaller model with the same tokens, whose answers cost less. What a drafter knows of
language is in its layers. Only its projections belong to one model, and least squares fits new ones.
"""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.devices import training_dtype
from ..common.files import locked, read_json
from ..training.data import seeded_generator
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
from .distillation import DistillationData, DrafterRecipe, Examples, Traces, stacked
from .files import DRAFTER_CONFIG, DRAFTER_WEIGHTS, Target, load_drafter, matches_target, save_drafter
from .lookup import Respeller
from .loss import drafter_loss
from .network import Drafter, DrafterConfig, standardized
from .runner import TappedSession

DATA_FOLDER = "lessons"  # as stored runs name it
DATA_SHARE = 0.5  # of `minutes`, the most that the model spends on writing and reading
LOADING_SHARE = 0.02  # of `minutes`, which is kept for saving the drafter and loading it
ROWS_PER_STEP = 8  # these two are for a drafter that reads states
BLOCKS_PER_ROW = 48
TOKENS_PER_STEP = 1200  # for one that reads the text
SHORTLIST_COVERAGE = 0.995  # of the tokens that such a drafter cannot copy, by its shortlist
PAIRED_ROWS = 256  # the most texts that both models read, for a warm start from another model's drafter
RIDGE = 0.05  # the penalty for each sample, whose inputs are standardized
PROJECTIONS = ("from_states", "from_token", "from_guess", "to_token")
Source = str | os.PathLike[str]


def least_squares(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the matrix M for which `inputs @ M.T` is nearest to `outputs`, by ridge regression."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(RIDGE * len(inputs))
    return torch.linalg.solve(gram, inputs.T @ outputs).T


def spellings(model: Target) -> str:
    return model.tokenizer.show(range(model.tokenizer.spelled_ids))


class WarmStart:
    """Holds the trained drafter in `folder`, and the model that it is for, which is on the hub or at `model_at`."""

    def __init__(self, folder: Path, target: Target, model_at: Source | None, load: Callable[[Source], Target]) -> None:
        stored = read_json(folder / DRAFTER_CONFIG)
        self.same_model = matches_target(stored["target"], target)
        device = target.network.embedding.device
        name = stored["target"]["name"]
        if not (self.same_model or model_at or "/" in name):
            raise ValueError(f"the drafter in {folder} is for another model: give {name}'s folder as start_model")
        self.model = target if self.same_model else load(model_at or name)
        if spellings(self.model) != spellings(target):
            raise ValueError(f"the drafter in {folder} is for {self.model.name}, whose tokens are not {target.name}'s")
        self.drafter = load_drafter(folder, self.model).to(device)
        self.network = self.model.network
        self.drafter.use_embeddings(self.network.embedding, self.network.output_weight)
        self.record = {key: stored[key] for key in ("target", "recipe", "training", "start") if key in stored}
        self.hash = hashlib.sha256((folder / DRAFTER_WEIGHTS).read_bytes()).hexdigest()

    def require_shape(self, recipe: DrafterRecipe) -> None:
        own = self.drafter.config
        if bool(own.taps) != recipe.states:
            raise ValueError(f"the start has states={bool(own.taps)}, and this drafter has states={recipe.states}")
        if (recipe.width, recipe.layers) != (own.width, own.layers):
            raise ValueError(
                f"the start has width={own.width} and layers={own.layers}, not {recipe.width} and {recipe.layers}"
            )

    def paired_states(self, rows: Sequence[Traces]) -> tuple[Tensor, Tensor]:
        """Return the new model's states and the old one's, at the same tokens of the same texts."""
        new, old = [], []
        for row in rows[:: math.ceil(len(rows) / PAIRED_ROWS)]:
            text = row.following[:-1].tolist()
            session = TappedSession(self.network, self.drafter.config.taps, 1, len(text) + 1)
            session([[self.model.tokenizer.start_id, *text]], [0])  # a trace lacks its first token
            new.append(row.states[1:])
            old.append(session.states[0][1:])
        return torch.cat(new).to(old[0]), torch.cat(old)

    def fit_projections(self, new: Drafter, rows: Sequence[Traces]) -> None:
        """Fit the new drafter's projections, so that they give from its model what the old ones gave from theirs."""
        old = self.drafter
        tokens = new.shortlist
        for name in ("from_token", "from_guess"):
            getattr(new, name).copy_(least_squares(new.embed(tokens), old.embed(tokens) @ getattr(old, name).T))
        outputs = standardized(self.network.output_weight[tokens].float()) @ old.to_token.T
        new.to_token.copy_(least_squares(new.shortlisted, outputs))
        if new.from_states is not None and old.from_states is not None:
            new_states, old_states = self.paired_states(rows)
            new.from_states.copy_(least_squares(new.scaled(new_states), old.scaled(old_states) @ old.from_states.T))

    @torch.no_grad()
    def initialize(self, new: Drafter, rows: Sequence[Traces]) -> None:
        """Copy the weights into `new`. It keeps its shortlist, and may gain block length, a head or a pointer."""
        old = self.drafter
        weights = old.state_dict()
        weights["slots"] = old.slots[:, torch.arange(new.config.block_size).clamp_max(old.config.block_size - 1)]
        own = ["shortlist", "bias", *(() if self.same_model else ("state_moments", *PROJECTIONS))]
        new.load_state_dict({name: each for name, each in weights.items() if name not in own}, strict=False)
        kept = torch.isin(old.shortlist, new.shortlist)
        new.bias[:-1][torch.isin(new.shortlist, old.shortlist)] = old.bias[:-1][kept]
        new.bias[-1] = old.bias[-1]
        if not self.same_model:
            self.fit_projections(new, rows)


def token_counts(rows: Sequence[Traces], size: int, respeller: Respeller | None) -> Tensor:
    """Count how often the model chooses each token. With a `respeller`, leave out what a pointer could copy."""
    counts = torch.zeros(size)
    for row in rows:
        chances = row.chances
        if respeller:
            prompt = row.following[row.likeliest[:, 0] < 0].tolist()
            copyable = torch.tensor(
                [*prompt, *(source.token for source in respeller.sources(prompt))], dtype=torch.long
            )
            chances = chances * ~torch.isin(row.likeliest, copyable)
        counts.index_add_(0, row.likeliest.flatten().clamp_min(0), chances.flatten())
    return counts


def new_drafter(data: DistillationData, rows: Sequence[Traces], respeller: Respeller) -> Drafter:
    """Make an untrained drafter, whose shortlist has the tokens that the model most often chooses."""
    network, recipe = data.network, data.recipe
    size = len(network.output_weight)
    counts = token_counts(rows, size, None if recipe.states else respeller)
    ranked, order = counts.sort(descending=True, stable=True)
    needed = size if recipe.states else 2 + int((ranked.cumsum(0) < SHORTLIST_COVERAGE * ranked.sum()).sum())
    sizes = {name: getattr(recipe, name) for name in ("block_size", "width", "layers", "sequential", "pointer")}
    shortlist = min(recipe.shortlist, needed, size)
    config = DrafterConfig(target_width=network.config.width, taps=data.taps, shortlist=shortlist, **sizes)
    drafter = Drafter(config, recipe.seed)
    drafter.shortlist.copy_(order[:shortlist].sort().values)
    drafter.bias.data[:-1] = ((counts[drafter.shortlist] + 1) / (counts.sum() + size)).log()
    if recipe.states:
        states = torch.cat([row.states for row in rows[:: 1 + len(rows) // 128]]).float()
        drafter.state_moments.copy_(torch.stack([states.mean(0), states.std(0).clamp_min(1e-3)]).half())
    return drafter.to(network.embedding.device).use_embeddings(network.embedding, network.output_weight)


def run_identity(data: DistillationData, start: WarmStart | None) -> dict[str, Any]:
    """Return all that must be unchanged for a stored run to be continued."""
    return asdict(data.recipe) | data.identity | {"the start's hash": start and start.hash}


def run_budget(recipe: DrafterRecipe) -> Budget:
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

    def __init__(self, target: Target, data: DistillationData, start: WarmStart | None, show_progress: bool) -> None:
        self.start_record = {"start": start.record} if start else {}
        self.target = target
        self.recipe = recipe = data.recipe
        self.respeller = Respeller(target.tokenizer)
        self.references = len(data.examples.references)
        began = time.perf_counter()
        stored = set(data.folder.glob("*.safetensors"))
        self.rows, self.seconds_for_data = data.prepare(60 * DATA_SHARE * (recipe.minutes or math.inf), show_progress)
        # The time that an interrupted run spent on the files that were already there.
        self.seconds_before = max(self.seconds_for_data - (time.perf_counter() - began), 0) if stored else 0.0
        self.answers = len(self.rows) - data.windows_read
        self.mean_length = sum(len(row.following) for row in self.rows) / len(self.rows)
        device = target.network.embedding.device
        drafter = new_drafter(data, self.rows, self.respeller)
        if start:
            start.initialize(drafter, self.rows)
        matrices = [weight for weight in drafter.parameters() if weight.ndim == 2]
        optimizer = Optimizer(drafter, matrices, recipe.learning_rate, 0.05, training_dtype(device))
        super().__init__("drafter", RunState(run_identity(data, start), drafter, optimizer), run_budget(recipe), device)

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Traces, int]]:
        """Yield a step's rows, with the number of blocks to denoise in each. Short and long rows go apart."""
        count = ROWS_PER_STEP if self.recipe.states else max(2, round(TOKENS_PER_STEP / self.mean_length))
        rows = [self.rows[at] for at in torch.randint(len(self.rows), (count,), generator=generator).tolist()]
        if self.recipe.states:
            yield stacked(rows, multiple=32), BLOCKS_PER_ROW
            return
        rows.sort(key=lambda row: len(row.following))
        for half in (rows[: count // 2], rows[count // 2 :]):
            traces = stacked(half, multiple=4)
            answer_length = int((traces.likeliest[..., 0] >= 0).sum()) / len(half)
            yield traces, max(1, round(answer_length / self.recipe.block_size))

    def batch_losses(self, number: int) -> Iterator[Tensor]:
        generator = seeded_generator("drafter", self.recipe.seed, number)
        batches = list(self.batches(generator))
        total = sum(traces.chances.sum() for traces, _ in batches)
        for traces, blocks in batches:
            on_device = Traces(*(part.to(self.device) for part in traces))
            with self.autocast():
                loss = drafter_loss(self.state.network, on_device, blocks, self.respeller, generator)
            yield loss * float(traces.chances.sum() / total)

    def save(self, folder: Path) -> None:
        training = {
            "prompts": self.answers,
            "references": self.references,
            "predictions": sum(int((row.likeliest[..., 0] >= 0).sum()) for row in self.rows),
            "steps": self.state.progress.steps,
            "seconds_for_lessons": self.seconds_for_data,
            "seconds": self.state.progress.seconds,
            "hardware": self.state.progress.machine["hardware"],
        }
        record = {"recipe": asdict(self.recipe), "training": training, **self.start_record}
        save_drafter(self.state.network, self.target, record, folder)


def run_drafter_recipe(
    target: Target,
    examples: Examples,
    recipe: DrafterRecipe,
    start: WarmStart | None,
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
        elif is_finished(folder, run_identity(data, start), run_budget(recipe)):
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
