"""Low-rank adapters (LoRA, arXiv 2106.09685): a frozen backbone, with a small learned change to each matrix."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Attention
from .backbone import Transformer
from .config import encode_positions

MATRICES = ("qkv", "attention_out", "gate_up", "down")
MOST_KEPT = 1100  # tokens in a pass. A longer pass uses activation checkpointing


class LowRank(nn.Module):
    """Computes (W + BA) x with W frozen. B starts at zero, so training starts from the published model."""

    frozen: Tensor

    def __init__(self, weight: Tensor, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.register_buffer("frozen", weight, persistent=False)
        self.a = nn.Parameter(torch.randn(rank, inputs, generator=generator) / inputs**0.5)
        self.b = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.frozen.dtype)
        y = F.linear(rows, self.frozen)
        low = F.linear(rows, self.a.to(y.dtype))
        return y.addmm_(low, self.b.to(y.dtype).T).unflatten(0, x.shape[:-1])


class Embedding(nn.Module):
    """Looks tokens up in a frozen table, in which only the mask's row is learned."""

    frozen: Tensor

    def __init__(self, table: Tensor, mask_id: int) -> None:
        super().__init__()
        self.register_buffer("frozen", table, persistent=False)
        self.mask_id = mask_id
        self.mask = nn.Parameter(table[mask_id].float().clone())

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.where(tokens[..., None] == self.mask_id, self.mask, F.embedding(tokens, self.frozen))


@dataclass
class PrefixCache:
    """Holds a layer's keys and values for the tokens that all rows begin with. Gradients flow through it."""

    group: int  # query heads for each key head. Keys are repeated for them, since ungrouped attention trains faster
    keys: Tensor | None = None
    values: Tensor | None = None

    def write(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k = k.repeat_interleave(self.group, 1)
        v = v.repeat_interleave(self.group, 1)
        if self.keys is None or self.values is None:
            self.keys = k
            self.values = v
            return k, v
        rows = (len(k), -1, -1, -1)
        return torch.cat([self.keys.expand(rows), k], 2), torch.cat([self.values.expand(rows), v], 2)


def shared_length(tokens: Tensor, positions: Tensor, sees: Tensor, select: Tensor) -> int:
    """Count the leading tokens that have the same states in every row and need no logits, as a system prompt does."""
    L = tokens.shape[1]
    causal = torch.ones(L, L, dtype=torch.bool, device=tokens.device).tril()
    shared = (tokens == tokens[0]) & (positions == positions[0]) & (sees[:, 0] == causal).all(-1)
    shared &= ~select & ~select.roll(-1, 1)  # a shifted network reads a token's logits one position earlier
    return int(shared.all(0)[:-1].cumprod(0).sum())


class Adapted(nn.Module):
    """Trains a backbone through adapters. It takes over `base`, and its `state_dict` has only what is learned."""

    output_weight: Tensor
    final_norm: Tensor

    def __init__(self, base: Transformer, rank: int, mask_id: int, seed: int, dtype: torch.dtype) -> None:
        """Freeze `base`, with its matrices stored and multiplied in `dtype`."""
        super().__init__()
        self.config = base.config
        self.embed = Embedding(base.embedding.detach(), mask_id)
        self.register_buffer("output_weight", base.output_weight.detach().to(dtype), persistent=False)
        self.register_buffer("final_norm", base.final_norm.detach(), persistent=False)
        self.layers = base.layers
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers:
            for name, weight in list(layer.named_parameters()):
                delattr(layer, name)
                if name in MATRICES:
                    layer.add_module(name, LowRank(weight.detach().to(dtype), rank, generator))
                else:
                    layer.register_buffer(name, weight.detach(), persistent=False)

    @property
    def embedding(self) -> Tensor:
        return self.embed.frozen

    @torch.no_grad()
    def merged(self) -> Transformer:
        """Return a plain fp32 backbone with the adapters merged in, which can decode with a cache."""
        weights = {"embedding": self.embed.frozen, "final_norm": self.final_norm}
        weights |= {"output": self.output_weight} if self.config.untied else {}
        weights |= {name.removesuffix(".frozen"): each for name, each in self.layers.named_buffers(prefix="layers")}
        with torch.device("meta"):
            network = Transformer(self.config, seed=None)
        network.load_state_dict(
            {name: each.to(torch.float32, copy=True) for name, each in weights.items()}, assign=True
        )
        return merge(network.requires_grad_(False), self.state_dict(), self.embed.mask_id)

    def forward(
        self,
        tokens: Tensor,
        attention: Attention = "causal",
        positions: Tensor | None = None,
        select: Tensor | None = None,
        t: Tensor | None = None,
    ) -> Tensor:
        """Return logits as `Transformer.forward` does. A prefix that all rows share is computed once."""
        B, L = tokens.shape
        if positions is None:
            positions = torch.arange(L, device=tokens.device)[None]
        if isinstance(attention, str):
            everything = torch.ones(L, L, dtype=torch.bool, device=tokens.device)
            attention = everything.tril() if attention == "causal" else everything
        sees = attention.expand(B, 1, L, L)
        n = shared_length(tokens, positions, sees, select) if B > 1 and select is not None else 0

        prefixes = [PrefixCache(self.config.heads // self.config.kv_heads) for _ in self.layers]
        if n:
            self.hidden(tokens[:1, :n], positions[:1, :n], "causal", prefixes)
        recompute = n + B * (L - n) > MOST_KEPT and torch.is_grad_enabled()
        hidden = self.hidden(tokens[:, n:], positions[:, n:], sees[:, :, n:], prefixes, recompute)
        if self.config.shifted:
            hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], 1)
        wanted = hidden if select is None else hidden[select[:, n:]]
        return F.linear(wanted.to(self.output_weight.dtype), self.output_weight)

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        prefixes: list[PrefixCache],
        recompute: bool = False,
    ) -> Tensor:
        x = self.embed(tokens)
        encoding = encode_positions(positions, self.config)
        for layer, prefix in zip(self.layers, prefixes, strict=True):
            if recompute:
                x = checkpoint(partial(rerun, layer, prefix), x, encoding, attention, use_reentrant=False)
            else:
                x = layer(x, encoding, attention, prefix)
        return torch.rms_norm(x, (self.config.width,), self.final_norm, self.config.norm_eps)


def rerun(layer: nn.Module, prefix: PrefixCache, *arguments: object) -> Tensor:
    """Run a layer on a copy of its cache, since activation checkpointing runs it twice."""
    return layer(*arguments, replace(prefix))


def adapter_shapes(base: Transformer, rank: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the tensors in the `state_dict` of an `Adapted`."""
    shapes: dict[str, tuple[int, ...]] = {"embed.mask": (base.config.width,)}
    for name, weight in base.layers.named_parameters(prefix="layers"):
        if name.endswith(MATRICES):
            shapes[f"{name}.a"] = (rank, weight.shape[1])
            shapes[f"{name}.b"] = (weight.shape[0], rank)
    return shapes


@torch.no_grad()
def merge(base: Transformer, adapters: dict[str, Tensor], mask_id: int) -> Transformer:
    """Add BA to each W in place, so that adapters cost nothing in decoding. Half precision loses small changes."""
    for name, weight in base.layers.named_parameters(prefix="layers"):
        if name.endswith(MATRICES):
            weight.add_((adapters[f"{name}.b"].float() @ adapters[f"{name}.a"].float()).to(weight.device))
    base.embedding[mask_id] = adapters["embed.mask"].to(base.embedding)
    return base
