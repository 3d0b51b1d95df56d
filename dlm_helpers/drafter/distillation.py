"""A drafter's recipe, and its distillation data: traces of the frozen model's states and predictions, kept on disk.

Shapes: B rows of up to L tokens, T of the likeliest next tokens, K positions in a block, N blocks.
"""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ..common.files import read_json, read_tensors, write_atomically
from ..common.hub import require_extra
from ..common.settings import convert_numpy_fields, require_positive
from ..decoding.checks import require_count, require_flags
from ..decoding.loop import feed, open_rows, start_rows
from ..decoding.ngrams import token_string
from ..text import Tokenizer, stdlib_corpus
from ..training.data import seeded_generator
from ..training.state import require_same_run
from ..transformer import Transformer
from .files import Target
from .lookup import look_up
from .runner import TappedSession, without_opening

TOP_K = 4
LABEL_TEMPERATURE = 0.5  # between the model's own distribution and its greedy choice
TRACES_PER_FILE = 128
TRACES_PER_TIMED_FILE = 32  # when `minutes` may end the work
TEXT_TOKENS = 192  # in a window of real text
CACHE_BYTES = 3e9  # the most for a batch's keys and values, in fp32
MANIFEST = "lessons.json"  # as stored runs name it


class Traces(NamedTuple):
    """Holds what the frozen model did on a batch of texts. The fields' names are also the keys in stored files.

    Position i holds what is known once the model has read token i, and token i + 1 has been chosen.
    """

    states: Tensor  # (B, L, taps * D) the outputs of the tapped layers
    following: Tensor  # (B, L) token i + 1, or -1 in padding
    likeliest: Tensor  # (B, L, T) the model's own choices for token i + 1, or -1 where they were not asked for
    chances: Tensor  # (B, L, T) their probabilities
    guesses: Tensor  # (B, L, K) prompt lookup's guesses for the tokens from i + 2 on
    matched: Tensor  # (B, L) the length of the lookup's match


def soft_labels(logits: Tensor, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Return the `TOP_K` likeliest tokens, and their probabilities at `LABEL_TEMPERATURE`."""
    top = logits[..., : tokenizer.spelled_ids].topk(TOP_K)
    return top.indices.cpu(), (top.values.float() / LABEL_TEMPERATURE).softmax(-1).cpu()


def make_trace(text: list[int], states: Tensor | None, likeliest: Tensor, chances: Tensor, block_size: int) -> Traces:
    """Make the trace of one text, without B. The predictions are those of its last positions."""
    letters = token_string(text)
    guesses, matched = zip(*(look_up(letters[:end], block_size) for end in range(2, len(text) + 1)), strict=True)
    states = torch.empty(len(text) - 1, 0) if states is None else states
    before = (0, 0, len(states) - len(likeliest), 0)
    labels = F.pad(likeliest, before, value=-1), F.pad(chances, before)
    looked_up = torch.tensor(guesses), torch.tensor(matched)
    return Traces(states.to("cpu", torch.bfloat16), torch.tensor(text[1:]), *labels, *looked_up)


def trace_reference(prompt: list[int], answer: list[int], tokenizer: Tokenizer, block_size: int) -> Traces:
    """Make the trace of an answer that the model was trained to give, without running the model."""
    likeliest = torch.tensor(answer)[:, None]
    text = without_opening(prompt, tokenizer) + answer
    return make_trace(text, None, likeliest, torch.ones(likeliest.shape), block_size)


def unstacked(traces: Traces) -> list[Traces]:
    """Split a batch into its rows, without their padding."""
    lengths = (traces.following >= 0).sum(1).tolist()
    return [Traces(*(part[row, :length] for part in traces)) for row, length in enumerate(lengths)]


def stacked(rows: Sequence[Traces], multiple: int = 2) -> Traces:
    """Pad rows on the right into a batch. Its length is rounded up to a `multiple`, to set up fewer kernels."""
    length = math.ceil(max(len(row.states) for row in rows) / multiple) * multiple
    parts = []
    for column, padding in zip(zip(*rows, strict=True), (0, -1, -1, 0, -1, 0), strict=True):
        parts.append(column[0].new_full((len(rows), length, *column[0].shape[1:]), padding))
        for padded, part in zip(parts[-1], column, strict=True):
            padded[: len(part)] = part
    return Traces(*parts)


@torch.no_grad()
def trace_batch(
    session: Any,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    length: int,
    block_size: int,
    deadline: float = math.inf,
) -> list[Traces]:
    """Trace the model's greedy answers to `prompts` in a new `session`, until they end or the `deadline` passes."""
    rows = start_rows(prompts, [length] * len(prompts), math.inf, tokenizer.end_id, tokenizer.other_ends)
    states: list[list[Tensor]] = [[] for _ in rows]
    predicted: list[list[tuple[Tensor, Tensor]]] = [[] for _ in rows]
    while active := open_rows(rows):
        likeliest, chances = soft_labels(feed(session, rows, [[] for _ in rows]), tokenizer)
        for b, row in active:
            predicted[b].append((likeliest[b], chances[b]))
            if b in session.states:
                states[b].append(session.states[b].bfloat16())
            row.advance([int(likeliest[b, 0, 0])])
        if time.perf_counter() > deadline:
            break
    traces = []
    for prompt, own, passes in zip(prompts, states, predicted, strict=True):
        likeliest, chances = map(torch.cat, zip(*passes, strict=True))
        text = (prompt if own else without_opening(prompt, tokenizer)) + likeliest[:, 0].tolist()
        traces.append(make_trace(text, torch.cat(own) if own else None, likeliest, chances, block_size))
    return traces


@torch.no_grad()
def trace_text(
    network: Transformer, tokenizer: Tokenizer, taps: list[int], texts: list[list[int]], block_size: int
) -> Traces:
    """Trace the model reading real texts, which is faster than writing its own."""
    traces = []
    for text in texts:
        session = TappedSession(network, taps, 1, len(text))
        likeliest, chances = soft_labels(session([text[:-1]], [0], keep=len(text) - 1)[0], tokenizer)
        traces.append(make_trace(text, session.states.get(0), likeliest, chances, block_size))
    return stacked(traces)


def labels_after(traces: Traces, anchors: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Return the model's choices (B, N, K, T) in the block after each anchor (B, N), and their probabilities.

    Probabilities are zero past the end, and after the text has left the model's own greedy path.
    """
    rows = torch.arange(len(anchors), device=anchors.device)[:, None, None]
    L = traces.following.shape[1]
    positions = anchors[..., None] + torch.arange(1, block_size + 1, device=anchors.device)
    likeliest, chances, following = (
        part[rows, positions.clamp_max(L - 1)] for part in (traces.likeliest, traces.chances, traces.following)
    )
    on_path = F.pad((likeliest[..., 0] == following).cumprod(-1), (1, -1), value=1)
    return likeliest, chances * (on_path * (positions < L))[..., None]


@dataclass(frozen=True, kw_only=True)
class DrafterRecipe:
    """Holds the settings of `train_drafter`."""

    answers: int = 2560  # the most prompts that the model answers
    answer_tokens: int = 96
    code_windows: int = 512  # pieces of text that the model reads: the data's, or the standard library's source
    steps: int = 2000
    minutes: float | None = None  # in place of `steps`, for the data and the training together
    block_size: int = 5
    width: int = 256
    layers: int = 2
    shortlist: int = 4095  # with the copy, a round number of outputs
    learning_rate: float = 0.01
    seed: int = 0
    states: bool = True  # whether the drafter reads the model's hidden states
    sequential: bool = True  # whether it has the sequential head
    pointer: bool = True  # whether it has the pointer
    public: bool = False  # whether the default prompts include public ones, which are downloaded
    arena_hard: bool = True  # whether those include Arena-Hard's
    int8: bool = False  # whether the model answers in int8, which is faster on a CPU

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        smallest = {"answers": 0, "code_windows": 0, "seed": 0, "answer_tokens": 2, "shortlist": 2}
        largest = {"block_size": 64, "width": 4096, "layers": 64}
        for name in (each.name for each in fields(self) if each.type is int):
            require_count(name, getattr(self, name), smallest.get(name, 1), largest.get(name, math.inf))
        require_flags(**{each.name: getattr(self, each.name) for each in fields(self) if each.type is bool})
        require_positive("learning_rate", self.learning_rate)
        if self.minutes is not None:
            require_positive("minutes", self.minutes)
        if self.width % 64:
            raise ValueError(f"width must be a multiple of 64, not {self.width}")
        if not self.states and (self.sequential or not self.pointer):
            raise ValueError("a drafter with states=False needs pointer=True and sequential=False")


@dataclass(frozen=True)
class Examples:
    """Holds the tokens from which a drafter's data is made."""

    prompts: list[list[int]]  # for the model to answer
    references: list[tuple[list[int], list[int]]] = field(default_factory=list)  # prompts with the answers it learned
    text: Any = None  # an array for the model to read, in place of the standard library's source


def text_opening(tokenizer: Tokenizer) -> list[int]:
    """Return what a model reads before a text to continue: its start token, or nothing."""
    return tokenizer.encode_prompt("a")[: -len(tokenizer.encode("a"))]


def random_windows(tokens: Any, size: int, count: int, generator: torch.Generator) -> list[list[int]]:
    starts = torch.randint(len(tokens) - size, (count,), generator=generator).tolist()
    return [list(map(int, tokens[start : start + size])) for start in starts]


class DistillationData:
    """Writes and reads traces, a file for each batch. The files are mapped, so they may exceed the memory."""

    def __init__(self, target: Target, examples: Examples, recipe: DrafterRecipe, folder: Path) -> None:
        self.network = target.network
        self.tokenizer = target.tokenizer
        self.examples = examples
        self.recipe = recipe
        self.folder = folder
        last = self.network.config.layers - 1
        self.taps = sorted({last * 2 // 3, last}) if recipe.states else []
        self.prompts = sorted(examples.prompts, key=len)  # so that a batch has little padding
        self.per_file = TRACES_PER_TIMED_FILE if recipe.minutes else TRACES_PER_FILE
        self.windows_read = 0
        hashed = repr([*examples.prompts, *examples.references]).encode()
        self.identity = {
            "the model's fingerprint": target.fingerprint,
            "the fingerprint of all its weights": target.whole_fingerprint(),
            "the prompts' hash": hashlib.sha256(hashed).hexdigest(),
            **{name: getattr(recipe, name) for name in ("answer_tokens", "code_windows", "block_size", "seed", "int8")},
            **{name: getattr(recipe, name) for name in ("states", "minutes")},
        }

    @cached_property
    def windows(self) -> list[list[int]]:
        """Return the pieces of real text that the model reads."""
        tokens = self.examples.text
        if tokens is None:
            tokens = [token for ids in self.tokenizer.encode_documents(stdlib_corpus().train) for token in ids]
        size = min(TEXT_TOKENS, self.network.config.context, len(tokens) - 1)
        windows = random_windows(tokens, size, self.recipe.code_windows, seeded_generator("code", self.recipe.seed))
        opening = text_opening(self.tokenizer)
        return [(opening + window)[:size] for window in windows]

    @cached_property
    def int8_runner(self) -> Any:
        require_extra("onnxruntime", "int8=True needs")
        from ..transformer.fast.int8.runner import Int8Runner

        runner = Int8Runner(self.network, taps=self.taps)
        runner.narrowest = 1
        return runner

    def answers(self, prompts: list[list[int]], deadline: float) -> Traces:
        """Trace the model's answers, in batches whose caches fit in `CACHE_BYTES`."""
        config = self.network.config
        recipe = self.recipe
        slots = max(map(len, prompts)) + recipe.answer_tokens
        row_bytes = 8 * slots * config.layers * config.kv_heads * config.head_width
        size = math.ceil(len(prompts) / math.ceil(len(prompts) * row_bytes / CACHE_BYTES))
        traces = []
        for first in range(0, len(prompts), size):
            batch = prompts[first : first + size]
            if recipe.int8:
                session = self.int8_runner.open(len(batch), slots)
            else:
                session = TappedSession(self.network, self.taps, len(batch), slots)
            traces += trace_batch(session, self.tokenizer, batch, recipe.answer_tokens, recipe.block_size, deadline)
        return stacked(traces)

    def clear(self) -> None:
        for pattern in ("answers-*.safetensors", "code-*.safetensors", MANIFEST):
            for path in self.folder.glob(pattern):
                path.unlink()
        with suppress(OSError):  # it may be absent, or hold a user's files
            self.folder.rmdir()

    def parts(self) -> list[tuple[str, int]]:
        """List each file's kind and first row. Under `minutes` they are shuffled, since only some may be made."""
        counts = {"answers": len(self.prompts), "code": self.recipe.code_windows}
        parts = [(kind, first) for kind, count in counts.items() for first in range(0, count, self.per_file)]
        if self.recipe.minutes:
            Random(self.recipe.seed).shuffle(parts)
        return parts

    def prepare(self, seconds_allowed: float, show_progress: bool) -> tuple[list[Traces], float]:
        """Write the files that are missing, while time is left. Return every row, and the seconds that the files took.

        A file records its seconds, so a run that is continued stops at the same file.
        """
        block_size = self.recipe.block_size
        rows = [trace_reference(*pair, self.tokenizer, block_size) for pair in self.examples.references]
        if not (parts := self.parts()):
            return rows, 0.0
        if (manifest := self.folder / MANIFEST).exists():
            require_same_run(read_json(manifest), self.identity, self.folder.parent)
        self.folder.mkdir(exist_ok=True)
        write_atomically(manifest, json.dumps(self.identity).encode())
        seconds = 0.0
        for kind, first in tqdm(parts, "distillation data", mininterval=2, disable=not show_progress):
            if not (path := self.folder / f"{kind}-{first}.safetensors").exists():
                began = time.perf_counter()
                part = slice(first, first + self.per_file)
                if kind == "code":
                    traces = trace_text(self.network, self.tokenizer, self.taps, self.windows[part], block_size)
                else:
                    traces = self.answers(self.prompts[part], deadline=began + seconds_allowed - seconds)
                tensors = traces._asdict()
                write_atomically(path, safetensors.torch.save(tensors, {"seconds": str(time.perf_counter() - began)}))
            tensors, metadata = read_tensors(path, copy=False)
            rows += unstacked(Traces(**tensors))
            self.windows_read += len(tensors["states"]) if kind == "code" else 0
            seconds += float(metadata["seconds"])
            if seconds >= seconds_allowed:
                break
        return rows, seconds
