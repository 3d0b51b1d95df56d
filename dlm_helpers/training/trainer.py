"""A recipe's run: what its network minimises, how it is evaluated, and the checkpoint that it leaves."""

import hashlib
import inspect
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..common.devices import Device, hardware, has_fast_bf16, training_dtype
from ..common.files import locked
from ..common.functions import STORED_PREFIX
from ..common.shipped import find_checkpoint
from ..decoding.checks import require_flags
from ..decoding.ngrams import count_ngrams
from ..diffusion.batch import Loss
from ..diffusion.objectives import ar_loss
from ..pretrained.encoder import Encoder
from ..records.source import Data
from ..text.tokenizer import Tokenizer, as_tokenizer
from .checkpoint import NO_PROMPTS, PROMPTS, Checkpoint, has_public_data, pack_ngrams, save_checkpoint
from .data import generator_for, in_pieces, is_mostly_padding, total_bits
from .loop import Trainer
from .networks import origin_of, random_network
from .optimizer import Optimizer
from .pairs import PairData, TaskData
from .policy import Policy
from .ranks import Ranks
from .recipe import OPENING_TOKENS, Recipe
from .sources import training_data
from .state import MODEL_RUN, Budget, RunState, require_own_folder

HOOKS = {"examples", "policy"}  # what a loss is also given, if it has a parameter for it


def loss_of(recipe: Recipe) -> Loss:
    for name, value in (("loss", recipe.loss), ("schedule", recipe.schedule)):
        if isinstance(value, str) and value.startswith(STORED_PREFIX):
            raise ValueError(f"a checkpoint stores no code, so pass the function {value.split()[1]} again, as {name}=")
    return recipe.loss if callable(recipe.loss) else recipe.with_settings(recipe.method.loss)


def opening_loss(recipe: Recipe, step: int) -> Loss:
    """The loss at one of `opening_steps`. A joint model's AR mode learns first, and its denoiser soon follows.

    In a long answer that is mostly fixed text, the few tokens that are copied from the prompt can stay at chance for
    thousands of steps. A short opening is soon learned, and then all of the gradient is theirs.
    """
    if step < 0.4 * recipe.opening_steps:
        return ar_loss
    return loss_of(replace(recipe, blocks=min(recipe.blocks, math.ceil(OPENING_TOKENS / recipe.block_size))))


class ModelTrainer(Trainer):
    kind = MODEL_RUN

    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        data: Data | None = None,
        progress: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """`data` stands in for the recipe's file. With no `tokenizer` and no weights to start from, one is learned."""
        self.recipe = recipe
        self.loss = loss_of(recipe)
        origin = origin_of(recipe, device)
        self.data = training_data(recipe, origin.tokenizer if origin else tokenizer, data, progress)
        self.asks_for = HOOKS & inspect.signature(self.loss).parameters.keys()
        if self.asks_for and (recipe.opening_steps or not isinstance(self.data, PairData | TaskData)):
            raise ValueError(f"a loss that takes {min(self.asks_for)} needs prompts with their whole answers, not text")
        self.base = origin.base if origin else None
        self.earlier_positions = origin.positions if origin else 0
        self.large = bool(recipe.pretrained and not recipe.lora)  # every weight of a published model is trained

        network = origin.network if origin else random_network(recipe, self.data.tokenizer).to(device)
        if isinstance(network, Encoder) and isinstance(self.data, PairData):  # an answer must be able to end
            network.config = replace(
                network.config, never=sorted(set(network.config.never) - {self.data.tokenizer.end_id})
            )
        # Adapters read a shared opening once, so their compute is counted where tokens are embedded.
        counted = network.get_submodule("embed" if recipe.lora else "")
        counted.register_forward_pre_hook(self._count_positions, with_kwargs=True)
        matrices = [] if self.large else [weight for weight in network.layers.parameters() if weight.ndim == 2]
        optimizer = Optimizer(network, matrices, recipe.learning_rate, recipe.weight_decay, training_dtype(device))

        identity = asdict(recipe.as_stored()) | {
            "file": None,
            "the data's hash": self.data.description["sha256"],
            "the starting weights' fingerprint": origin.fingerprint if origin else None,
            "the fingerprint of all those weights": origin.whole_fingerprint if origin else None,
            "your tokenizer's hash": tokenizer and hashlib.sha256(tokenizer.to_json().encode()).hexdigest()[:16],
            "reader": data._reader if data else None,
        }
        budget = Budget(recipe.steps, recipe.minutes, recipe.positions)
        state = RunState(identity, network, optimizer)
        super().__init__(recipe.objective, state, budget, device, recipe.accumulate, Ranks.here())
        tuned_on_text = recipe.pretrained and not isinstance(self.data, PairData)
        self.ngrams = count_ngrams(self.data.sample_output()) if recipe.causal and not tuned_on_text else {}
        own_prompts = torch.tensor(self.data.keys, dtype=torch.long)
        state.private[PROMPTS] = torch.cat([origin.prompts if origin else NO_PROMPTS, own_prompts]).unique()
        if not has_public_data(recipe):
            state.private |= pack_ngrams(self.ngrams, network.config.vocab_size)

    def _count_positions(self, network: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
        tokens = arguments[0] if arguments else keywords["tokens"]
        if network.training:  # a pass with no gradient costs a third as much
            self.state.progress.positions += tokens.numel() // (1 if torch.is_grad_enabled() else 3)

    def loss_at(self, step: int) -> Loss:
        if step < self.recipe.opening_steps:
            return opening_loss(self.recipe, step)
        return ar_loss if step < self.recipe.ar_steps else self.loss

    def hooks(self, number: int, sequences: slice) -> dict[str, Any]:
        """For these sequences of the batch of this number."""
        data: Any = self.data
        hooks: dict[str, Any] = {}
        if "examples" in self.asks_for:
            hooks["examples"] = data.examples(number)[sequences]
        if "policy" in self.asks_for:
            hooks["policy"] = Policy(self.state.network, self.recipe, data.tokenizer, data.budget, self.state.progress)
        return hooks

    def batch_losses(self, number: int) -> Iterator[Tensor]:
        """Yield the loss of each piece of the batch. A long row goes apart, so that it costs only itself."""
        recipe = self.recipe
        loss_function = self.loss_at(self.state.progress.steps)
        batch = self.data.batch(number).to(self.device)
        noise = generator_for("noise", recipe.seed, number)
        pieces = [batch]
        if recipe.lora or (isinstance(self.data, PairData) and (recipe.pretrained or is_mostly_padding(batch))):
            pieces = in_pieces(batch, recipe.blocks * recipe.block_size)
        first = 0
        for piece in pieces:
            hooks = self.hooks(number, slice(first, first + len(piece.x0))) if loss_function is self.loss else {}
            first += len(piece.x0)
            with self.autocast():
                loss = loss_function(self.state.network, piece, noise, **hooks)
            if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
                raise ValueError(
                    "a loss must return a tensor that holds one number, computed from the network's logits"
                )
            yield loss if len(pieces) == 1 else loss * piece.scored.sum() / batch.scored.sum()

    def evaluate_if_worthwhile(self) -> bool:
        """In a short run of adapters, points of the curve are left out, so that they take about a tenth of the time."""
        progress = self.state.progress
        if not progress.steps:
            worthwhile = bool(self.recipe.pretrained)
        elif self.recipe.lora and self.share_done < 1:
            trained_since = (progress.steps - progress.curve[-1]["step"]) * self.recipe.batch_size
            worthwhile = trained_since >= 5 * sum(len(batch.x0) for batch in self.data.validation)
        else:
            worthwhile = True
        if worthwhile:
            self.evaluate()
        return worthwhile

    def evaluate(self) -> None:
        """Add a point to the held-out curve, with the same noise each time. Keep the weights, as `keep` says."""
        state = self.state
        progress = state.progress
        batches = self.data.validation
        eager = torch.compiler.set_stance("force_eager") if self.recipe.lora else nullcontext()  # compiling costs more
        with eager:
            bits = total_bits(state.network.eval(), self.recipe, batches, draws=1 if self.device.type == "cpu" else 8)
        state.network.train()
        bits_per_byte = bits / sum(
            self.data.tokenizer.count_bytes(batch.x0[batch.scored].tolist()) for batch in batches
        )
        if not math.isfinite(bits_per_byte):
            raise FloatingPointError(
                f"the held-out loss is not finite at step {progress.steps}. What was saved before is intact."
            )
        if self.recipe.keep == "last" or all(bits_per_byte <= point["bits_per_byte"] for point in progress.curve):
            progress.best_step = progress.steps
            state.best = {name: tensor.to("cpu", copy=True) for name, tensor in state.network.state_dict().items()}
        progress.curve.append(
            {"step": progress.steps, "seconds": round(progress.seconds, 1), "bits_per_byte": bits_per_byte}
        )

    @property
    def can_be_saved(self) -> bool:
        return bool(self.state.best)

    @property
    def epochs(self) -> float:
        """Return how often each pair has been drawn, on average."""
        assert isinstance(self.data, PairData)
        return self.state.progress.steps * self.accumulate * self.recipe.batch_size / len(self.data.rows)

    def outlook(self) -> str:
        if not isinstance(self.data, PairData) or (expected := self.epochs / self.share_done) >= 1:
            return ""
        minutes = self.state.progress.seconds / 60 / self.epochs
        return f"This run will see about {expected:.0%} of the pairs. One epoch would take about {minutes:.0f} minutes."

    def checkpoint(self) -> Checkpoint:
        state = self.state
        training: dict[str, Any] = {
            "data": self.data.description,
            "hardware": hardware(self.device),
            "precision": "bf16 autocast" if has_fast_bf16(self.device) else "fp32",
            "finished": self.share_done == 1,
            "earlier_positions": self.earlier_positions,
            **asdict(state.progress),
        }
        if isinstance(self.data, PairData):
            training["epochs"] = self.epochs
        config = state.network.config
        return Checkpoint(config, state.best, self.data.tokenizer, self.ngrams, self.recipe, training, self.base)

    def save(self, folder: Path) -> None:
        save_checkpoint(self.checkpoint(), folder)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a recipe is run, and what it cannot store."""

    device: Device = None
    overwrite: bool = False
    progress: bool = True
    compile: bool = False
    tokenizer: Any = None

    def __post_init__(self) -> None:
        require_flags(overwrite=self.overwrite, progress=self.progress, compile=self.compile)


def require_runnable(recipe: Recipe, folder: Path, data: Data | None, options: RunOptions) -> None:
    """All that can be refused before any work."""
    if data and data.would_read(folder):
        raise ValueError(f"{folder} is inside the data's folder, so it would be read as data; choose another out")
    if options.compile and not recipe.lora:
        raise ValueError("compile=True is for a run with lora=")
    if options.tokenizer is not None and (recipe.pretrained or recipe.start):
        raise ValueError("weights to start from come with their tokenizer, so tokenizer= cannot be given too")
    source = find_checkpoint(recipe.start) if recipe.start else recipe.pretrained
    if source and folder.resolve() == Path(source).expanduser().resolve():
        raise FileExistsError(f"{folder} holds the weights to start from; choose another folder")
    if Ranks.here().leads:
        require_own_folder(folder, MODEL_RUN)


def run_recipe(
    recipe: Recipe, folder: Path, device: torch.device, data: Data | None, options: RunOptions
) -> Checkpoint:
    """Train in `folder`, continuing the same run if it is there."""
    require_runnable(recipe, folder, data, options)
    show_progress = options.progress and Ranks.here().leads
    tokenizer = None if options.tokenizer is None else as_tokenizer(options.tokenizer)
    trainer = ModelTrainer(recipe, device, data, show_progress, tokenizer)
    if options.compile:
        for layer in trainer.state.network.layers:
            layer.compile(dynamic=True)
    with trainer.ranks.joined(device), locked(folder) if trainer.ranks.leads else nullcontext():
        trainer.run(folder, show_progress, options.overwrite)
    return trainer.checkpoint()
