"""The races of the tiny shipped models: each one's decoders against its twin, tuned n-grams and `transformers`."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from dlm_helpers.decoding.base import Settings
from dlm_helpers.decoding.ngrams import NgramTable, count_ngrams
from dlm_helpers.measure.lineup import (
    DIFFUSION,
    NGRAM,
    OVERLAPPED,
    SPECULATIVE,
    TWIN,
    Contestant,
    fastest,
    line_up,
    warm_up_for,
)
from dlm_helpers.measure.quality import accuracy, continuations, sample_quality
from dlm_helpers.measure.race import describe_row, race, round_rates
from dlm_helpers.model import Model
from dlm_helpers.model.loading import load
from dlm_helpers.tasks.base import TASKS, task
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.recipes import RECIPES
from dlm_helpers.training.sources import training_data

from .contest import Answers, describe_peers, outside_peers, race_rows
from .peers import TRANSFORMERS
from .tables import paragraphs, sentences, table

RACES = tuple(  # the models that have a true twin, with the same network and data
    name
    for name, recipe in RECIPES.items()
    if f"{name}-ar" in RECIPES and not (recipe.pretrained or recipe.start or recipe.network)
)
# The tasks whose prompt determines the answer, apart from grids.
SETTLED_TASKS = tuple(name for name in RACES if name in TASKS and not (task(name).temperature or task(name).cells))
PROMPTS = {"apps": 100, "story": 100, "python": 60}  # these take longer; the others get 200
TURNS = 20  # that each entry gets in a race
SHIPPED_CONTEXT = 6  # the longest in a checkpoint's n-gram table
MDLM = "MDLM, no cache"
ENTRIES = {  # by label: the ending of its checkpoint's name, and its decoder
    TWIN: ("-ar", "autoregressive"),
    NGRAM: ("-ar", "ngram"),
    DIFFUSION: ("", "diffusion"),
    SPECULATIVE: ("", "speculative"),
    OVERLAPPED: ("", "overlapped"),
    MDLM: ("-mdlm", "diffusion"),
}


def workload(name: str, split: str, count: int) -> tuple[list[str], Settings]:
    """Return the prompts that a shipped checkpoint is timed on, and the options of `generate` for them."""
    if name == "python":
        return [prompt for prompt, _ in python_pairs(split, count)], {"max_new_tokens": 96, "temperature": 0.7}
    chosen = task(name)
    prompts = [example.prompt for example in chosen.examples(count, split)]
    return prompts, {"max_new_tokens": chosen.max_new_tokens, "temperature": chosen.temperature}


def python_pairs(split: str, count: int) -> list[tuple[str, str]]:
    """Return pieces of the standard library's source, each with its real continuation."""
    return continuations(getattr(stdlib_corpus(), split), load("python-ar", "cpu").tokenizer, count)


def our_entry(name: str, label: str, device: str | None, compile: bool) -> Contestant:
    """Return the entry that has this label, on the shipped checkpoint `name`, its twin or its MDLM."""
    ending, decoder = ENTRIES[label]
    return Contestant.of(load(name + ending, device, compile), decoder)


def our_labels(name: str, compile: bool) -> list[str]:
    """Return the labels of our own entries in a checkpoint's race, the baseline first."""
    labels = [TWIN, NGRAM, DIFFUSION]
    if RECIPES[name].method.has_both_modes:
        labels += [SPECULATIVE, OVERLAPPED]
    if f"{name}-mdlm" in RECIPES and not compile:
        labels.append(MDLM)
    return labels


def peer_names(twin: Model) -> list[str]:
    """Return the outside peers that can run a shipped twin. They run it as a Llama, which has no learned positions."""
    return [] if twin.network.config.learned_positions else ["transformers"]


@cache
def longer_table(name: str, longest: int) -> NgramTable:
    """Count a task's n-grams again, on the same training sample, with longer contexts than its twin's table has."""
    return count_ngrams(training_data(RECIPES[f"{name}-ar"]).sample_output(), longest)


def with_table(entry: Contestant, **settings: Any) -> Contestant:
    """Return the n-gram entry with these settings, and with a table whose contexts are long enough for them."""
    if settings["longest_context"] > SHIPPED_CONTEXT:
        settings["table"] = longer_table(entry.model.recipe.task, settings["longest_context"])
    return entry.with_settings(**settings)


def ngram_grid(twin: Model, options: Settings) -> list[Settings]:
    """Return the n-gram settings to try: more than the decoder's own grid, since here it is the closest rival."""
    if options["temperature"]:
        lengths: tuple[int, ...] = (1, 3, 7)
    else:
        lengths = (15, 31, 63) if options["max_new_tokens"] > 400 else (1, 3, 7, 15)
    scripted = twin.task and not (twin.task.temperature or twin.task.cells)  # the table knows better than the text
    return [
        {"draft_length": length, "longest_context": longest, "shortest_own": longest if scripted else 1}
        for length in lengths
        for longest in ((6, 12) if scripted else (3, 6))
    ]


def tuned_entries(
    name: str, device: str | None, compile: bool, tuning: Sequence[str], options: Settings
) -> tuple[dict[str, Any], Settings]:
    """Return our own entries, all eager or all compiled, with the n-grams tuned, and a record of their settings."""
    labels = our_labels(name, compile)
    twin = load(f"{name}-ar", device, compile)
    model = load(name, device, compile)
    entries = line_up(model, twin, [ENTRIES[label][1] for label in labels if label not in (TWIN, MDLM)])
    if "refining" in model.decoders:
        entries[DIFFUSION] = Contestant.of(model, "refining")
    if MDLM in labels:
        entries[MDLM] = our_entry(name, MDLM, device, compile)
    drafting = partial(with_table, entries[NGRAM])
    ngram = fastest(ngram_grid(twin, options), drafting, tuning, warm_up_for(twin, len(tuning)), options)
    entries[NGRAM] = drafting(**ngram)
    for entry in entries.values():
        entry(tuning[0], **options)
    if compile and not all(entry.model.compiled for entry in entries.values()):
        return {}, {"skipped": "compilation failed"}
    recorded = ("block_size", "threshold", "reviews", "in_order", "steps", "restarts")
    settings = {key: value for key, value in vars(entries[DIFFUSION].decoder).items() if key in recorded}
    return entries, {"ngram_settings": ngram, "diffusion_settings": settings}


def race_modes(
    name: str,
    device: str | None,
    modes: Sequence[str],
    prompts: Sequence[str],
    tuning: Sequence[str],
    options: Settings,
    quality: Callable[[list[str]], Settings],
) -> dict[str, Settings]:
    """Race the entries of every mode and the peers together, so that any two compare. Return a report for each mode."""

    def measure(answers: Answers, _: Answers) -> Settings:
        return quality([out.text for out in answers]) | {"rounds": round_rates(answers)}

    by_mode = {}
    report = {}
    for mode in modes:
        by_mode[mode], report[mode] = tuned_entries(name, device, mode == "compiled", tuning, options)
        for entry in by_mode[mode].values():
            for index, prompt in enumerate(prompts[: warm_up_for(entry.model, len(prompts), otherwise=0)]):
                entry(prompt, seed=index, **options)
    twin = load(f"{name}-ar", device)
    if not peer_names(twin):
        report["eager"]["absent"] = f"{TRANSFORMERS}: Llama has no learned positions and no time input"
    with outside_peers(peer_names(twin), twin, tuning, options) as (peers, record):
        by_mode["eager"] |= peers
        report["eager"] |= record
        entries = {f"{mode} {label}": entry for mode, own in by_mode.items() for label, entry in own.items()}
        results = race(entries, prompts, warm_up=2, turn=math.ceil(len(prompts) / TURNS), **options)
    for mode, own in by_mode.items():
        if own:
            report[mode]["rows"] = race_rows({label: results[f"{mode} {label}"] for label in own}, measure)
    return report


def task_quality(name: str, answers: list[str]) -> Settings:
    return {"accuracy": accuracy(task(name), task(name).examples(len(answers), "test"), answers)}


def bench_race(name: str, device: str | None, modes: Sequence[str], count: int | None = None) -> dict[str, Any]:
    """Race the checkpoint `name` on `count` test prompts, and judge the answers.

    Our decoders use their defaults, which for `arithmetic` write the full chain of thought. That model is shifted, so
    even in diffusion alone each pass's first token is its AR mode's. N-gram drafts come from the prompt, the answer so
    far and a table of the training set, and are tuned in each mode. `transformers.generate` runs the twin's weights;
    on a GPU its times probably include cuDNN planning each new shape, so quote no ratio to it there.

    `python` continues 56 tokens of a test file. It samples, because greedy text loops, and loops are unrealistically
    easy to draft.
    """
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
        quality = partial(task_quality, name)
    return report | {"modes": race_modes(name, device, modes, prompts, tuning, options, quality)}


def describe_settings(result: Settings) -> str:
    """Say how diffusion and the n-gram drafts were set in one mode's race."""
    settings = result["diffusion_settings"]
    how = "up to {steps} passes and {restarts} restarts" if "restarts" in settings else "blocks of {block_size}"
    diffusion = f"Diffusion alone: {how}, threshold {{threshold:g}}".format(**settings)
    diffusion += ", in order" if settings.get("in_order") else ""
    diffusion += ", editing" if "reviews" in settings else ""
    ngram = "length {draft_length}, contexts of up to {longest_context}".format(**result["ngram_settings"])
    return f"{diffusion}. N-gram drafts: {ngram}."


def describe_race(name: str, report: dict[str, Any]) -> str:
    texts = []
    real_text = {"(the real continuation)": report["real_text"]} if "real_text" in report else {}
    for mode, result in report["modes"].items():
        title = f"`{name}`, {mode}: {report['prompts']} held-out prompts at temperature {report['temperature']:g}."
        if "skipped" in result:
            texts.append(f"{title} Skipped: {result['skipped']}.")
        else:
            rows = {label: describe_row(row) for label, row in (result["rows"] | real_text).items()}
            texts += [sentences(title, describe_settings(result), describe_peers(result)), table("Decoder", rows)]
    return paragraphs(*texts)
