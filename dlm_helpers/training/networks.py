"""The network that a run starts from: random, a published model's, or that of a model of ours."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..devices import has_fast_bf16
from ..pretrained.base import Base, whole_fingerprint
from ..pretrained.published import Published, load_published, with_mask
from ..shipped import find_checkpoint
from ..text import Tokenizer
from ..transformer import Transformer, TransformerConfig
from ..transformer.adapters import Adapted
from .checkpoint import Checkpoint, load_checkpoint
from .recipes import SIZES, Recipe


@dataclass(frozen=True)
class Origin:
    """Weights to start from, ready to train."""

    network: Any
    tokenizer: Tokenizer
    fingerprint: str
    base: Base | None = None  # under adapters


def random_network(recipe: Recipe, tokenizer: Tokenizer) -> Transformer:
    config = TransformerConfig(
        vocab_size=tokenizer.vocab_size,
        context=recipe.context,
        input_only=tokenizer.input_only,
        timed=recipe.objective == "sedd",
        learned_positions=recipe.learned_positions,
        **SIZES[recipe.size],  # type: ignore[arg-type]
    )
    return Transformer(config, recipe.seed)


def converted(published: Published, recipe: Recipe) -> Published:
    """A causal model gains a mask. Under MDLM it keeps predicting each position from the one before, as Dream does."""
    if not published.causal and recipe.objective != "mdlm":
        raise ValueError(f"{published.name} has only full attention, so its objective must be 'mdlm'")
    if recipe.context > (longest := published.network.config.context):
        raise ValueError(f"context={recipe.context} exceeds that of {published.name}, which is {longest}")
    return with_mask(published, shifted=recipe.objective == "mdlm") if published.causal else published


def with_adapters(published: Published, recipe: Recipe, rank: int, device: torch.device) -> Adapted:
    if not isinstance(published.network, Transformer):
        raise ValueError(f"lora is for Llama-shaped models, and {published.name} is an encoder; leave lora out")
    dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
    return Adapted(published.network, rank, published.tokenizer.mask_id, recipe.seed, dtype).to(device)


def unfrozen(network: Any, recipe: Recipe, device: torch.device) -> Any:
    network.config = replace(network.config, context=recipe.context)
    return network.to(device).requires_grad_(True).train()


def published_origin(recipe: Recipe, source: str, device: torch.device) -> Origin:
    published = load_published(source, device, torch.float32)
    if not recipe.lora:
        published = converted(published, recipe)
        return Origin(unfrozen(published.network, recipe, device), published.tokenizer, published.fingerprint)
    base = Base.of(source, published)
    published = converted(published, recipe)
    return Origin(with_adapters(published, recipe, recipe.lora, device), published.tokenizer, base.fingerprint, base)


def own_origin(recipe: Recipe, stored: Checkpoint, device: torch.device) -> Origin:
    if stored.base and recipe.lora:
        network: Any = with_adapters(converted(stored.base.load(device), recipe), recipe, recipe.lora, device)
        network.load_state_dict(stored.weights)
    else:
        network = unfrozen(stored.network(), recipe, device)
        if recipe.objective != stored.recipe.objective and recipe.pretrained:
            if not isinstance(network, Transformer):
                raise ValueError(f"{recipe.start} has only full attention, so its objective must be 'mdlm'")
            network.config = replace(network.config, shifted=recipe.objective == "mdlm")
    return Origin(network, stored.tokenizer, whole_fingerprint(network), stored.base)


def origin_of(recipe: Recipe, device: torch.device) -> Origin | None:
    """None for a run from scratch, whose network depends on the tokenizer that its data gives."""
    if recipe.start:
        return own_origin(recipe, load_checkpoint(find_checkpoint(recipe.start)), device)
    return published_origin(recipe, recipe.pretrained, device) if recipe.pretrained else None
