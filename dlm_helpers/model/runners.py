"""Running a model's network for its decoders: on the fastest path, in batches that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..common.devices import processor_name
from ..common.shipped import cache_folder
from ..decoding.base import Decoder, Traits
from ..decoding.ngrams import NgramTable
from ..decoding.record import Row
from ..diffusion.sedd import ScoreModel, ScoreNoise
from ..drafter.network import Drafter
from ..drafter.runner import WithDrafter
from ..tasks.base import Task, task
from ..text.tokenizer import Tokenizer
from ..training.checkpoint import NO_PROMPTS
from ..training.grids import GridDenoiser, noise_ids
from ..training.networks import CustomNetwork
from ..training.recipe import Recipe
from ..transformer.backbone import Transformer
from ..transformer.config import TransformerConfig
from ..transformer.fast.compiled import CompiledRunner
from ..transformer.fast.graphs import GraphRunner
from ..transformer.fast.packed import gains_from_packing, packed_copy
from ..transformer.session import Runner, Shifted
from .request import warn_caller


@dataclass(frozen=True)
class Parts:
    """Holds what a model is made of, wherever it came from."""

    network: Any  # the backbone, or a published encoder that is called like it
    tokenizer: Tokenizer
    recipe: Recipe
    training: dict[str, Any]
    ngrams: NgramTable = field(default_factory=dict)
    drafter: Drafter | None = None
    name: str = ""  # the name and the fingerprint say which drafters belong to it
    fingerprint: str = ""
    prompts: Tensor = NO_PROMPTS  # the keys of the prompts that it was trained on
    files: frozenset[Path] = frozenset()  # of a published model's weights
    # With stored int8 weights, `network` has only its embeddings, and these three stand in for the rest.
    int8_folder: Path | None = None
    whole_fingerprint: str = ""
    load_floats: Callable[[], Any] | None = None

    @property
    def task(self) -> Task | None:
        return task(self.recipe.task) if self.recipe.task else None

    @property
    def longest_answer(self) -> int:
        """Return the most tokens in an answer, for a model that was trained on a task or on pairs, and else 0."""
        return self.task.max_new_tokens if self.task else self.training.get("data", {}).get("longest_answer", 0)


def runner_for(network: Transformer, compile: bool, block_size: int | None = None) -> Runner:
    """Return the runner that suits the network's device."""
    device = network.embedding.device
    if compile and (isinstance(network, CustomNetwork) or bool(getattr(network, "state_width", 0))):
        warn_caller("compile=True is for our backbone without self_conditioning, so this model runs eager", UserWarning)
        compile = False
    if compile and not isinstance(network, Transformer):
        raise ValueError("compile=True is for our own backbone, and this encoder is run by transformers")
    if not compile and isinstance(network, Transformer) and gains_from_packing(network):
        # On Intel's processors the BLAS multiplies by one vector faster than oneDNN does; on AMD's it is slower.
        return Runner(packed_copy(network), block_size, network if "Intel" in processor_name() else None)
    network = network.pack() if device.type == "cpu" else network
    if not compile:
        return Runner(network, block_size)
    if device.type == "cuda":
        return GraphRunner(network, block_size)
    return CompiledRunner(network, block_size, folder=cache_folder())


def int8_runner(parts: Parts) -> Runner:
    from ..transformer.fast.int8.runner import Int8Runner

    return Int8Runner(parts.network, taps=parts.drafter.config.taps if parts.drafter else (), folder=parts.int8_folder)


def decoders_view(runner: Runner, parts: Parts) -> Any:
    """Wrap a runner in the protocol that its objective's decoders expect."""
    recipe = parts.recipe
    tokenizer = parts.tokenizer
    if not recipe.self_conditioning:  # a network of the user's own may take a state that it never learned to use
        runner.state_width = 0
    if recipe.timed:
        noise = ScoreNoise(recipe.noise, tokenizer.end_id + 1, tokenizer.mask_id)
        return ScoreModel(runner.denoise, noise, runner.context, state_width=runner.state_width)
    if parts.task and recipe.in_place:
        ids = noise_ids(parts.task, tokenizer)
        return GridDenoiser(runner.denoise, parts.task.cells, tokenizer, runner.context, runner.state_width, ids)
    view = Shifted(runner) if recipe.shifted else runner
    return WithDrafter(runner, view.open, parts.drafter, tokenizer, parts.network) if parts.drafter else view


MOST_ROWS = 1024
MOST_UNSPLIT_ROWS = 16  # a list this short is never split to save memory
FREE_PADDING = 512  # this many tokens of padding cost less than another batch would
MOST_BYTES = {"cpu": 2**30, "mps": 2**30, "cuda": 2**32}  # for a batch's cache and one pass, roughly
BYTES_PER_LOGIT = 24  # sampling holds several copies, in fp64


def row_bytes(network: Any, traits: Traits, decoder: Decoder, length: int) -> int:
    """Estimate the memory that one row takes, for a text of `length` tokens in all."""
    vocab_size, width = network.embedding.shape
    config = network.config
    cache = 8 * config.layers * config.kv_heads * config.head_width if isinstance(config, TransformerConfig) else 0
    activations = 64 * width + 8 * length  # the second term is the attention mask
    predicted = length if traits.attention == "full" else 1
    predicted = max(predicted, *(getattr(decoder, name, None) or 1 for name in ("draft_length", "block_size")))
    return int(length * (cache + activations) + predicted * vocab_size * BYTES_PER_LOGIT)


def of_like_length(rows: list[Row]) -> list[list[Row]]:
    """Group the rows so that a group's first pass, which pads all to its longest prompt, is not mostly padding."""
    lengths = [len(row.prompt) for row in rows]
    if len(rows) * max(lengths, default=0) <= 2 * sum(lengths) + FREE_PADDING:
        return [rows]
    middle = (min(lengths) + max(lengths)) / 2
    longer = [row for row in rows if len(row.prompt) > middle]
    return of_like_length(longer) + of_like_length([row for row in rows if len(row.prompt) <= middle])


def in_batches(rows: list[Row], network: Any, traits: Traits, decoder: Decoder) -> list[list[Row]]:
    """Divide the rows into batches. A list that fits in memory and needs little padding is one batch, in its order."""
    return [batch for group in of_like_length(rows) for batch in within_memory(group, network, traits, decoder)]


def within_memory(rows: list[Row], network: Any, traits: Traits, decoder: Decoder) -> list[list[Row]]:
    if len(rows) <= MOST_UNSPLIT_ROWS:
        return [rows]

    def length(row: Row) -> int:
        return int(min(len(row.prompt) + row.budget + len(row.suffix), network.config.context))

    def most_with(longest: Row) -> int:
        room = MOST_BYTES[network.embedding.device.type] // row_bytes(network, traits, decoder, length(longest))
        return min(max(room, 1), MOST_ROWS)

    waiting = sorted(rows, key=length, reverse=True)
    if len(rows) <= most_with(waiting[0]):
        return [rows]
    batches = []
    start = 0
    while start < len(waiting):
        batches.append(waiting[start : start + most_with(waiting[start])])
        start += len(batches[-1])
    return batches
