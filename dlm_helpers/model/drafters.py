"""Trains a drafter for any causal model, from prompts or from any data that `train` takes."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..common.devices import Device, resolve_device, training_dtype
from ..common.settings import require_known
from ..decoding.checks import require_flags
from ..drafter.distillation import DrafterRecipe, Examples, random_windows, text_opening
from ..drafter.files import Target, find_drafter
from ..drafter.prompts import generated_prompts, mixed_prompts
from ..drafter.training import WarmStart, run_drafter_recipe
from ..records.cache import token_cache
from ..records.source import Data, as_data
from ..records.splits import SplitData, read_as_trained, task_data
from ..tasks.base import Task, task
from ..training.data import seeded_generator
from ..training.state import DRAFTER_RUN, require_own_folder, stored_identity
from .loading import Source, load, load_parts, target_of
from .model import Model
from .prompts import Prompt, PromptEncoder, as_prompts, is_conversation
from .runners import Parts
from .training import run_folder

WHOLE_ANSWER = {"block_size": 16, "width": 128, "layers": 3, "sequential": False, "code_windows": 0}
ABSENT_FROM_OLDER_RUNS = ("sequential", "pointer", "arena_hard")  # a stored run without one had it off
MAX_REFERENCES = 30_000
PROMPT_TOKENS = 32  # of a piece of text for the model to continue


def listed_prompts(data: Any) -> Sequence[Prompt] | None:
    """Return `data` if it is prompts that wait for answers, and None if it is something that `train` takes."""
    if isinstance(data, Data | Task) or (hasattr(data, "columns") and len(data.columns) != 1):
        return None
    found, many = as_prompts(data)
    if many and not found:
        raise ValueError("prompts must be a list of at least one string or conversation")
    waiting = (isinstance(each, str) or (is_conversation(each) and not is_answered(each)) for each in found)
    return found if many and all(waiting) else None


def is_answered(messages: Any) -> bool:
    return bool(messages[-1].get("role", "assistant") == "assistant")


def drafter_recipe(parts: Parts, out: Source | None, overwrite: bool, given: dict[str, Any]) -> DrafterRecipe:
    """Complete the settings. A model that was trained for one job gets a drafter that writes whole answers."""
    if "steps" in given and "minutes" in given:
        raise ValueError("give steps or minutes, not both")
    settings: dict[str, Any] = {"states": given.get("states", not parts.longest_answer)}
    if settings["states"] is False:
        settings |= WHOLE_ANSWER
    if parts.longest_answer:
        settings |= {"answer_tokens": max(parts.longest_answer, 2), "code_windows": 0}
    if out is not None and not overwrite:
        require_own_folder(folder := run_folder(out, "drafter", False), DRAFTER_RUN)
        if begun := stored_identity(folder):
            settings |= {name: False for name in ABSENT_FROM_OLDER_RUNS if name not in begun}
    return DrafterRecipe(**settings | given)


def default_data(parts: Parts, recipe: DrafterRecipe) -> Task | list[str]:
    if parts.recipe.task:
        return task(parts.recipe.task)
    if parts.longest_answer:
        raise ValueError(f"{parts.name} was trained for one job, so give its data or its prompts")
    if recipe.public:
        return mixed_prompts(recipe.answers, recipe.seed, recipe.arena_hard)
    return generated_prompts(recipe.answers, recipe.seed)


def examples_of_prompts(prompts: Sequence[Prompt], parts: Parts, recipe: DrafterRecipe, chat: bool | None) -> Examples:
    if len(prompts) > recipe.answers:
        raise ValueError(f"there are {len(prompts)} prompts, but answers={recipe.answers}; raise that, or give fewer")
    requests = PromptEncoder(parts)
    prepared = (parts.task.prepare(each) if parts.task and isinstance(each, str) else each for each in prompts)
    encoded = [requests.encoded(prompt, chat) for prompt in prepared]
    context = parts.network.config.context
    if len(longest := max(encoded, key=len)) + recipe.answer_tokens > context:
        raise ValueError(
            f"prompt {encoded.index(longest)} has {len(longest)} tokens, which with answer_tokens="
            f"{recipe.answer_tokens} exceed the context of {context}"
        )
    return Examples(encoded)


def examples_of_data(data: Any, parts: Parts, recipe: DrafterRecipe, answers: int | None, progress: bool) -> Examples:
    """Draw examples from the training split alone, so that `compare` can judge the drafter on the test split."""
    if isinstance(data, Task):
        splits = SplitData(task_data(data, data.sample_size), parts.recipe.held_out)
    else:
        splits = read_as_trained(as_data(data), parts.recipe.held_out, parts.training.get("data", {}))
    if splits.pairs and not (parts.longest_answer or parts.tokenizer.chats):
        raise ValueError(f"{splits.data.name} has prompts and answers, and this model only continues text")
    if parts.longest_answer and not splits.pairs:
        raise ValueError(f"{splits.data.name} is plain text, and this model answers prompts")
    cache = token_cache(splits, parts.recipe.vocab_size, parts.tokenizer, progress)
    tokens = cache.tokens("train")
    context = parts.network.config.context
    generator = seeded_generator("drafter's examples", recipe.seed)
    if not splits.pairs:
        opening = text_opening(parts.tokenizer)
        size = min(PROMPT_TOKENS, context - recipe.answer_tokens - len(opening), len(tokens) - 1)
        if size < 1:
            raise ValueError(f"answer_tokens={recipe.answer_tokens} leaves no prompt in the context of {context}")
        windows = random_windows(tokens, size, recipe.answers, generator)
        return Examples([opening + window for window in windows], text=tokens)

    rows = cache.rows("train")
    rows = rows[torch.randperm(len(rows), generator=generator).numpy()]
    pairs = [
        (tokens[at : at + given].tolist(), tokens[at + given : at + whole].tolist())
        for at, given, whole in rows[rows[:, 2] <= context][:MAX_REFERENCES]
    ]
    learned = bool(parts.longest_answer) and not recipe.states  # then the data's answers are much like the model's
    count = (answers or 0) if learned else recipe.answers
    prompts = [prompt for prompt, _ in pairs[:count] if len(prompt) + recipe.answer_tokens <= context]
    return Examples(prompts, pairs[count:] if learned else [])


def train_drafter(
    source: Source,
    prompts: Any = None,
    *,
    data: Any = None,
    out: Source | None = None,
    device: Device = None,
    chat: bool | None = None,
    start: Source | None = None,
    start_model: Source | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train a drafter for a causal model, and return the model with it. The model's answers do not change.

    The same call continues an interrupted run in `out`, whose states take four bytes for each token and unit of width.

    Args:
        prompts, data: A list of strings or conversations, or any data that `train` takes, of which only the training
            split is used. The default is the model's task, or else generated prompts.
        steps, minutes: 2,000 steps by default. `minutes` covers all the work, at most half of it for the answers.
        public, arena_hard: With no prompts, `public=True` also downloads some that people wrote. They include
            Arena-Hard's, unless `arena_hard=False`.
        int8: Whether the model answers in int8 (False).
        start, start_model: A drafter with the same tokens to begin from, as a folder or a shipped name. It may be a
            smaller model's, whose folder `start_model` gives, unless it is on the hub.
        answers, answer_tokens: The most answers that the model writes (2,560), and their length (96, or a tuned model's
            longest). A drafter of whole answers asks for none, unless you give `answers` or bare prompts.
        code_windows: Pieces of your text, or of the standard library, that the model reads too (512, or 0 on pairs).
        states: Whether the drafter reads the model's hidden states, or else writes whole answers from the text alone.
        block_size, width, layers: 5, 256 and 2 with `states`, and otherwise 16, 128 and 3.
        pointer: Copies from the text, and lets the drafter continue its own draft (True).
        sequential: Corrects each position for the draft before it, after DSpark, arXiv:2607.05147 (as `states`).
        shortlist: The most tokens that the drafter can write without copying them (4,095).
        learning_rate, seed: 0.01 and 0.

    Under "tree", the drafter takes further passes while the expected gain beats their measured cost, and a position
    under `confidence` (0.8) waits for the next. `model.decoder("tree", block_size=1)` drafts token by token, which
    shows what diffusion adds. Under "diffusion", it reveals each block up to its first position under `threshold`. It
    runs in ONNX Runtime in int8, and otherwise in PyTorch. A batch is drafted row by row, and a pass that gives hidden
    states is never compiled.
    """
    began = time.perf_counter()
    require_flags(overwrite=overwrite, progress=progress)
    require_known(settings, DrafterRecipe)
    if prompts is not None and data is not None:
        raise ValueError("give prompts or data, not both")
    data = prompts if data is None else data
    given = {name: value for name, value in settings.items() if value is not None}
    chosen = resolve_device(device)
    parts = load_parts(source, chosen, training_dtype(chosen))
    target = target_of(parts)
    recipe = drafter_recipe(parts, out, overwrite, given)

    data = default_data(parts, recipe) if data is None else data
    if (listed := listed_prompts(data)) is not None:
        examples = examples_of_prompts(listed, parts, recipe, chat)
    else:
        examples = examples_of_data(data, parts, recipe, given.get("answers"), progress)
        if examples.text is None:
            recipe = replace(recipe, code_windows=given.get("code_windows", 0))
    if not (examples.prompts or examples.references):
        raise ValueError(f"no prompt leaves room for answer_tokens={recipe.answer_tokens}, or answers is 0")

    def other_model(name: Source) -> Target:
        return target_of(load_parts(name, chosen, torch.float32))

    warm_start = None if start is None else WarmStart(find_drafter(start), target, start_model, other_model)
    if warm_start:
        warm_start.require_shape(recipe)
    folder = run_folder(out, "drafter", progress)
    run_drafter_recipe(target, examples, recipe, warm_start, folder, overwrite, progress, began)
    del parts, target, warm_start  # so that the model is not in memory twice
    return load(source, chosen, drafter=folder)
