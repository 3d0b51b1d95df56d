"""The network that a run starts from: random, a published model's, or that of a model of ours."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..common.devices import training_dtype
from ..common.shipped import find_checkpoint
from ..pretrained.published import Base, Published, load_published, whole_fingerprint, with_mask
from ..text import Tokenizer
from ..transformer import Transformer, TransformerConfig
from ..transformer.adapters import Adapted
from .checkpoint import NO_PROMPTS, Checkpoint, load_checkpoint, total_positions
from .recipe import SIZES, Recipe


@dataclass(frozen=True)
class Origin:
    """Weights to start from, ready to train."""

    network: Any
    tokenizer: Tokenizer
    fingerprint: str
    base: Base | None = None  # under adapters
    positions: int = 0  # the compute that our own runs have spent on them
    prompts: Tensor = NO_PROMPTS  # that those runs were trained on
    whole_fingerprint: str | None = None  # where `fingerprint` covers only some of the weights


def random_network(recipe: Recipe, tokenizer: Tokenizer) -> Transformer:
    """The tokenizer and the objective decide some of any shape."""
    config = replace(
        recipe.config or TransformerConfig(vocab_size=recipe.vocab_size, **SIZES[recipe.size]),  # type: ignore[arg-type]
        vocab_size=tokenizer.vocab_size,
        context=recipe.context,
        input_only=tokenizer.input_only,
        timed=recipe.timed,
        learned_positions=recipe.learned_positions,
    )
    return Transformer(config, recipe.seed)


def converted(published: Published, recipe: Recipe) -> Published:
    """A causal model gains a mask. Under full attention it still predicts from the position before, as Dream does."""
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


def published_origin(recipe: Recipe, source: str, device: torch.device) -> Origin:
    published = load_published(source, device, torch.float32)
    if not recipe.lora:
        whole = whole_fingerprint(published.network)
        published = converted(published, recipe)
        network = unfrozen(published.network, recipe, device)
        return Origin(network, published.tokenizer, published.fingerprint, whole_fingerprint=whole)
    base = Base.of(source, published)
    published = converted(published, recipe)
    return Origin(with_adapters(published, recipe, recipe.lora, device), published.tokenizer, base.fingerprint, base)


def own_origin(recipe: Recipe, stored: Checkpoint, device: torch.device) -> Origin:
    if stored.base and recipe.lora:
        network: Any = with_adapters(converted(stored.base.load(device), recipe), recipe, recipe.lora, device)
        network.load_state_dict(stored.weights)
    else:
        network = unfrozen(stored.network(), recipe, device)
        if recipe.full_attention != stored.recipe.full_attention and recipe.pretrained:
            if not isinstance(network, Transformer):
                raise ValueError(f"{recipe.start} has only full attention, so its objective must be 'mdlm'")
            network.config = replace(network.config, shifted=recipe.full_attention)
    history = total_positions(stored.training), stored.prompts
    return Origin(network, stored.tokenizer, whole_fingerprint(network), stored.base, *history)


def origin_of(recipe: Recipe, device: torch.device) -> Origin | None:
    """None for a run from scratch, whose network depends on the tokenizer that its data gives."""
    if recipe.start:
        return own_origin(recipe, load_checkpoint(find_checkpoint(recipe.start)), device)
    return published_origin(recipe, recipe.pretrained, device) if recipe.pretrained else None
