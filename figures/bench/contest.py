"""A shipped model's contest: its decoders, its twin with tuned n-gram drafts, and an outside peer."""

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
from dlm_helpers.measure.race import Entry, race, round_rates, speed_table
from dlm_helpers.model import Model
from dlm_helpers.model.loading import load
from dlm_helpers.training import RECIPES
from dlm_helpers.training.sources import training_data

from .peers import transformers_entry

MDLM = "MDLM, no cache"
TRANSFORMERS = "transformers.generate"
LLAMA_CPP = "llama.cpp"
ENTRIES = {  # by label: the ending of its checkpoint's name, and its decoder
    TWIN: ("-ar", "autoregressive"),
    NGRAM: ("-ar", "ngram"),
    DIFFUSION: ("", "diffusion"),
    SPECULATIVE: ("", "speculative"),
    OVERLAPPED: ("", "overlapped"),
    MDLM: ("-mdlm", "diffusion"),
}


TURNS = 20  # that each entry gets in a contest
SHIPPED_CONTEXT = 6  # the longest in a checkpoint's n-gram table


@cache
def longer_table(name: str, longest: int) -> NgramTable:
    """A task's table again, from the same training sample, with longer contexts than its twin's checkpoint keeps."""
    return count_ngrams(training_data(RECIPES[f"{name}-ar"]).sample_output(), longest)


def outside_peers(twin: Model) -> tuple[dict[str, Entry], Settings]:
    """`transformers`, or else a record of why it is `absent`."""
    try:
        return {TRANSFORMERS: transformers_entry(twin)}, {}
    except ImportError as error:
        return {}, {"absent": f"{TRANSFORMERS}: {error.name} is not installed"}
    except (ValueError, OSError) as error:
        return {}, {"absent": f"{TRANSFORMERS}: {error}"}


def with_table(entry: Contestant, **settings: Any) -> Contestant:
    if settings["longest_context"] > SHIPPED_CONTEXT:
        settings["table"] = longer_table(entry.model.recipe.task, settings["longest_context"])
    return entry.with_settings(**settings)


def ngram_grid(twin: Model, options: Settings) -> list[Settings]:
    """Wider than the decoder's own, since on these tasks it is the rival to watch."""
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


def our_entry(name: str, label: str, device: str | None, compile: bool) -> Contestant:
    """One of our own decoders on the shipped checkpoint `name`, its twin or its MDLM."""
    ending, decoder = ENTRIES[label]
    return Contestant.of(load(name + ending, device, compile), decoder)


def our_labels(name: str, compile: bool) -> list[str]:
    labels = [TWIN, NGRAM, DIFFUSION]
    if RECIPES[name].method.has_both_modes:
        labels += [SPECULATIVE, OVERLAPPED]
    if f"{name}-mdlm" in RECIPES and not compile:
        labels.append(MDLM)
    return labels


def our_field(
    name: str, device: str | None, compile: bool, tuning: Sequence[str], options: Settings
) -> tuple[dict[str, Any], Settings]:
    """Our own entries, all eager or all compiled, and a record of their settings."""
    labels = our_labels(name, compile)
    twin = load(f"{name}-ar", device, compile)
    decoders = [ENTRIES[label][1] for label in labels if label not in (TWIN, MDLM)]
    entries = line_up(load(name, device, compile), twin, decoders)
    if MDLM in labels:
        entries[MDLM] = our_entry(name, MDLM, device, compile)
    drafting = partial(with_table, entries[NGRAM])
    ngram = fastest(ngram_grid(twin, options), drafting, tuning, warm_up_for(twin, len(tuning)), options)
    entries[NGRAM] = drafting(**ngram)
    for entry in entries.values():
        entry(tuning[0], **options)
    if compile and not all(entry.model.compiled for entry in entries.values()):
        return {}, {"skipped": "compilation failed"}
    recorded = ("block_size", "threshold", "reviews", "in_order")
    settings = {key: value for key, value in vars(entries[DIFFUSION].decoder).items() if key in recorded}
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
    fields = {}
    report = {}
    for mode in modes:
        fields[mode], report[mode] = our_field(name, device, mode == "compiled", tuning, options)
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
