"""Who races against a shipped model, and how each rival is tuned first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ..decoding.loop import Decoder
from ..decoding.ngrams import NgramTable, count_ngrams
from ..loading import load
from ..model import Model
from ..training import RECIPES
from ..training.sources import training_data
from .peers import transformers_entry
from .race import Entry, race, round_rates, speed_table, tokens_per_second

TWIN, NGRAM = "AR twin", "AR twin + n-gram drafts"
DIFFUSION, SPECULATIVE, OVERLAPPED, MDLM = "diffusion alone", "speculative", "speculative, overlapped", "MDLM, no cache"
TRANSFORMERS, LLAMA_CPP = "transformers.generate", "llama.cpp"

DECODERS: dict[str, str | None] = {
    TWIN: "autoregressive",
    NGRAM: "ngram",
    DIFFUSION: "diffusion",
    SPECULATIVE: "speculative",
    OVERLAPPED: "overlapped",
    MDLM: "diffusion",
}

TURNS = 20  # that each entry gets in a contest
SHIPPED_CONTEXT = 6  # the longest in a checkpoint's n-gram table

Settings = dict[str, Any]


@dataclass(frozen=True)
class Contestant:
    model: Model
    decoder: Decoder

    def __call__(self, prompt: Any, **options: Any) -> Any:
        return self.model.generate(prompt, decoder=self.decoder, **options)


def warm_up_for(model: Model, prompts: int, otherwise: int = 2) -> int:
    """A CUDA graph is captured for each shape, so a model that uses them must meet every prompt beforehand."""
    return prompts if model.compiled and model.device.type == "cuda" else otherwise


def fastest(
    grid: Sequence[Settings], entry_for: Callable[..., Entry], prompts: Sequence[str], warm_up: int, options: Settings
) -> Settings:
    entries = {str(index): entry_for(**settings) for index, settings in enumerate(grid)}
    results = race(entries, prompts, warm_up=warm_up, **options)
    return grid[int(max(results, key=lambda name: tokens_per_second(results[name])))]


@cache
def longer_table(name: str, longest: int) -> NgramTable:
    """A task's table again, from the same training sample, with longer contexts than its twin's checkpoint keeps."""
    return count_ngrams(training_data(RECIPES[f"{name}-ar"]).sample_output(), longest)


def ngram_entry(twin: Model, **settings: Any) -> Contestant:
    if settings["longest_context"] > SHIPPED_CONTEXT:
        settings["table"] = longer_table(twin.recipe.task, settings["longest_context"])
    return Contestant(twin, twin.decoder("ngram", **settings))


def tuned_ngram(twin: Model, prompts: Sequence[str], options: Settings) -> Settings:
    """The fastest n-gram settings on validation prompts, on this machine and in this mode."""
    lengths = (
        (1, 3, 7) if options["temperature"] else (15, 31, 63) if options["max_new_tokens"] > 400 else (1, 3, 7, 15)
    )
    scripted = twin.task and not (twin.task.temperature or twin.task.cells)  # the table knows better than the text
    grid = [
        {"draft_length": length, "longest_context": longest, "shortest_own": longest if scripted else 1}
        for length in lengths
        for longest in ((6, 12) if scripted else (3, 6))
    ]
    return fastest(grid, partial(ngram_entry, twin), prompts, warm_up_for(twin, len(prompts)), options)


def outside_peers(twin: Model) -> tuple[dict[str, Entry], Settings]:
    """`transformers`, or else a record of why it is `absent`."""
    try:
        return {TRANSFORMERS: transformers_entry(twin)}, {}
    except ImportError as error:
        return {}, {"absent": f"{TRANSFORMERS}: {error.name} is not installed"}
    except (ValueError, OSError) as error:
        return {}, {"absent": f"{TRANSFORMERS}: {error}"}


def our_entry(name: str, label: str, device: str | None, compile: bool) -> Contestant:
    """One of our own decoders on the shipped checkpoint `name`, its twin or its MDLM."""
    model = load(name + {TWIN: "-ar", NGRAM: "-ar", MDLM: "-mdlm"}.get(label, ""), device, compile)
    decoder = DECODERS[label]
    if label == DIFFUSION and model.task and not model.task.temperature:
        decoder = None  # the task's default, with its own effort
    return Contestant(model, model.decoder(decoder))


def our_labels(name: str, compile: bool) -> list[str]:
    speculative = [SPECULATIVE, OVERLAPPED] * (RECIPES[name].objective == "joint")
    return [TWIN, NGRAM, DIFFUSION, *speculative, *[MDLM] * (f"{name}-mdlm" in RECIPES and not compile)]


def line_up(
    name: str, device: str | None, compile: bool, tuning: Sequence[str], options: Settings
) -> tuple[dict[str, Any], Settings]:
    """Our own entries, all eager or all compiled, and a record of their settings."""
    entries = {label: our_entry(name, label, device, compile) for label in our_labels(name, compile)}
    ngram = tuned_ngram(entries[TWIN].model, tuning, options)
    entries[NGRAM] = ngram_entry(entries[NGRAM].model, **ngram)
    for entry in entries.values():
        entry(tuning[0], **options)
    if compile and not all(entry.model.compiled for entry in entries.values()):
        return {}, {"skipped": "compilation failed"}
    diffusion = vars(entries[DIFFUSION].decoder)
    settings = {key: value for key, value in diffusion.items() if key in ("block_size", "threshold", "reviews")}
    return entries, {"ngram_settings": ngram, "diffusion_settings": settings}


def contest(
    name: str,
    device: str | None,
    modes: Sequence[str],
    prompts: Sequence[str],
    tuning: Sequence[str],
    options: Settings,
    quality: Callable[[list[str]], Settings],
) -> dict[str, Settings]:
    """One interleaved race of every mode's entries and the peers, so that any two can be compared. A table a mode."""
    fields, report = {}, {}
    for mode in modes:
        fields[mode], report[mode] = line_up(name, device, mode == "compiled", tuning, options)
        for entry in fields[mode].values():
            for index, prompt in enumerate(prompts[: warm_up_for(entry.model, len(prompts), otherwise=0)]):
                entry(prompt, seed=index, **options)
    peers, record = outside_peers(load(f"{name}-ar", device))
    fields["eager"] |= peers
    report["eager"] |= record
    entries = {f"{mode} {label}": entry for mode, field in fields.items() for label, entry in field.items()}
    results = race(entries, prompts, warm_up=2, turn=math.ceil(len(prompts) / TURNS), **options)
    for mode, field in fields.items():
        if outputs := {label: results[f"{mode} {label}"] for label in field}:
            report[mode]["rows"] = {
                label: row | quality([out.text for out in outputs[label]]) | {"rounds": round_rates(outputs[label])}
                for label, row in speed_table(outputs, TWIN).items()
            }
    return report
