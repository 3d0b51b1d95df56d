"""Running the backbone for a decoder: with a KV cache, or as a stateless denoiser."""

from array import array
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from .attention import Attention, LayerCache, linear
from .backbone import Transformer
from .config import encode_positions, encoding_table
from .steps import StaticStep, WholePass, plan_pass, visibility

Rows = list[list[int]]
USUAL_TEXT = 1024  # tokens. A published model's whole context would be a huge cache
Arguments = ParamSpec("Arguments")


def without_gradients(call: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Turn gradients off around a call that writes a cache in place, but spare decoders the cost of `no_grad`."""
    guarded = torch.no_grad()(call)

    @wraps(call)
    def chosen(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        return (guarded if torch.is_grad_enabled() else call)(*args, **kwargs)

    return chosen


class CachedSession:
    """Saves and restores a session's keys and values, for prefix caching."""

    buffers: Any  # each layer's keys and then its values, (B, G, S, K)

    def save(self, length: int) -> dict[str, Tensor]:
        """Return a copy of the first row's cache, up to position `length`."""
        return {"cache": torch.stack([buffer[0, :, :length] for buffer in self.buffers])}

    def restore(self, tokens: list[int], saved: dict[str, Tensor]) -> None:
        """Give every row the saved cache of `tokens`, as if it had read them."""
        for buffer, known in zip(self.buffers, saved["cache"], strict=True):
            buffer[:, :, : len(tokens)] = known


class BatchSession(CachedSession):
    """Holds the KV cache of a batch. It drops finished rows, and attends only to slots in use.

    `step` is a `StaticStep`, as it is or compiled.
    """

    def __init__(self, step: Callable[..., Tensor], buffers: list[Tensor], block_size: int = 1) -> None:
        self.step = step
        self.buffers = buffers
        self.block_size = block_size
        self.kept = list(range(len(buffers[0])))
        self.spare = buffers[0].shape[2] - 1
        self.count_to = cache(partial(torch.arange, device=buffers[0].device))

    @without_gradients
    def __call__(
        self, tokens: Rows, starts: list[int], noisy: int = 0, keep: int = 1, parents: Rows | None = None
    ) -> Tensor:
        live = [at for at, b in enumerate(self.kept) if tokens[b]]
        if 0 < len(live) < len(self.kept):
            self.drop_all_but(live, cached=max(starts))
        rows = [tokens[b] for b in self.kept]
        firsts = [starts[b] for b in self.kept]
        length = max(keep, *map(len, rows))
        wanted = self.count_to(-keep, 0)
        plan = plan_pass(rows, firsts, noisy, length, self.spare, self.block_size).to(wanted.device)
        in_use = max(first + len(row) for first, row in zip(firsts, rows, strict=True))
        seen = torch.arange(in_use, device=wanted.device)
        if parents:
            logits = self.read_trees(plan, seen, wanted, rows, firsts, [parents[b] for b in self.kept])
        else:
            logits = self.step(plan, seen, wanted, *self.buffers)
        if len(self.kept) == len(tokens):
            return logits
        every_row = logits.new_zeros(len(tokens), *logits.shape[1:])
        every_row[self.kept] = logits
        return every_row

    def read_trees(
        self, plan: Tensor, seen: Tensor, wanted: Tensor, rows: Rows, firsts: list[int], parents: Rows
    ) -> Tensor:
        assert isinstance(self.step, StaticStep)
        tokens, slots, horizons = plan
        positions = slots.clone()
        visible = seen <= horizons[:, None, :, None]
        for b, (row, first) in enumerate(zip(rows, firsts, strict=True)):
            sees = visibility(first, len(row), 0, 1, parents[b])
            visible[b, 0, -len(row) :, : first + len(row)] = sees
            positions[b, -len(row) :] = sees.sum(1) - 1
        return self.step.logits(tokens, slots, positions, visible, wanted, self.buffers)

    def drop_all_but(self, live: list[int], cached: int) -> None:
        """Move the last live rows into the places of finished ones, and cut the buffers short."""
        count = len(live)
        holes = sorted(set(range(count)) - set(live))
        moved = [at for at in live if at >= count]
        for buffer in self.buffers:
            buffer[holes, :, :cached] = buffer[moved, :, :cached]
        for hole, at in zip(holes, moved, strict=True):
            self.kept[hole] = self.kept[at]
        self.buffers = [buffer[:count] for buffer in self.buffers]
        self.kept = self.kept[:count]


class SoloSession(CachedSession):
    """Holds the KV cache of one row. It is tuned for eager execution, with slices and no mask for a single token."""

    def __init__(self, network: Transformer, for_one_token: Transformer, slots: int, block_size: int = 1) -> None:
        config = network.config
        self.block_size = block_size
        self.network = network
        self.for_one = (for_one_token, for_one_token.output_weight)
        self.for_several = (network, network.output_weight)
        self.encodings = encoding_table(config, slots, network.embedding.device)
        buffers = network.embedding.new_empty(config.layers, 2, 1, config.kv_heads, slots, config.head_width)
        self.buffers = buffers.flatten(0, 1)
        self.caches = [LayerCache(keys, values) for keys, values in buffers]
        self.seen, self.unseen = network.embedding.new_tensor([0, -torch.inf])  # what attention adds to a key's score

    @without_gradients
    def __call__(
        self, tokens: Rows, starts: list[int], noisy: int = 0, keep: int = 1, parents: Rows | None = None
    ) -> Tensor:
        start = starts[0]
        length = len(tokens[0])
        weight = self.network.embedding
        attention: Attention = "full"
        if length > max(noisy, 1):
            sees = visibility(start, length, noisy, self.block_size, parents[0] if parents else ()).to(weight.device)
            attention = torch.where(sees, self.seen, self.unseen)
        for layer in self.caches:
            layer.slots = start
        encoding = self.encodings
        if parents:
            encoding = encode_positions(sees.sum(1)[None] - 1, self.network.config)
        elif isinstance(encoding, tuple):
            encoding = encoding[0].narrow(2, start, length), encoding[1].narrow(2, start, length)
        else:
            encoding = encoding.narrow(1, start, length)
        wanted = slice(-keep, None) if keep < length else None
        ids = torch.frombuffer(array("q", tokens[0]), dtype=torch.long)[None].to(weight.device)
        network, output_weight = self.for_one if length == 1 else self.for_several
        return linear(network.hidden(ids, encoding, attention, self.caches, wanted=wanted), output_weight)


class Runner:
    """Runs a network for the decoders. Each session owns its cache, so any number may be open at once.

    A `block_size` is for a block-causal network, in which every token sees its whole block and the blocks before it.
    `for_one_token` is the same network, in the memory layout that is fastest for a pass of a single token.
    """

    reads_trees = True

    def __init__(
        self, network: Transformer, block_size: int | None = None, for_one_token: Transformer | None = None
    ) -> None:
        self.network = network
        self.context = network.config.context
        self.block_size = block_size or network.block_size
        self.full_attention = network.full_attention and not block_size
        self.for_one_token = for_one_token or network
        self.state_width = getattr(network, "state_width", 0)
        self.whole_pass = WholePass(network, self.block_size)

    def slots(self, length: int) -> int:
        """Return the cache's size, which is the same for nearly all requests and has room for a draft past the end."""
        usual = min(self.context, USUAL_TEXT) + 64
        return (usual + 16) // 16 * 16 if length <= usual else (length // USUAL_TEXT + 1) * USUAL_TEXT

    def open(self, rows: int, length: int) -> Callable[..., Tensor]:
        """Return an empty cache for `rows` texts of up to `length` tokens."""
        if rows == 1:
            return SoloSession(self.network, self.for_one_token, self.slots(length), self.block_size or 1)
        step = StaticStep(self.network, length + 1)
        return BatchSession(step, step.new_buffers(rows), self.block_size or 1)

    def denoise(self, xt: Tensor, t: Tensor | None = None, **state: Tensor) -> Tensor:
        """Return logits (B, L, V) for xt (B, L), with no cache. Negative ids are padding; t (B,) is the noise level.

        A network that keeps state reads it from `state=` (B, L, state_width), and overwrites it with the next.
        """
        whole = self.block_size is None and bool((xt >= 0).all())
        xt, *time = self.on_device(xt, t)
        run = partial(self.network.forward, attention="full") if whole else self.whole_pass.forward
        logits: Tensor
        if state:
            logits, new = run(xt, t=time[0] if time else None, state=state["state"].to(self.network.embedding))
            state["state"].copy_(new)
        else:
            logits = run(xt, t=time[0] if time else None)
        return logits

    def on_device(self, xt: Tensor, t: Tensor | None) -> list[Tensor]:
        device = self.network.embedding.device
        return [xt.to(device).contiguous(), *([] if t is None else [t.float().to(device).contiguous()])]


class ShiftedSession:
    """Gives each noisy position the logits of the token before it, since a shifted model predicts the next one."""

    def __init__(self, session: Any, rows: int) -> None:
        self.session = session
        self.texts: list[list[int]] = [[] for _ in range(rows)]
        self.save = session.save

    def restore(self, tokens: list[int], saved: dict[str, Tensor]) -> None:
        self.session.restore(tokens, saved)
        self.texts = [tokens.copy() for _ in self.texts]

    def __call__(
        self, tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1, **tree: list[list[int]]
    ) -> Tensor:
        starts = list(starts)
        for b, row in enumerate(tokens):
            if row:
                self.texts[b][starts[b] :] = row
            if 0 < len(row) <= noisy:  # the last clean token is read again, to predict the first noisy one
                starts[b] -= 1
        tokens = [text[start:] if row else [] for row, text, start in zip(tokens, self.texts, starts, strict=True)]
        if not noisy:
            return self.session(tokens, starts, 0, keep, **tree)
        if keep <= noisy:
            return self.session(tokens, starts, noisy, keep + 1)[:, :-1]
        logits = self.session(tokens, starts, noisy, keep)
        return torch.cat([logits[:, :-noisy], logits[:, -noisy - 1 : -1]], 1)


class Shifted:
    """Runs a joint model in which every position, clean or noisy, predicts the one after it."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.context = runner.context
        self.reads_trees = runner.reads_trees

    def open(self, rows: int, length: int) -> ShiftedSession:
        return ShiftedSession(self.runner.open(rows, length), rows)
