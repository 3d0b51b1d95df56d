"""The races of the shipped models, each with the quality of its answers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.quality import accuracy, continuations, sample_quality
from dlm_helpers.model.loading import load
from dlm_helpers.tasks import Example, Task, task
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.recipes import RECIPES

from .contest import contest

RACES = tuple(
    name for name, recipe in RECIPES.items() if f"{name}-ar" in RECIPES and not (recipe.pretrained or recipe.start)
)
PROMPTS = {"apps": 100, "story": 100, "python": 60}  # these take longer; the others get 200


def workload(name: str, split: str, count: int) -> tuple[list[str], Settings]:
    """The prompts that a shipped checkpoint is timed on, and the options of `generate` for them."""
    if name == "python":
        return [prompt for prompt, _ in python_pairs(split, count)], {"max_new_tokens": 96, "temperature": 0.7}
    chosen = task(name)
    prompts = [example.prompt for example in chosen.examples(count, split)]
    return prompts, {"max_new_tokens": chosen.max_new_tokens, "temperature": chosen.temperature}


def python_pairs(split: str, count: int) -> list[tuple[str, str]]:
    return continuations(getattr(stdlib_corpus(), split), load("python-ar", "cpu").tokenizer, count)


def bench_race(name: str, device: str | None, modes: Sequence[str], count: int | None = None) -> dict[str, Any]:
    count = count or PROMPTS.get(name, 200)
    prompts, options = workload(name, "test", count)
    tuning, _ = workload(name, "validation", max(count // 8, 2))
    report: dict[str, Any] = {"prompts": count, **options}
    quality: Callable[[list[str]], Settings]
    if name == "python":
        judge = load("python-ar", device, dtype="float32")
        training_text = "\n".join(stdlib_corpus().train)
        quality = partial(sample_quality, judge, prompts, training_text=training_text)
        report["real_text"] = quality([real for _, real in python_pairs("test", count)])
    else:
        quality = partial(task_quality, chosen := task(name), chosen.examples(count, "test"))
    return report | {"modes": contest(name, device, modes, prompts, tuning, options, quality)}


def task_quality(chosen: Task, examples: list[Example], answers: list[str]) -> Settings:
    return {"accuracy": accuracy(chosen, examples, answers)}
