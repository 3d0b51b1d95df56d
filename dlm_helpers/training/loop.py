"""The one training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..decoding.ngrams import count_ngrams
from ..devices import hardware, has_fast_bf16
from ..diffusion import ar_loss
from ..records import Data
from ..shipped import find_checkpoint
from .checkpoint import Checkpoint, save_checkpoint
from .data import generator_for, in_pieces
from .files import locked
from .losses import objective_of, opening_objective
from .networks import origin_of, random_network
from .optimizer import Optimizer, rate_share
from .pairs import PairData
from .ranks import Ranks
from .recipes import Recipe
from .scoring import total_bits
from .sources import training_data
from .state import RunState, clear_run

EVALUATIONS = 10
SECONDS_BETWEEN_SAVES = 30


def descend(state: RunState, loss: torch.Tensor, share_done: float) -> float:
    """One step of the optimizer, along the gradient that `loss` has left. Returns the loss."""
    progress = state.progress
    gradient_norm = torch.nn.utils.clip_grad_norm_(state.network.parameters(), 1.0)
    value, norm = torch.stack([loss.detach().float(), gradient_norm]).tolist()
    if not math.isfinite(value + norm):
        raise FloatingPointError(
            f"the loss or its gradient is not finite at step {progress.steps + 1}. "
            "What was saved before is intact. Try a lower learning_rate."
        )
    state.optimizer.step(rate_share(progress.steps, share_done))
    progress.steps += 1
    return float(value)


class Trainer:
    def __init__(self, recipe: Recipe, device: torch.device, data: Data | None = None, progress: bool = False) -> None:
        self.recipe, self.device, self.ranks = recipe, device, Ranks.here()
        if recipe.accumulate % self.ranks.count:
            raise ValueError(f"accumulate={recipe.accumulate} must be a multiple of the {self.ranks.count} processes")
        self.objective, self.bf16 = objective_of(recipe), has_fast_bf16(device)
        origin = origin_of(recipe, device)
        self.data = training_data(recipe, origin.tokenizer if origin else None, data, progress)
        self.base = origin.base if origin else None
        network = origin.network if origin else random_network(recipe, self.data.tokenizer).to(device)
        self.tunes_all = bool(recipe.pretrained and not recipe.lora)  # every weight of a published model
        matrices = [] if self.tunes_all else [weight for weight in network.layers.parameters() if weight.ndim == 2]
        # Adapters read a shared opening once, so their compute is counted where tokens are embedded.
        network.get_submodule("embed" if recipe.lora else "").register_forward_pre_hook(self._count_positions)
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        optimizer = Optimizer(network, matrices, recipe.learning_rate, recipe.weight_decay, dtype)
        identity = asdict(recipe.as_stored()) | {"file": None, "the data's hash": self.data.description["sha256"]}
        identity["the starting weights' fingerprint"] = origin.fingerprint if origin else None
        self.state = RunState(identity, network, optimizer)
        tuned_on_text = recipe.pretrained and not isinstance(self.data, PairData)
        self.ngrams = count_ngrams(self.data.sample_output()) if recipe.causal and not tuned_on_text else {}

    def _count_positions(self, network: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if network.training:  # a pass with no gradient costs a third as much
            self.state.progress.positions += arguments[0].numel() // (1 if torch.is_grad_enabled() else 3)

    def batch_losses(self, number: int) -> Iterator[torch.Tensor]:
        """They add up to the batch's loss. Under adapters, long rows go a few at a time, which bounds the memory."""
        recipe, steps = self.recipe, self.state.progress.steps
        objective = ar_loss if steps < recipe.ar_steps else self.objective
        if steps < recipe.opening_steps:
            objective = opening_objective(recipe, steps)
        batch = self.data.batch(number).to(self.device)
        noise = generator_for("noise", recipe.seed, number)
        pieces = in_pieces(batch, recipe.blocks * recipe.block_size) if recipe.lora else [batch]
        for piece in pieces:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                loss = objective(self.state.network, piece, noise)
            if not isinstance(loss, torch.Tensor) or loss.ndim or not loss.requires_grad:
                raise ValueError(
                    "a loss must return a tensor that holds one number, computed from the network's logits"
                )
            yield loss if len(pieces) == 1 else loss * piece.scored.sum() / batch.scored.sum()

    def find_gradient(self) -> torch.Tensor:
        """Of the mean loss of this step's batches, which the ranks take in turn. Returns that loss."""
        progress, count, ranks = self.state.progress, self.recipe.accumulate, self.ranks
        before, total = progress.positions, torch.zeros((), device=self.device)
        for part in range(ranks.rank, count, ranks.count):
            for loss in self.batch_losses(progress.steps * count + part):
                (loss / count).backward()
                total += loss.detach() / count
        if ranks.count > 1:
            positions = torch.tensor(progress.positions - before, device=self.device)
            gradients = [weight.grad for weight in self.state.network.parameters() if weight.grad is not None]
            ranks.add_up([total, positions, *gradients])
            progress.positions = before + int(positions)
        return total

    def step(self) -> float:
        loss = self.find_gradient()
        return descend(self.state, loss, self.state.progress.share_of(self.recipe))

    def evaluate(self) -> None:
        """Add a point to the held-out curve, with the same noise each time. Keep the weights if it is the lowest."""
        state, tokenizer, batches = self.state, self.data.tokenizer, self.data.validation
        progress = state.progress
        eager = torch.compiler.set_stance("force_eager") if self.recipe.lora else nullcontext()  # compiling costs more
        with eager:
            bits = total_bits(state.network.eval(), self.recipe, batches, draws=1 if self.device.type == "cpu" else 8)
        state.network.train()
        bits_per_byte = bits / sum(tokenizer.count_bytes(batch.x0[batch.scored].tolist()) for batch in batches)
        if not math.isfinite(bits_per_byte):
            raise FloatingPointError(
                f"the held-out loss is not finite at step {progress.steps}. What was saved before is intact."
            )
        if all(bits_per_byte <= point["bits_per_byte"] for point in progress.curve):
            progress.best_step = progress.steps
            state.best = {name: tensor.to("cpu", copy=True) for name, tensor in state.network.state_dict().items()}
        progress.curve.append(
            {"step": progress.steps, "seconds": round(progress.seconds, 1), "bits_per_byte": bits_per_byte}
        )

    def checkpoint(self) -> Checkpoint:
        state, precision = self.state, "bf16 autocast" if self.bf16 else "fp32"
        training: dict[str, Any] = {
            "data": self.data.description,
            "hardware": hardware(self.device),
            "precision": precision,
        }
        training |= {"finished": state.progress.share_of(self.recipe) == 1, **asdict(state.progress)}
        config = state.network.config
        return Checkpoint(config, state.best, self.data.tokenizer, self.ngrams, self.recipe, training, self.base)

    def affords_evaluation(self) -> bool:
        """In a short run of adapters, points of the curve are left out, so that they take about a tenth of the time."""
        progress = self.state.progress
        rows_since = (progress.steps - progress.curve[-1]["step"]) * self.recipe.batch_size if progress.curve else 0
        return not self.recipe.lora or rows_since >= 5 * sum(len(batch.x0) for batch in self.data.validation)

    def run(self, folder: Path, show_progress: bool) -> None:
        if leads := self.ranks.leads:
            self.state.resume(folder)
        if self.ranks.count > 1:
            self.state.restore(*self.ranks.leaders(self.state.snapshot()), folder)
        progress, recipe = self.state.progress, self.recipe
        if recipe.pretrained and not progress.curve:
            self.evaluate()
        # A published model's state takes gigabytes, so it is saved less often.
        pause = SECONDS_BETWEEN_SAVES * (10 if self.tunes_all else 1)
        done, last_save = progress.share_of(recipe), progress.seconds
        began = time.perf_counter() - progress.seconds
        layout = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            desc=recipe.objective, total=1.0, initial=done, bar_format=layout, mininterval=2, disable=not show_progress
        ) as bar:
            while done < 1:
                loss = self.step()
                progress.seconds = self.ranks.leaders(time.perf_counter() - began)
                before, done = done, progress.share_of(recipe)
                evaluating = int(done * EVALUATIONS) > int(before * EVALUATIONS)
                evaluating = evaluating and (done == 1 or self.affords_evaluation())
                if evaluating:
                    self.evaluate()
                due = done == 1 or progress.seconds - last_save > pause or (evaluating and not self.tunes_all)
                if due and leads:
                    self.state.save(folder)
                    last_save = progress.seconds
                    if done < 1 and (evaluating or self.tunes_all):
                        save_checkpoint(self.checkpoint(), folder)
                held_out = f", held out {progress.curve[-1]['bits_per_byte']:.3f} bits/byte" if progress.curve else ""
                bar.set_postfix_str(f"step {progress.steps}, loss {loss:.3f}{held_out}", refresh=False)
                bar.update(done - bar.n)
        if leads:
            save_checkpoint(self.checkpoint(), folder)


def run_recipe(
    recipe: Recipe,
    folder: Path,
    device: torch.device,
    overwrite: bool = False,
    progress: bool = True,
    data: Data | None = None,
    compile: bool = False,
) -> Checkpoint:
    """Train in `folder`, continuing the same run if it is there."""
    if data and data.would_read(folder):
        raise ValueError(f"{folder} is inside the data's folder, so it would be read as data; choose another out")
    if not isinstance(compile, bool) or (compile and not recipe.lora):
        raise ValueError(f"compile must be False, or True for a run with lora=, not {compile!r}")
    trainer = Trainer(recipe, device, data, progress)
    for layer in trainer.state.network.layers if compile else ():
        layer.compile(dynamic=True)
    with trainer.ranks.joined(device), torch.enable_grad(), ExitStack() as lock:
        sources = [
            find_checkpoint(recipe.start) if recipe.start else recipe.pretrained,
            trainer.base and trainer.base.name,
        ]
        if any(folder.resolve() == Path(source).expanduser().resolve() for source in sources if source):
            raise FileExistsError(f"{folder} holds the weights to start from; choose another folder")
        if trainer.ranks.leads:
            lock.enter_context(locked(folder))
            if overwrite:
                clear_run(folder)
        trainer.run(folder, progress)
    return trainer.checkpoint()
