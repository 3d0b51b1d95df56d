"""A model's network as its decoders want it, on the fastest path that suits the device."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..common.devices import processor_name
from ..common.hub import require_extra
from ..decoding.ngrams import NgramTable
from ..diffusion.sedd import ScoreModel, ScoreNoise
from ..drafter.network import Drafter
from ..drafter.runner import WithDrafter
from ..records.task import Task, task
from ..text.tokenizer import Tokenizer
from ..training.checkpoint import NO_PROMPTS
from ..training.grids import GridDenoiser
from ..training.recipe import Recipe
from ..transformer.backbone import Transformer
from ..transformer.fast.compiled import CompiledRunner
from ..transformer.fast.graphs import GraphRunner
from ..transformer.fast.packed import gains_from_packing, packed_copy
from ..transformer.session import Runner
from ..transformer.shifted import Shifted


@dataclass(frozen=True)
class Parts:
    """What a model is made of, wherever it came from."""

    network: Any  # the backbone, or a published encoder that is called like it
    tokenizer: Tokenizer
    recipe: Recipe
    training: dict[str, Any]
    ngrams: NgramTable = field(default_factory=dict)
    drafter: Drafter | None = None
    name: str = ""  # these two say which drafters belong to it
    fingerprint: str = ""
    prompts: Tensor = NO_PROMPTS  # as `Checkpoint` has them

    @property
    def task(self) -> Task | None:
        return task(self.recipe.task) if self.recipe.task else None

    @property
    def longest_answer(self) -> int:
        """Return the most tokens in an answer, for a model that was trained on a task or on pairs, and else 0."""
        return self.task.max_new_tokens if self.task else self.training.get("data", {}).get("longest_answer", 0)


def runner_for(network: Transformer, compile: bool, block_size: int | None = None) -> Runner:
    """The runner that suits the network's device."""
    device = network.embedding.device
    if compile and not isinstance(network, Transformer):
        raise ValueError("compile=True is for our own backbone, and this encoder is run by transformers")
    if not compile and isinstance(network, Transformer) and gains_from_packing(network):
        # On Intel's processors the BLAS multiplies by one vector faster than oneDNN does; on AMD's it is slower.
        return Runner(packed_copy(network), block_size, network if "Intel" in processor_name() else None)
    tuned = GraphRunner if device.type == "cuda" else CompiledRunner
    return (tuned if compile else Runner)(network.pack() if device.type == "cpu" else network, block_size)


def int8_runner(parts: Parts) -> Runner:
    network = parts.network
    if not isinstance(network, Transformer) or network.config.timed or network.config.learned_positions:
        raise ValueError("dtype='int8' is for Llama-shaped models: not an encoder, SEDD, or one with learned positions")
    require_extra("onnxruntime", "dtype='int8' needs")
    from ..transformer.fast.int8.runner import Int8Runner

    opening = parts.tokenizer.opening if parts.recipe.causal else ()
    return Int8Runner(network, opening=opening, taps=parts.drafter.config.taps if parts.drafter else ())


def decoders_view(runner: Runner, parts: Parts) -> Any:
    """The network with the protocol that its objective's decoders know."""
    recipe = parts.recipe
    tokenizer = parts.tokenizer
    if recipe.timed:
        noise = ScoreNoise(recipe.noise, tokenizer.end_id + 1, tokenizer.mask_id)
        return ScoreModel(runner.denoise, noise, runner.context)
    if recipe.task and recipe.in_place:
        return GridDenoiser(runner.denoise, task(recipe.task).cells, tokenizer, runner.context)
    view = Shifted(runner) if recipe.shifted else runner
    return WithDrafter(runner, view.open, parts.drafter, tokenizer, parts.network) if parts.drafter else view
