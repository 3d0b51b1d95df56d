"""Running the int8 graph for a decoder, with a KV cache that the graph writes in place."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ... import Runner, Transformer
from ...config import encoding_table
from ...steps import visibility
from .runtime import cache_names, start
from .weights import rotate_stream

Rows = list[list[int]]
GRAPH = "pass.onnx"
SLOTS_AT_ONCE = 32  # the cache grows in steps this small, since attention reads all of it
PREFILL_CHUNK = 256  # a longer prompt is read in pieces, since attention's memory is quadratic in a pass
NARROWEST = 2  # the fewest tokens in a pass: a single query gets another kernel, which sums in another order


class Int8Session:
    """Holds the KV cache of a batch. After a pass, `states[b]` has the tapped layers' outputs for row b's tokens."""

    def __init__(self, runner: "Int8Runner", rows: int) -> None:
        self.runner = runner
        self.config = config = runner.network.config
        self.kept = list(range(rows))  # the rows that are not finished
        self.states: dict[int, Tensor] = {}
        self.binding = runner.runtime.io_binding()
        self.cache = np.zeros((2 * config.layers, rows, 0, config.kv_heads * config.head_width), np.float32)

    def __call__(
        self, tokens: Rows, starts: list[int], noisy: int = 0, keep: int = 1, parents: Rows | None = None
    ) -> Tensor:
        self.states = {}
        self.drop_finished(tokens)
        rows = [tokens[b] for b in self.kept]
        firsts = np.array([starts[b] for b in self.kept])
        tail = max(noisy, keep)  # this many tokens must stay for the last piece
        while max(map(len, rows)) > PREFILL_CHUNK + tail and not self.runner.block_size:
            pieces = [row[:-tail][:PREFILL_CHUNK] for row in rows]
            self.run(pieces, firsts, 0, np.zeros((len(rows), 1), int))
            rows = [row[len(piece) :] for row, piece in zip(rows, pieces, strict=True)]
            firsts += [len(piece) for piece in pieces]

        columns = np.array([range(len(row) - keep, len(row)) for row in rows]).clip(0)
        logits = self.run(rows, firsts, noisy, columns, [parents[b] for b in self.kept] if parents else ())
        if len(rows) == len(tokens):
            return logits
        every_row = logits.new_zeros(len(tokens), *logits.shape[1:])
        every_row[self.kept] = logits
        return every_row

    def drop_finished(self, tokens: Rows) -> None:
        """Move the last row into each finished one's place, which spares a copy of the whole cache."""
        finished = [at for at, b in enumerate(self.kept) if not tokens[b]]
        for at in reversed(finished):
            self.cache[:, at] = self.cache[:, -1]
            self.kept[at] = self.kept[-1]
            self.cache = self.cache[:, :-1]
            self.kept.pop()
        if finished:
            self.bind_cache()

    def save(self, length: int) -> dict[str, Tensor]:
        """Return the first row's cache up to `length`. It may be a view, so the session must not be used again."""
        own = torch.from_numpy(self.cache[:, :1, :length])
        return {"cache": own if 2 * length > self.cache.shape[2] else own.clone()}

    def restore(self, tokens: list[int], saved: dict[str, Tensor]) -> None:
        """Give every row the saved cache of `tokens`, in new buffers with room for a short message."""
        self.cache = saved["cache"].numpy()
        self.reserve(len(tokens) + SLOTS_AT_ONCE)

    def reserve(self, slots: int) -> None:
        """Copy the cache into a larger one, if it has fewer than `slots`."""
        layers, _, length, width = (known := self.cache).shape
        if slots > length:
            rounded = -(-slots // SLOTS_AT_ONCE) * SLOTS_AT_ONCE
            self.cache = np.zeros((layers, len(self.kept), rounded, width), np.float32)
            self.cache[:, :, :length] = known
            self.bind_cache()

    def bind_cache(self) -> None:
        """Bind each buffer as both an input and an output, so that the graph writes it in place."""
        for name, buffer in zip(cache_names(self.config.layers), self.cache, strict=True):
            place = ("cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
            self.binding.bind_input(name, *place)
            self.binding.bind_output(f"new_{name}", *place)

    def output(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape)
        self.binding.bind_output(name, "cpu", 0, np.float32, shape, tensor.data_ptr())
        return tensor

    def run(
        self, rows: Rows, starts: np.ndarray, noisy: int, columns: np.ndarray, parents: Sequence[list[int]] = ()
    ) -> Tensor:
        """Run one pass, with rows padded on the right. Return the logits (B, N, V) at each row's `columns` (B, N)."""
        config = self.config
        runner = self.runner
        B = len(rows)
        L = max(runner.narrowest, *map(len, rows))
        self.reserve(needed := int(starts.max()) + L)
        ids = torch.tensor([row + [0] * (L - len(row)) for row in rows])
        positions = starts[:, None] + np.arange(L)
        sees = np.full((B, 1, L, self.cache.shape[2]), -np.inf, np.float32)
        sees[..., 0] = 0  # padding must see something
        for b, (row, first) in enumerate(zip(rows, starts.tolist(), strict=True)):
            if row:
                own = visibility(first, len(row), noisy, runner.block_size or 1, parents[b] if parents else ()).numpy()
                sees[b, 0, : len(row), : first + len(row)][own] = 0
                if parents:
                    positions[b, : len(row)] = own.sum(1) - 1
        cos, sin = encoding_table(config, runner.slots(needed), ids.device)
        inputs = {
            "embedded": runner.network.embedding[ids].float().numpy(),
            "cos": cos.numpy()[0, 0, positions, config.head_width // 2 :],
            "sin": sin.numpy()[0, 0, positions, config.head_width // 2 :],
            "sees": sees,
            "starts": starts,
            "wanted": np.array([(b, column) for b, own in enumerate(columns.tolist()) for column in own]),
        }
        for name, value in inputs.items():
            self.binding.bind_cpu_input(name, value)
        logits = self.output("logits", columns.size, config.vocab_size - config.input_only)
        taps = [self.output(f"layer{index}", B, L, config.width) for index in runner.taps]
        runner.runtime.run_with_iobinding(self.binding)
        if taps:
            states = torch.cat([torch.rms_norm(rotate_stream(tap), (config.width,)) for tap in taps], -1)
            for b, own, row in zip(self.kept, states, rows, strict=True):
                self.states[b] = torch.cat([self.states.get(b, own[:0]), own[: len(row)]])
        return logits.view(B, columns.shape[1], -1)


def quantized(network: Transformer) -> tuple[bytes, dict[str, np.ndarray]]:
    """Return the graph of a pass, and the int8 matrices that it names."""
    from .graph import PassGraph
    from .operators import signed_weights_saturate

    with torch.no_grad():
        graph = PassGraph(network, unsigned_weights=signed_weights_saturate())
    return graph.serialized(graph.inputs, graph.outputs), graph.matrices


def save_quantized(network: Transformer, folder: Path) -> None:
    """Write the graph and its matrices, for this kind of processor, as the files that `Int8Runner` maps."""
    graph, matrices = quantized(network)
    (folder / GRAPH).write_bytes(graph)
    for name, matrix in matrices.items():
        (folder / name).write_bytes(matrix.data)


class Int8Runner(Runner):
    """Runs a network in int8, from its own copy of the matrices, which later changes to the network do not reach.

    A drafter reads the layers `taps`. With a `folder` from `save_quantized`, the network needs only its embedding.
    """

    narrowest = NARROWEST  # 1 halves the work of a large batch, where the last bit does not matter

    def __init__(
        self, network: Transformer, block_size: int | None = None, taps: Sequence[int] = (), folder: Path | None = None
    ) -> None:
        super().__init__(network, block_size)
        self.taps = list(taps)
        graph, matrices = ((folder / GRAPH).read_bytes(), folder) if folder else quantized(network)
        if taps:
            from .operators import with_outputs

            graph = with_outputs(graph, [f"layer{index}" for index in taps])
        self.runtime = start(graph, matrices, torch.get_num_threads())

    def open(self, rows: int, length: int) -> Int8Session:
        return Int8Session(self, rows)

    def denoise(self, xt: Tensor, t: Tensor | None = None, **state: Tensor) -> Tensor:
        if state:
            raise ValueError("int8 cannot be combined with self_conditioning")
        B, L = xt.shape
        rows = [row[row >= 0].tolist() for row in xt]
        columns = np.arange(L)
        if self.network.config.shifted:
            columns = (columns - 1).clip(0)
        noisy = 0 if self.block_size else L
        return self.open(B, L).run(rows, np.zeros(B, int), noisy, np.tile(columns, (B, 1)))
