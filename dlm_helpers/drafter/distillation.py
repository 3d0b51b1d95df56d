"""A drafter's recipe, and the data that it is trained on: the frozen model's traces, which are kept on disk."""

import hashlib
import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import safetensors.torch
import torch
from tqdm import tqdm

from ..common.files import read_json, read_tensors, write_atomically
from ..common.hub import require_extra
from ..common.settings import make_plain, require_positive
from ..decoding.checks import require_count, require_flags
from ..text import Tokenizer, stdlib_corpus
from ..training.data import generator_for
from ..training.state import require_same_run
from .data import Traces, stacked, trace_batch, trace_reference, trace_text, unstacked
from .files import Target
from .runner import TappedSession

TRACES_IN_A_FILE = 128
TRACES_AGAINST_THE_CLOCK = 32  # in a file, when `minutes` may end the work
TEXT_TOKENS = 192
CACHE_BYTES = 3e9  # the most for a batch's keys and values, in fp32
MANIFEST = "lessons.json"


@dataclass(frozen=True, kw_only=True)
class DrafterRecipe:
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
        make_plain(self)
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
    """What a drafter learns from, as tokens."""

    prompts: list[list[int]]  # for the model to answer
    references: list[tuple[list[int], list[int]]] = field(default_factory=list)  # prompts with the answers it learned
    text: Any = None  # an array for the model to read, in place of the standard library's source


def text_opening(tokenizer: Tokenizer) -> list[int]:
    """Return what a model reads before a text to continue: its start token, or nothing."""
    return tokenizer.encode_prompt("a")[: -len(tokenizer.encode("a"))]


class DistillationData:
    """One file for each batch of answers or of text. They are mapped, not loaded, so they may exceed the memory."""

    def __init__(self, target: Target, examples: Examples, recipe: DrafterRecipe, folder: Path) -> None:
        self.network = target.network
        self.tokenizer = target.tokenizer
        self.examples = examples
        self.recipe = recipe
        self.folder = folder
        last = self.network.config.layers - 1
        self.taps = sorted({last * 2 // 3, last}) if recipe.states else []
        self.prompts = sorted(examples.prompts, key=len)  # so that a batch has little padding
        self.in_a_file = TRACES_AGAINST_THE_CLOCK if recipe.minutes else TRACES_IN_A_FILE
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
        tokens = self.examples.text
        if tokens is None:
            tokens = [token for ids in self.tokenizer.encode_documents(stdlib_corpus().train) for token in ids]
        size = min(TEXT_TOKENS, self.network.config.context, len(tokens) - 1)
        generator = generator_for("code", self.recipe.seed)
        starts = torch.randint(len(tokens) - size, (self.recipe.code_windows,), generator=generator).tolist()
        opening = text_opening(self.tokenizer)
        return [[*opening, *map(int, tokens[start : start + size])][:size] for start in starts]

    @cached_property
    def int8_runner(self) -> Any:
        require_extra("onnxruntime", "int8=True needs")
        from ..transformer.fast.int8.runner import Int8Runner

        runner = Int8Runner(self.network, opening=self.tokenizer.opening, taps=self.taps)
        runner.narrowest = 1
        return runner

    def answers(self, prompts: list[list[int]], deadline: float) -> Traces:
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

    def make(self, kind: str, first: int, deadline: float) -> Traces:
        rows = slice(first, first + self.in_a_file)
        if kind == "code":
            return trace_text(self.network, self.tokenizer, self.taps, self.windows[rows], self.recipe.block_size)
        return self.answers(self.prompts[rows], deadline)

    def clear(self) -> None:
        for pattern in ("answers-*.safetensors", "code-*.safetensors", MANIFEST):
            for path in self.folder.glob(pattern):
                path.unlink()
        with suppress(OSError):  # it may be absent, or hold a user's files
            self.folder.rmdir()

    def parts(self) -> list[tuple[str, int]]:
        """List each file's kind and first row. Under `minutes` they are shuffled, since only some may be made."""
        counts = {"answers": len(self.prompts), "code": self.recipe.code_windows}
        parts = [(kind, first) for kind, count in counts.items() for first in range(0, count, self.in_a_file)]
        if self.recipe.minutes:
            Random(self.recipe.seed).shuffle(parts)
        return parts

    def prepare(self, seconds_allowed: float, show_progress: bool) -> tuple[list[Traces], float]:
        """Write the files that are missing, while time is left. Return every row, and the seconds that the files took.

        A file records its seconds, so a run that is continued stops at the same file.
        """
        rows = [trace_reference(*pair, self.tokenizer, self.recipe.block_size) for pair in self.examples.references]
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
                tensors = self.make(kind, first, began + seconds_allowed - seconds)._asdict()
                write_atomically(path, safetensors.torch.save(tensors, {"seconds": str(time.perf_counter() - began)}))
            tensors, metadata = read_tensors(path, copy=False)
            rows += unstacked(Traces(**tensors))
            self.windows_read += len(tensors["states"]) if kind == "code" else 0
            seconds += float(metadata["seconds"])
            if seconds >= seconds_allowed:
                break
        return rows, seconds
