"""Training a drafter: the frozen model first writes its distillation data to disk, and then the drafter fits it."""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from ..common.devices import hardware, training_dtype
from ..common.files import locked, read_json, read_tensors, write_atomically
from ..common.hub import require_extra
from ..common.settings import make_plain, require_positive
from ..decoding.checks import require_count, require_flags
from ..pretrained.published import Published
from ..text import stdlib_corpus
from ..training.data import generator_for
from ..training.folders import DRAFTER_RUN, clear_run, require_own_folder
from ..training.loop import Trainer
from ..training.optimizer import Optimizer
from ..training.state import Budget, RunState, require_same_run, stored_identity
from ..transformer import Transformer
from .data import Traces, stacked, trace_answers, trace_batch, trace_text
from .files import save_drafter
from .loss import drafter_loss, draw_anchors
from .network import Drafter, DrafterConfig
from .start import Start

TRACES_IN_A_FILE = 128
CODE_TOKENS = 192
CACHE_BYTES = 3e9  # the most for a batch in int8, whose keys and values are in fp32
ROWS_IN_A_STEP = 8
BLOCKS_IN_A_ROW = 48
DATA_FOLDER = "lessons"  # as stored runs name it
MANIFEST = "lessons.json"


@dataclass(frozen=True, kw_only=True)
class DrafterRecipe:
    answers: int = 2560  # the most prompts to answer
    answer_tokens: int = 96
    code_windows: int = 512  # of the standard library's source
    steps: int = 2000
    block_size: int = 5
    width: int = 256
    layers: int = 2
    shortlist: int = 4095  # with the copy, a round number of outputs
    learning_rate: float = 0.01
    seed: int = 0
    sequential: bool = True  # whether the drafter has the sequential head
    public: bool = False  # whether the default prompts include public ones, which are downloaded
    int8: bool = False  # whether the model answers in int8, which is faster on a CPU

    def __post_init__(self) -> None:
        make_plain(self)
        smallest = {"code_windows": 0, "seed": 0, "answer_tokens": 2, "shortlist": 2}
        largest = {"block_size": 64, "width": 4096, "layers": 64}
        for name in (each.name for each in fields(self) if each.type is int):
            require_count(name, getattr(self, name), smallest.get(name, 1), largest.get(name, math.inf))
        require_flags(sequential=self.sequential, public=self.public, int8=self.int8)
        require_positive("learning_rate", self.learning_rate)
        if self.width % 64:
            raise ValueError(f"width must be a multiple of 64, not {self.width}")


class DistillationData:
    """One file for each batch of answers or of code. They are mapped, not loaded, so they may exceed the memory."""

    def __init__(self, target: Published, prompts: list[list[int]], recipe: DrafterRecipe, folder: Path) -> None:
        assert isinstance(target.network, Transformer)
        self.network = target.network
        self.tokenizer = target.tokenizer
        self.recipe = recipe
        self.folder = folder
        self.taps = sorted({(self.network.config.layers - 1) * 2 // 3, self.network.config.layers - 1})
        self.prompts = sorted(prompts, key=len)  # so that a batch has little padding
        self.identity = {
            "the model's fingerprint": target.fingerprint,
            "the prompts' hash": hashlib.sha256(repr(prompts).encode()).hexdigest(),
            **{name: getattr(recipe, name) for name in ("answer_tokens", "code_windows", "block_size", "seed", "int8")},
        }

    @cached_property
    def code(self) -> list[list[int]]:
        tokens = [token for ids in self.tokenizer.encode_documents(stdlib_corpus().train) for token in ids]
        size = min(CODE_TOKENS, self.network.config.context)
        generator = generator_for("code", self.recipe.seed)
        starts = torch.randint(len(tokens) - size, (self.recipe.code_windows,), generator=generator).tolist()
        opening = [self.tokenizer.start_id] if self.tokenizer.ids.starts_text else []
        return [(opening + tokens[start : start + size])[:size] for start in starts]

    @cached_property
    def int8_runner(self) -> Any:
        require_extra("onnxruntime", "int8=True needs")
        from ..transformer.fast.int8.runner import Int8Runner

        runner = Int8Runner(self.network, opening=self.tokenizer.opening, taps=self.taps)
        runner.narrowest = 1
        return runner

    def answers_in_int8(self, prompts: list[list[int]]) -> Traces:
        config = self.network.config
        recipe = self.recipe
        slots = max(map(len, prompts)) + recipe.answer_tokens
        row_bytes = 8 * slots * config.layers * config.kv_heads * config.head_width
        size = math.ceil(len(prompts) / math.ceil(len(prompts) * row_bytes / CACHE_BYTES))
        traces = []
        for first in range(0, len(prompts), size):
            batch = prompts[first : first + size]
            session = self.int8_runner.open(len(batch), slots)
            traces += trace_batch(session, self.tokenizer, batch, recipe.answer_tokens, recipe.block_size)
        return stacked(traces)

    def make(self, kind: str, first: int) -> Traces:
        rows = slice(first, first + TRACES_IN_A_FILE)
        recipe = self.recipe
        if kind == "code":
            return trace_text(self.network, self.tokenizer, self.taps, self.code[rows], recipe.block_size)
        if recipe.int8:
            return self.answers_in_int8(self.prompts[rows])
        sizes = recipe.answer_tokens, recipe.block_size
        return trace_answers(self.network, self.tokenizer, self.taps, self.prompts[rows], *sizes)

    def clear(self) -> None:
        for pattern in ("answers-*.safetensors", "code-*.safetensors", MANIFEST):
            for path in self.folder.glob(pattern):
                path.unlink()

    def prepare(self, show_progress: bool) -> tuple[list[Traces], float]:
        """Write those that are missing. Returns all of them, and the seconds that they took."""
        if (manifest := self.folder / MANIFEST).exists():
            require_same_run(read_json(manifest), self.identity, self.folder.parent)
        self.folder.mkdir(exist_ok=True)
        write_atomically(manifest, json.dumps(self.identity).encode())
        counts = {"answers": len(self.prompts), "code": self.recipe.code_windows}
        files = []
        seconds = 0.0
        parts = [(kind, first) for kind, count in counts.items() for first in range(0, count, TRACES_IN_A_FILE)]
        for kind, first in tqdm(parts, "distillation data", mininterval=2, disable=not show_progress):
            if not (path := self.folder / f"{kind}-{first}.safetensors").exists():
                began = time.perf_counter()
                tensors = self.make(kind, first)._asdict()
                write_atomically(path, safetensors.torch.save(tensors, {"seconds": str(time.perf_counter() - began)}))
            tensors, metadata = read_tensors(path, copy=False)
            files.append(Traces(**tensors))
            seconds += float(metadata["seconds"])
        return files, seconds


def new_drafter(network: Transformer, taps: list[int], files: Sequence[Traces], recipe: DrafterRecipe) -> Drafter:
    """With the tokens that the model most often chooses as its shortlist."""
    size = len(network.output_weight)
    counts = torch.zeros(size)
    for traces in files:
        counts += traces.likeliest.flatten().clamp_min(0).bincount(traces.chances.flatten(), size)
    sizes = {name: getattr(recipe, name) for name in ("block_size", "width", "layers", "sequential")}
    config = DrafterConfig(target_width=network.config.width, taps=taps, shortlist=min(recipe.shortlist, size), **sizes)
    drafter = Drafter(config, recipe.seed)
    drafter.shortlist.copy_(counts.argsort(descending=True, stable=True)[: config.shortlist].sort().values)
    drafter.bias.data[:-1] = ((counts[drafter.shortlist] + 1) / (counts.sum() + size)).log()
    states = torch.cat([each.states[:4][each.following[:4] >= 0] for each in files[:: 1 + len(files) // 64]]).float()
    drafter.state_moments.copy_(torch.stack([states.mean(0), states.std(0).clamp_min(1e-3)]).half())
    return drafter.to(network.embedding.device).borrow(network.embedding, network.output_weight)


def draw_rows(files: Sequence[Traces], generator: torch.Generator, device: torch.device) -> Traces:
    """Each from any file, so that every step has some of each kind."""
    every_row = [(traces, row) for traces in files for row in range(len(traces.states))]
    picks = [every_row[at] for at in torch.randint(len(every_row), (ROWS_IN_A_STEP,), generator=generator).tolist()]
    rows = [Traces(*(part[row, : int((each.following[row] >= 0).sum())] for part in each)) for each, row in picks]
    return Traces(*(part.to(device) for part in stacked(rows, multiple=32)))


class DrafterTrainer(Trainer):
    kind = DRAFTER_RUN

    def __init__(
        self, target: Published, data: DistillationData, recipe: DrafterRecipe, start: Start | None, show_progress: bool
    ) -> None:
        self.start_record = {"start": start.record} if start else {}
        self.target = target
        self.recipe = recipe
        self.prompts = len(data.prompts)
        self.files, self.seconds_for_data = data.prepare(show_progress)
        device = target.network.embedding.device
        drafter = new_drafter(data.network, data.taps, self.files, recipe)
        if start:
            start.lend(drafter, self.files)
        matrices = [weight for weight in drafter.parameters() if weight.ndim == 2]
        optimizer = Optimizer(drafter, matrices, recipe.learning_rate, 0.05, training_dtype(device))
        identity = asdict(recipe) | data.identity | {"the start's hash": start and start.hash}
        state = RunState(identity, drafter, optimizer)
        super().__init__("drafter", state, Budget(steps=recipe.steps), device)

    def batch_losses(self, number: int) -> Iterator[Tensor]:
        generator = generator_for("drafter", self.recipe.seed, number)
        traces = draw_rows(self.files, generator, self.device)
        with self.autocast():
            loss = drafter_loss(self.state.network, traces, draw_anchors(traces, BLOCKS_IN_A_ROW, generator))
        yield loss

    def save(self, folder: Path) -> None:
        training = {
            "prompts": self.prompts,
            "predictions": sum(int((traces.likeliest[..., 0] >= 0).sum()) for traces in self.files),
            "seconds_for_lessons": self.seconds_for_data,
            "seconds": self.state.progress.seconds,
            "hardware": hardware(self.device),
        }
        record = {"recipe": asdict(self.recipe), "training": training, **self.start_record}
        save_drafter(self.state.network, self.target, record, folder)


def run_drafter_recipe(
    target: Published,
    prompts: list[list[int]],
    recipe: DrafterRecipe,
    start: Start | None,
    folder: Path,
    overwrite: bool,
    show_progress: bool,
) -> None:
    """Train in `folder`, continuing the same run if it is there."""
    require_own_folder(folder, DRAFTER_RUN)
    data = DistillationData(target, prompts, recipe, folder / DATA_FOLDER)
    with locked(folder):
        if overwrite:
            clear_run(folder, DRAFTER_RUN)
            data.clear()
        if (stored := stored_identity(folder)) and "sequential" not in stored:  # begun in drafter format 1
            recipe = replace(recipe, sequential=False)
        DrafterTrainer(target, data, recipe, start, show_progress).run(folder, show_progress)
