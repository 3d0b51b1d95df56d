"""Training a model by a recipe: the weights that it starts from, its loss, its evaluation and its checkpoint."""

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

from ..common.devices import training_dtype
from ..common.functions import STORED_PREFIX
from ..common.shipped import find_checkpoint
from ..decoding.ngrams import count_ngrams
from ..diffusion.batch import Loss
from ..diffusion.objectives import ar_loss
from ..diffusion.refinement import self_conditioned
from ..pretrained.encoder import Encoder
from ..pretrained.published import Base, Published, load_published, whole_fingerprint, with_mask
from ..records.source import Data
from ..records.splits import SplitData
from ..text.tokenizer import Tokenizer
from ..transformer import Transformer, TransformerConfig
from ..transformer.adapters import Adapted
from .checkpoint import (
    NO_PROMPTS,
    PROMPTS,
    Checkpoint,
    has_public_data,
    load_checkpoint,
    pack_ngrams,
    save_checkpoint,
    total_positions,
)
from .data import in_pieces, is_mostly_padding, seeded_generator, total_bits
from .loop import Ranks, Trainer
from .networks import CustomConfig, CustomNetwork
from .optimizer import Optimizer
from .pairs import PairData, TaskData
from .policy import Policy
from .recipe import NO_ROLLOUT, OPENING_TOKENS, SIZES, Recipe
from .rollouts import rollout_loss
from .sources import training_data
from .state import MODEL_RUN, Budget, RunState

HOOKS = {"examples", "policy"}  # what a loss is also given, if it has a parameter for it


@dataclass(frozen=True)
class StartingWeights:
    """Holds existing weights that a run starts from, ready to train."""

    network: Any
    tokenizer: Tokenizer
    fingerprint: str
    base: Base | None = None  # the published model under adapters
    positions: int = 0  # the compute that our own runs have spent on them
    prompts: Tensor = NO_PROMPTS  # the `prompt_key` of all that those runs were trained on
    whole_fingerprint: str | None = None  # where `fingerprint` covers only some of the weights


def random_network(recipe: Recipe, tokenizer: Tokenizer) -> Transformer | CustomNetwork:
    """Build an untrained network. The tokenizer and the objective override parts of any given shape."""
    if recipe.network:
        sizes = {"vocab_size": tokenizer.vocab_size, "context": recipe.context, "outputs": tokenizer.spelled_ids}
        network = CustomNetwork(CustomConfig(kind=recipe.network, **sizes), recipe.seed)
        if recipe.self_conditioning and not network.state_width:
            raise ValueError(f"self_conditioning needs a network with a state_width, and {recipe.network} has none")
        if odd := [
            name
            for name, each in network.module.state_dict().items()
            if not each.half().isfinite().all() and each.is_floating_point()
        ]:
            raise ValueError(
                f"{odd[0]} cannot be stored in fp16; if it is a constant, register it with persistent=False"
            )
        return network
    config = replace(
        recipe.config or TransformerConfig(vocab_size=recipe.vocab_size, **SIZES[recipe.size]),  # type: ignore[arg-type]
        vocab_size=tokenizer.vocab_size,
        context=recipe.context,
        input_only=tokenizer.input_only,
        timed=recipe.timed,
        learned_positions=recipe.learned_positions,
        self_conditioning=recipe.self_conditioning,
    )
    return Transformer(config, recipe.seed)


def with_mask_token(published: Published, recipe: Recipe) -> Published:
    """Give a causal model a mask token. Under full attention it predicts from the position before, as Dream does."""
    if not published.causal and not recipe.full_attention:
        raise ValueError(f"{published.name} is not a causal model, so its objective must be 'mdlm'")
    if recipe.context > (longest := published.network.config.context):
        raise ValueError(f"context={recipe.context} exceeds that of {published.name}, which is {longest}")
    return with_mask(published, shifted=recipe.full_attention) if published.causal else published


def with_adapters(published: Published, recipe: Recipe, rank: int, device: torch.device) -> Adapted:
    if not isinstance(published.network, Transformer):
        raise ValueError(f"lora is for Llama-shaped models, and {published.name} is an encoder; leave lora out")
    dtype = training_dtype(device)
    return Adapted(published.network, rank, published.tokenizer.mask_id, recipe.seed, dtype).to(device)


def unfrozen(network: Any, recipe: Recipe, device: torch.device) -> Any:
    network.config = replace(network.config, context=recipe.context)
    return network.to(device).requires_grad_(True).train()


def weights_of_published(recipe: Recipe, source: str, device: torch.device) -> StartingWeights:
    """Load a published model, with new adapters or with all its weights trainable."""
    published = load_published(source, device, torch.float32)
    if not recipe.lora:
        whole = whole_fingerprint(published.network)
        published = with_mask_token(published, recipe)
        network = unfrozen(published.network, recipe, device)
        return StartingWeights(network, published.tokenizer, published.fingerprint, whole_fingerprint=whole)
    base = Base.of(source, published)
    published = with_mask_token(published, recipe)
    network = with_adapters(published, recipe, recipe.lora, device)
    return StartingWeights(network, published.tokenizer, base.fingerprint, base)


def weights_of_checkpoint(recipe: Recipe, stored: Checkpoint, device: torch.device) -> StartingWeights:
    """Prepare a checkpoint of ours for further training."""
    if stored.base and recipe.lora:
        network: Any = with_adapters(with_mask_token(stored.base.load(device), recipe), recipe, recipe.lora, device)
        network.load_state_dict(stored.weights)
    else:
        network = unfrozen(stored.network(), recipe, device)
        if recipe.full_attention != stored.recipe.full_attention and recipe.pretrained:
            if not isinstance(network, Transformer):
                raise ValueError(f"{recipe.start} has only full attention, so its objective must be 'mdlm'")
            network.config = replace(network.config, shifted=recipe.full_attention)
    history = total_positions(stored.training), stored.prompts
    return StartingWeights(network, stored.tokenizer, whole_fingerprint(network), stored.base, *history)


def starting_weights(recipe: Recipe, device: torch.device) -> StartingWeights | None:
    """Load the weights to start from. Return None for a run from scratch, which needs its tokenizer first."""
    if recipe.start:
        return weights_of_checkpoint(recipe, load_checkpoint(find_checkpoint(recipe.start)), device)
    return weights_of_published(recipe, recipe.pretrained, device) if recipe.pretrained else None


def loss_of(recipe: Recipe) -> Loss:
    """Return the recipe's own loss, or else its objective's."""
    for name, value in (("loss", recipe.loss), ("schedule", recipe.schedule)):
        if isinstance(value, str) and value.startswith(STORED_PREFIX):
            raise ValueError(f"a checkpoint stores no code, so pass the function {value.split()[1]} again, as {name}=")
    return recipe.loss if callable(recipe.loss) else recipe.with_settings(recipe.method.loss)


def opening_loss(recipe: Recipe, step: int) -> Loss:
    """Return the loss at one of `opening_steps`. A joint model's AR mode learns first, and its denoiser follows.

    In a long answer that is mostly fixed text, the few tokens that are copied from the prompt can stay at chance for
    thousands of steps. A short opening is soon learned, and then all of the gradient is theirs.
    """
    if step < 0.4 * recipe.opening_steps:
        return ar_loss
    return loss_of(replace(recipe, blocks=min(recipe.blocks, math.ceil(OPENING_TOKENS / recipe.block_size))))


class ModelTrainer(Trainer):
    """Trains the model that a recipe describes."""

    kind = MODEL_RUN

    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        data: Data | SplitData | None = None,
        progress: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """Prepare the run. `data` replaces the recipe's file. With no `tokenizer` or weights, one is learned."""
        self.recipe = recipe
        self.loss = loss_of(recipe)
        start = starting_weights(recipe, device)
        self.data = training_data(recipe, start.tokenizer if start else tokenizer, data, progress)
        self.asks_for = HOOKS & inspect.signature(self.loss).parameters.keys()
        if self.asks_for and (recipe.opening_steps or not isinstance(self.data, PairData | TaskData)):
            raise ValueError(f"a loss that takes {min(self.asks_for)} needs prompts with their whole answers, not text")
        if recipe.rollout and not isinstance(self.data, PairData | TaskData):
            raise ValueError(NO_ROLLOUT)
        self.base = start.base if start else None
        self.earlier_positions = start.positions if start else 0
        self.large = bool(recipe.pretrained and not recipe.lora)  # every weight of a published model is trained

        network = start.network if start else random_network(recipe, self.data.tokenizer).to(device)
        if isinstance(network, Encoder) and isinstance(self.data, PairData):  # an answer must be able to end
            never = set(network.config.never) - {self.data.tokenizer.end_id}
            network.config = replace(network.config, never=sorted(never))
        # Adapters read a shared opening once, so their compute is counted where tokens are embedded.
        counted = network.get_submodule("embed" if recipe.lora else "")
        counted.register_forward_pre_hook(self._count_positions, with_kwargs=True)
        matrices = [] if self.large else [weight for weight in network.layers.parameters() if weight.ndim == 2]
        optimizer = Optimizer(network, matrices, recipe.learning_rate, recipe.weight_decay, training_dtype(device))

        identity = asdict(recipe.as_stored()) | {
            "file": None,
            "the data's hash": self.data.description["sha256"],
            "the starting weights' fingerprint": start.fingerprint if start else None,
            "the fingerprint of all those weights": start.whole_fingerprint if start else None,
            "your tokenizer's hash": tokenizer and hashlib.sha256(tokenizer.to_json().encode()).hexdigest()[:16],
            "reader": self.data.description["reader"] if data and recipe.file else None,
        }
        budget = Budget(recipe.steps, recipe.minutes, recipe.positions)
        state = RunState(identity, network, optimizer)
        super().__init__(recipe.objective, state, budget, device, recipe.accumulate, Ranks.here())
        tuned_on_text = recipe.pretrained and not isinstance(self.data, PairData)
        self.ngrams = count_ngrams(self.data.sample_output()) if recipe.causal and not tuned_on_text else {}
        own_prompts = torch.tensor(self.data.keys, dtype=torch.long)
        state.private[PROMPTS] = torch.cat([start.prompts if start else NO_PROMPTS, own_prompts]).unique()
        if not has_public_data(recipe):
            state.private |= pack_ngrams(self.ngrams, network.config.vocab_size)

    def _count_positions(self, network: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
        tokens = arguments[0] if arguments else keywords["tokens"]
        if network.training:  # a pass with no gradient costs a third as much
            self.state.progress.positions += tokens.numel() // (1 if torch.is_grad_enabled() else 3)

    def step(self) -> float:
        """Take a step. A user's network may draw from the global generator, as dropout does, so that is seeded too."""
        if not self.recipe.network:
            return super().step()
        seed = seeded_generator("network", self.recipe.seed, self.state.progress.steps, self.ranks.rank).initial_seed()
        on_gpu = self.device.type == "cuda"
        with torch.random.fork_rng(devices=[self.device] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.default_generators[self.state.network.embedding.device.index].manual_seed(seed)
            return super().step()

    def loss_at(self, step: int) -> Loss:
        if step < self.recipe.opening_steps:
            return opening_loss(self.recipe, step)
        return ar_loss if step < self.recipe.ar_steps else self.loss

    def hooks(self, number: int, sequences: slice) -> dict[str, Any]:
        """Return the `examples` and `policy` that the loss asks for, for these sequences of batch `number`."""
        data: Any = self.data
        hooks: dict[str, Any] = {}
        if "examples" in self.asks_for:
            hooks["examples"] = data.examples(number)[sequences]
        if "policy" in self.asks_for:
            hooks["policy"] = Policy(self.state.network, self.recipe, data.tokenizer, data.budget, self.state.progress)
        return hooks

    def batch_losses(self, number: int) -> Iterator[Tensor]:
        """Yield the loss of each piece of the batch. A long row is a piece alone, so it pads no other."""
        recipe = self.recipe
        loss_function = self.loss_at(self.state.progress.steps)
        batch = self.data.batch(number).to(self.device)
        noise = seeded_generator("noise", recipe.seed, number)
        network = self.state.network
        if recipe.rollout:
            pool = self.state.pools.setdefault(str(number % self.accumulate), {})
            with self.autocast():
                loss = rollout_loss(
                    network, batch, noise, pool, recipe.rollout, recipe.mask_share, recipe.self_conditioning
                )
            yield loss
            return
        network = self_conditioned(network, noise) if recipe.self_conditioning else network
        pieces = [batch]
        if recipe.lora or (isinstance(self.data, PairData) and (recipe.pretrained or is_mostly_padding(batch))):
            pieces = in_pieces(batch, recipe.blocks * recipe.block_size)
        first = 0
        for piece in pieces:
            hooks = self.hooks(number, slice(first, first + len(piece.x0))) if loss_function is self.loss else {}
            first += len(piece.x0)
            with self.autocast():
                loss = loss_function(network, piece, noise, **hooks)
            if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
                raise ValueError(
                    "a loss must return a tensor that holds one number, computed from the network's logits"
                )
            yield loss if len(pieces) == 1 else loss * piece.scored.sum() / batch.scored.sum()

    def evaluate_if_worthwhile(self) -> bool:
        """Evaluate, unless that would take over about a tenth of a short run of adapters. Return which."""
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
        """Add a point to the held-out curve, with the same noise each time, and keep the weights if `keep` says so."""
        state = self.state
        progress = state.progress
        batches = self.data.validation
        eager = torch.compiler.set_stance("force_eager") if self.recipe.lora else nullcontext()  # compiling costs more
        with eager:
            bits = total_bits(state.network.eval(), self.recipe, batches, draws=1 if self.device.type == "cpu" else 8)
        state.network.train()
        size = sum(self.data.tokenizer.count_bytes(batch.x0[batch.scored].tolist()) for batch in batches)
        bits_per_byte = bits / size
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

    def forecast(self) -> str:
        """Return a warning if the run will end before it has seen every pair."""
        if not isinstance(self.data, PairData) or (expected := self.epochs / self.share_done) >= 1:
            return ""
        minutes = self.state.progress.seconds / 60 / self.epochs
        return f"This run will see about {expected:.0%} of the pairs. One epoch would take about {minutes:.0f} minutes."

    def checkpoint(self) -> Checkpoint:
        state = self.state
        progress = asdict(state.progress)
        training: dict[str, Any] = {
            "data": self.data.description,
            **progress.pop("machine"),
            "finished": self.share_done == 1,
            "earlier_positions": self.earlier_positions,
            **progress,
        }
        if isinstance(self.data, PairData):
            training["epochs"] = self.epochs
        config = state.network.config
        return Checkpoint(config, state.best, self.data.tokenizer, self.ngrams, self.recipe, training, self.base)

    def save(self, folder: Path) -> None:
        save_checkpoint(self.checkpoint(), folder)
