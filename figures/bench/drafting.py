"""A published chat model with its drafter, against prompt lookup, `transformers` and llama.cpp."""

import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dlm_helpers.decoding.base import Settings
from dlm_helpers.drafter.prompts import held_out_requests
from dlm_helpers.measure.intervals import Interval, ratio_interval
from dlm_helpers.measure.lineup import OWN_AR, Contestant, line_up
from dlm_helpers.measure.quality import continuations, repeated_share
from dlm_helpers.measure.race import Entry, race, speed_table, tokens_per_second
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation
from dlm_helpers.model.loading import load
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.recipes import CHAT_MODEL

from .contest import LLAMA_CPP, TRANSFORMERS
from .llama_cpp import llama_cpp_entries
from .peers import transformers_entry
from .public_prompts import completion_prompt, public_prompts

PLAIN = "cached AR"
LOOKUP = "AR + prompt lookup"
DRAFTED = "speculative, with the drafter"
NEW_TOKENS = 128
PROMPTS = 24
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGE_PROMPTS = 3
TUNING: Settings = {"max_new_tokens": 48}
SOURCE_PROMPTS = 8


def asked(request: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": request}]


def held_out_prompts(model: Model) -> list[tuple[str, Any]]:
    """(kind, prompt), with the kinds taking turns. A request is a list of messages, and source code is a string."""
    prompts: dict[str, list[Any]] = {kind: list(map(asked, each)) for kind, each in held_out_requests().items()}
    prompts["source"] = [text for text, _ in continuations(stdlib_corpus().test, model.tokenizer, SOURCE_PROMPTS)]
    turns = zip_longest(*prompts.values())
    return [(kind, prompt) for turn in turns for kind, prompt in zip(prompts, turn, strict=True) if prompt]


def our_entries(model: Model) -> dict[str, Entry]:
    """A string is text to continue, even for a chat model."""

    def answer(entry: Contestant, prompt: Any, **options: Any) -> Any:
        return entry(prompt, chat=not isinstance(prompt, str), **options)

    entries = line_up(model, decoders={LOOKUP: model.decoder("ngram", draft_length=7), DRAFTED: "speculative"})
    return {PLAIN if label == OWN_AR else label: partial(answer, entry) for label, entry in entries.items()}


def tokens_per_pass(outputs: Sequence[Generation]) -> Interval:
    return ratio_interval([len(out.tokens) for out in outputs], [out.passes for out in outputs])


def by_kind(outputs: Sequence[Generation], kinds: Sequence[str]) -> dict[str, list[Generation]]:
    return {kind: [out for out, its in zip(outputs, kinds, strict=True) if its == kind] for kind in kinds}


def summary(results: dict[str, list[Generation]], kinds: Sequence[str]) -> dict[str, Any]:
    rows = speed_table(results, PLAIN)
    for label, outputs in results.items():
        groups = by_kind(outputs, kinds)
        rows[label]["by_kind"] = {kind: tokens_per_pass(group) for kind, group in ({"all": outputs} | groups).items()}
        rows[label]["rates"] = {kind: tokens_per_second(group) for kind, group in groups.items()}
    return {"rows": rows, "repeated": statistics.fmean(repeated_share(out.tokens) for out in results[PLAIN])}


def tuning_prompts(model: Model) -> list[Any]:
    """One like each public set's, but of our own."""
    requests = held_out_requests()
    ((source, _),) = continuations(stdlib_corpus().test, model.tokenizer, 1)
    return [asked(text) for text in (requests["chat"][0], completion_prompt(source), requests["code"][0])]


def public_requests(count: int) -> tuple[list[str], list[Any]]:
    """Each prompt's set, and the prompts, with the sets taking turns."""
    sets = public_prompts(count)
    kinds = [kind for _ in range(min(map(len, sets.values()))) for kind in sets]
    return kinds, [asked(text) for turn in zip(*sets.values(), strict=False) for text in turn]


def public_race(model: Model, count: int, peers: dict[str, Entry]) -> dict[str, Any]:
    """Sampled too, since greedy text that loops is easy to draft. `count` is the prompts of each set.

    The `peers` are slow, and race only when greedy.
    """
    kinds, prompts = public_requests(count)
    ours = line_up(model, decoders={LOOKUP: "lookup", DRAFTED: "tree"})
    entries: dict[str, Entry] = {PLAIN if label == OWN_AR else label: entry for label, entry in ours.items()}
    entries |= peers
    report: Settings = {"model": model.recipe.pretrained, "dtype": "int8"}
    report |= {"prompts": len(prompts), "max_new_tokens": NEW_TOKENS}

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            quantized, report["llama_cpp"] = llama_cpp_entries(model, Path(folder), tuning_prompts(model), TUNING)
            entries |= quantized
        except ImportError as error:
            report["absent"] = f"{LLAMA_CPP}: {error.name} is not installed; pip install '.[peers]' builds it"
        race(entries, tuning_prompts(model)[:1], warm_up=0, max_new_tokens=8)
        for name, temperature in (("greedy", 0.0), ("sampled", 0.7)):
            racing = {label: entry for label, entry in entries.items() if not (temperature and label in peers)}
            results = race(racing, prompts, warm_up=0, max_new_tokens=NEW_TOKENS, temperature=temperature)
            report[name] = summary(results, kinds)
            if not temperature:
                report["over_lookup"] = {"prompts": len(prompts), "by_kind": lead_over_lookup(results, kinds)}
            for label, outputs in results.items() if not temperature else ():
                pairs = zip(outputs, results[PLAIN], strict=True)
                report[name]["rows"][label]["same_as_ar"] = sum(out.tokens == plain.tokens for out, plain in pairs)
    return report


def bench_pretrained(device: str | None, count: int | None = None) -> dict[str, Any]:
    peers = {TRANSFORMERS: transformers_entry(load(CHAT_MODEL, "cpu", dtype="float32"))}
    return public_race(load(CHAT_MODEL, device, dtype="int8"), count or PROMPTS, peers)


def lead_over_lookup(results: dict[str, list[Generation]], kinds: Sequence[str]) -> dict[str, Interval]:
    """Return the drafter's speed over lookup's, on each set and on all. Both write the same text, so times compare."""
    groups = [{"all": results[label]} | by_kind(results[label], kinds) for label in (LOOKUP, DRAFTED)]
    return {kind: ratio_interval(*([out.seconds for out in each[kind]] for each in groups)) for kind in groups[0]}


def bench_pretrained_large(device: str | None, count: int | None = None) -> dict[str, Any]:
    """A whole race takes hours on two cores. So unless `count` says so, only the drafter and lookup get every prompt.

    `transformers` is left out: in fp32 it needs 7 GB more, and is far slower than any other.
    """
    model = load(LARGE_MODEL, device, dtype="int8")
    report = public_race(model, count or LARGE_PROMPTS, {})
    if (count or LARGE_PROMPTS) < PROMPTS:
        kinds, prompts = public_requests(PROMPTS)
        entries = {LOOKUP: Contestant.of(model, "lookup"), DRAFTED: Contestant.of(model, "tree")}
        results = race(entries, prompts, warm_up=0, max_new_tokens=NEW_TOKENS)
        groups = by_kind(results[DRAFTED], kinds)
        report["alone"] = {
            "prompts": PROMPTS,
            "by_kind": {kind: tokens_per_pass(each) for kind, each in groups.items()},
        }
        report["over_lookup"] = {"prompts": len(prompts), "by_kind": lead_over_lookup(results, kinds)}
    return report
