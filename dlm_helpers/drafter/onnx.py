"""The drafter's steps as int8 graphs for ONNX Runtime. Each follows the method of its name in `network.py`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ..transformer.backbone import Layer
from ..transformer.config import Rotation
from ..transformer.fast.int8.operators import Graph, signed_weights_saturate
from ..transformer.fast.int8.runtime import start
from .network import POINTER_OFFSET, POINTER_WIDTH, Drafter, Noise

FLOAT, INTEGER = TensorProto.FLOAT, TensorProto.INT64


class DrafterGraph(Graph):
    """Builds one graph. Every value has the shape (1, tokens, width), and every list of indices (tokens,)."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(signed_weights_saturate())
        self.shape = drafter.config.shape

    def linear(self, x: str, weight: Tensor) -> str:
        return self.scaled_product(x, weight.detach())

    def projected(self, x: str, weight: Tensor) -> str:
        """Multiply rows that may be all zeros, such as a mask's embedding, and so have no scale of their own."""
        return self.linear(self.op("Add", x, self.constant(1e-9)), weight)

    def normed(self, x: str, gain: Tensor | None = None, epsilon: float = 1e-5) -> str:
        gains = np.ones(self.shape.width) if gain is None else gain.detach()
        return self.op("RMSNormalization", x, self.constant(gains), epsilon=epsilon)

    def looked_up(self, table: Tensor, indices: str) -> str:
        return self.op("Gather", self.constant(table.detach().flatten(0, 1)[None]), indices, axis=1)

    def silu(self, x: str) -> str:
        return self.op("QuickGelu", x, alpha=1.0)

    def transposed(self, x: str) -> str:
        return self.op("Transpose", x, perm=[0, 2, 1])

    def layer(self, x: str, context: str | None, layer: Layer, index: int) -> str:
        """Pass `x` through one layer. The `context` gives only keys and values."""
        heads = self.shape.heads
        read = self.op("Concat", context, x, axis=1) if context else x
        q, k, v = self.split(self.linear(self.normed(read, layer.attention_norm), layer.qkv), self.shape.qkv_widths)
        q = self.op("RotaryEmbedding", q, "cos", "sin", num_heads=heads)
        q = self.op("Gather", q, "queries", axis=1) if context else q
        k = self.op("RotaryEmbedding", k, "cos", "sin", num_heads=heads, name=f"new_keys{index}")
        v = self.op("Identity", v, name=f"new_values{index}")
        keys, values = self.op("Concat", f"keys{index}", k, axis=1), self.op("Concat", f"values{index}", v, axis=1)
        mixed = self.op("Attention", q, keys, values, "sees", q_num_heads=heads, kv_num_heads=heads)
        x = self.op("Add", x, self.linear(mixed, layer.attention_out))
        gate, up = self.split(self.linear(self.normed(x, layer.mlp_norm), layer.gate_up), [self.shape.mlp_width] * 2)
        return self.op("Add", x, self.linear(self.op("Mul", self.silu(gate), up), layer.down))

    def session(self, floats: Sequence[str], integers: Sequence[str], outputs: Sequence[str]) -> Any:
        """Start the graph on one thread. Its products are so small that a second costs more than it saves."""
        inputs = dict.fromkeys(floats, FLOAT) | dict.fromkeys(integers, INTEGER)
        return start(self.serialized(inputs, outputs), self.matrices, threads=1)


def cache_names(drafter: Drafter) -> list[str]:
    return [f"{kind}{index}" for index in range(drafter.config.layers) for kind in ("keys", "values")]


def denoise_session(drafter: Drafter) -> Any:
    graph = DrafterGraph(drafter)
    context = graph.linear("tokens", drafter.from_token)
    if drafter.from_states is not None:
        context = graph.op("Add", context, graph.projected("states", drafter.from_states))
    anchors = graph.op("Gather", context, "anchors", axis=1)
    slots = graph.looked_up(drafter.slots, "slots")
    x = graph.op("Sum", anchors, slots, graph.projected("guesses", drafter.from_guess))
    for index, layer in enumerate(drafter.layers):
        x = graph.layer(x, context if drafter.config.taps else None, cast(Layer, layer), index)
    caches = cache_names(drafter)
    floats = ["states", "tokens", "guesses", "cos", "sin", "sees", *caches]
    outputs = [context, graph.normed(x, drafter.final_norm), *(f"new_{name}" for name in caches)]
    return graph.session(floats, ["anchors", "slots", "queries"], outputs)


def keys_session(drafter: Drafter) -> Any:
    assert drafter.pointer
    graph = DrafterGraph(drafter)
    x = graph.normed(graph.op("Gather", "context", "positions", axis=1))
    pieces = graph.looked_up(drafter.pointer.pieces, "pieces")
    x = graph.op("Sum", x, pieces, graph.linear("tokens", drafter.from_guess))
    return graph.session(["context", "tokens"], ["positions", "pieces"], [graph.linear(x, drafter.pointer.to_key)])


def corrected_session(drafter: Drafter) -> Any:
    assert drafter.sequential
    graph = DrafterGraph(drafter)
    head = drafter.sequential
    guess = graph.op("Add", graph.projected("guess", drafter.from_guess), graph.looked_up(head.matches, "matched"))
    parts = ("own", "before", graph.linear("token", drafter.from_token), guess)
    joined = graph.op("Concat", *(graph.normed(part, epsilon=torch.finfo().eps) for part in parts), axis=-1)
    state = graph.op("Add", "own", graph.projected(graph.silu(graph.linear(joined, head.up)), head.down))
    return graph.session(["own", "before", "token", "guess"], ["matched"], [state])


def probabilities_session(drafter: Drafter) -> Any:
    graph = DrafterGraph(drafter)
    logits = graph.op("Add", graph.linear("x", drafter.head()), graph.constant(drafter.bias.detach()))
    if drafter.pointer:
        queries = graph.linear("x", drafter.pointer.to_query * POINTER_WIDTH**-0.5)
        scores = graph.transposed(graph.op("MatMul", "keys", graph.transposed(queries)))
        logits = graph.op("Concat", logits, graph.op("Add", scores, graph.constant(POINTER_OFFSET)), axis=-1)
    return graph.session(["x", "keys"] if drafter.pointer else ["x"], [], [graph.op("Softmax", logits, axis=-1)])


class OnnxDrafter:
    """Runs the four steps of drafting for one row in ONNX Runtime, with the methods of `TorchDrafter`."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.cache_names = cache_names(drafter)
        self.denoising = denoise_session(drafter)
        self.scoring = probabilities_session(drafter)
        self.pointing: Any = keys_session(drafter) if drafter.pointer else None
        self.correcting: Any = corrected_session(drafter) if drafter.sequential else None
        self.mean, self.deviation = (moment.numpy() for moment in drafter.token_moments)

    def embed(self, tokens: Tensor) -> np.ndarray:
        embedded = (self.drafter.embedding[tokens].float().numpy() - self.mean) / self.deviation
        embedded[tokens.numpy() < 0] = 0
        return embedded

    def new_cache(self, slots: int) -> np.ndarray:
        return np.empty((len(self.cache_names), 1, slots, self.drafter.config.width), np.float32)

    def denoise(
        self,
        states: Tensor,
        tokens: Tensor,
        noise: Noise,
        encoding: Rotation,
        sees: Tensor,
        cache: np.ndarray,
        start: int,
    ) -> tuple[Tensor, Tensor]:
        count = tokens.shape[1]
        cos, sin = (each.numpy()[0, :, :, each.shape[-1] // 2 :] for each in encoding)
        inputs = {"states": states.numpy(), "tokens": self.embed(tokens), "guesses": self.embed(noise.guesses)}
        inputs |= {"anchors": noise.anchors.numpy()[0], "slots": noise.slots.numpy()[0], "sees": sees.numpy()}
        inputs |= {"cos": cos, "sin": sin, "queries": np.arange(count, cos.shape[1])}
        inputs |= zip(self.cache_names, cache[:, :, :start], strict=True)
        context, x, *written = self.denoising.run(None, inputs)
        for buffer, new in zip(cache, written, strict=True):
            buffer[:, start : start + count] = new[:, :count]
        return torch.from_numpy(context if self.drafter.config.taps else x[:, :count]), torch.from_numpy(x)

    def keys(self, context: Tensor, sources: Tensor) -> Tensor:
        positions, _, pieces = sources.numpy()[0].T
        inputs = {"context": context.numpy(), "positions": positions, "pieces": pieces}
        return torch.from_numpy(self.pointing.run(None, inputs | {"tokens": self.embed(sources[..., 1])})[0])

    def corrected(self, own: Tensor, before: Tensor, token: Tensor, guess: Tensor, matched: Tensor) -> Tensor:
        inputs = {"own": own.numpy(), "before": before.numpy(), "matched": matched.numpy()[0]}
        inputs |= {"token": self.embed(token), "guess": self.embed(guess)}
        return torch.from_numpy(self.correcting.run(None, inputs)[0])

    def probabilities(self, x: Tensor, keys: Tensor | None) -> np.ndarray:
        inputs = {"x": x.numpy()} | ({} if keys is None else {"keys": keys.numpy()})
        return self.scoring.run(None, inputs)[0][0]
