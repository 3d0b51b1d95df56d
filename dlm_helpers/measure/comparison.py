"""Comparing a user's model with its twin, on the test split of the user's data."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..common.devices import Device, hardware
from ..common.functions import load_function
from ..common.hub import is_hub_name
from ..decoding.base import Ability, Settings
from ..decoding.checks import require_count, require_flags
from ..model.decoders import BUILT_IN_DECODERS
from ..model.generation import Generation
from ..model.loading import Source, load, twin_of
from ..model.model import Model
from ..model.runners import MOST_ROWS
from ..tasks.scoring import Check, score_of
from ..training.checkpoint import total_positions
from ..training.networks import find_network
from ..training.objectives import BUILT_IN
from .evaluation import Evaluation, chrf_of, intervals_of, last_request, lenient_scores, trivial_scores
from .lineup import Chosen, Contestant, line_up, tuned_settings, warm_up_for
from .memory import peak_alone, peak_of_decoder
from .race import ROUNDS, Entry, race, speed_table
from .report import Comparison
from .verdict import Measured, merit, speed_over, verdict

TIMED_BATCHES = 3
SHOWN_ANSWERS = 3
MOST_PROMPTS = 100_000


def is_weaker(twin: dict[str, Any], model: dict[str, Any]) -> bool:
    """Return whether the twin is unfinished, or had other data or less compute. A published model has no record."""
    if not (twin and model):
        return False
    same_data = twin["data"]["sha256"] == model["data"]["sha256"]
    return not (twin["finished"] and same_data and total_positions(twin) >= 0.99 * total_positions(model))


def batch_rates(
    entries: Mapping[str, Entry], prompts: list[Any], size: int, warm_up: int, **options: Any
) -> dict[str, float]:
    """Return each entry's tokens a second, where a batch lasts until its last answer is finished."""
    batches: list[Any] = [[prompts[(size * n + at) % len(prompts)] for at in range(size)] for n in range(TIMED_BATCHES)]
    results: Any = race(entries, batches, warm_up=warm_up, **options)
    return {
        label: sum(len(out.tokens) for batch in outputs for out in batch)
        / sum(max(out.seconds for out in batch) for batch in outputs)
        for label, outputs in results.items()
    }


def latencies(outputs: Sequence[Generation]) -> dict[str, float]:
    median, tail = np.quantile([out.seconds for out in outputs], [0.5, 0.95]).tolist()
    return {"median_seconds": median, "p95_seconds": tail}


def timed_rows(
    entries: dict[str, Contestant], evaluation: Evaluation, batch_sizes: Sequence[int], seed: int
) -> tuple[dict[str, Measured], dict[str, list[Generation]]]:
    """Race the entries, and return each one's speeds and its answers."""
    baseline = next(iter(entries))
    model = entries[baseline].model
    prompts = [case.prompt for case in evaluation.cases]
    outputs = race(entries, prompts, seed, warm_up_for(model, len(prompts)), **evaluation.options)
    warm_up = warm_up_for(model, TIMED_BATCHES, otherwise=1)
    by_batch = {
        size: batch_rates(entries, prompts, size, warm_up, seed=seed, **evaluation.options) for size in batch_sizes
    }
    wrote = any(out.tokens for out in outputs[baseline])
    rows = speed_table(outputs, baseline) if wrote else {label: {} for label in outputs}
    for label, row in rows.items():
        row |= latencies(outputs[label])
        row["by_batch"] = {str(size): rates[label] for size, rates in by_batch.items()}
        row["empty"] = sum(not out.tokens for out in outputs[label])
        row["seconds"] = [out.seconds for out in outputs[label]]
    for row in rows.values() if wrote else ():
        row["speedup"] = speed_over(row, rows[baseline])
    return rows, outputs


def predictions_of(label: str, outputs: Sequence[Generation], evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return a record of each answer. Plain text has no references, and so no scores."""
    return [
        {
            "decoder": label,
            "prompt": case.prompt,
            "expected": case.references[0] if len(case.references) == 1 else case.references or None,
            "answer": out.text,
            "score": score_of(evaluation.check, case, out.text) if case.references else None,
            "chrf": chrf_of(case, out.text) if case.references else None,
            "passes": out.passes,
            "seconds": out.seconds,
        }
        for case, out in zip(evaluation.cases, outputs, strict=True)
    ]


def untuned_answers(evaluation: Evaluation) -> list[str]:
    """Return the answers of the published chat model that was tuned, if there is one and it can be had."""
    model = evaluation.models[0]
    if not (model.training and is_hub_name(name := model.recipe.pretrained)):
        return []
    try:
        base = load(str(name), model.device, dtype="int8" if model.dtype == torch.int8 else model.dtype)
    except ConnectionError:
        return []
    if not (base.tokenizer.chats and base.recipe.causal):
        return []
    return [
        out.text
        for out in base.generate([case.prompt for case in evaluation.cases], model._prompts.budget, progress=False)
    ]


def add_quality(
    rows: dict[str, Measured], predictions: dict[str, list[dict[str, Any]]], evaluation: Evaluation
) -> dict[str, Any]:
    """Add the quality of its answers to each row, and return the baselines that the verdict needs."""
    if not evaluation.divided.pairs:
        return {"measures": [], "compressed_bits_per_byte": evaluation.held_out.compressed_bits_per_byte()}
    numeric = not all(isinstance(each["score"], bool) for own in predictions.values() for each in own)
    for label, own in predictions.items():
        scores = [float(each["score"]) if numeric else each["score"] for each in own]
        rows[label] |= intervals_of(scores, [each["chrf"] for each in own])
    measures = ["score" if numeric else "accuracy"]
    if evaluation.judges_overlap:
        measures.append("chrf")
    best = [each["answer"] for each in predictions[max(rows, key=lambda label: merit(rows[label], measures))]]
    baselines = trivial_scores(evaluation.check, evaluation.cases, evaluation.held_out.commonest_answer, best)
    if untuned := untuned_answers(evaluation):
        baselines["the model before tuning"] = lenient_scores(evaluation.check, evaluation.cases, untuned)
    answers = zip(evaluation.cases[:SHOWN_ANSWERS], best, strict=False)
    return {
        "answers": [
            {"prompt": last_request(case.prompt), "expected": case.references[0], "answer": text}
            for case, text in answers
        ],
        "measures": measures,
        "baselines": baselines,
    }


def runs_in_a_new_process(entry: Contestant) -> bool:
    """Return whether a new process, which lacks any code that the user has registered, could run the entry."""
    model = entry.model
    own_task = model.task and not type(model.task).__module__.startswith("dlm_helpers.")
    own_network = model.recipe.network and not find_network(model.recipe.network).__module__.startswith("dlm_helpers.")
    return entry.name in BUILT_IN_DECODERS and model.recipe.objective in BUILT_IN and not (own_task or own_network)


def compare(
    model: Source | Model,
    data: Any,
    *,
    twin: Source | Model | None = None,
    drafter: Source | None = None,
    check: Check | str | None = None,
    prompts: int = 100,
    batch_sizes: Sequence[int] = (4, 16),
    memory: bool = True,
    compile: bool = False,
    device: Device = None,
    seed: int = 0,
    dtype: str | None = None,
    decoders: Chosen | None = None,
) -> Comparison:
    """Race the `decoders` of `model`, or all that it has, against its `twin`, and end with a verdict.

    Args:
        data: Your data or a `Task`. `Data(training_data, test="new.csv")` tests on a whole file. Name any splits again;
            columns are remembered.
        twin: By default the model's name with "-ar", or else its own AR mode.
        check: `check(prompt, expected, answer)` or "my.py:name", giving a boolean or a number, where higher is better.
            Without one, answers are judged by exact match (less outer spaces) and chrF, against the baselines too.
        prompts, batch_sizes: The most prompts to race on, and the batches to time besides 1.
        memory: Measures each decoder's peak, except for a `Model` object or code that you registered.
        decoders: Names, objects, or a dictionary of them by label. "ngram" is the twin's.
        drafter, compile, device, dtype, seed: As for `load` and `generate`.

    The report shows three answers. Its `predictions` have each answer's `decoder`, `prompt`, `expected`, `answer`,
    `score`, `chrf`, `passes` and `seconds`. `save_predictions(path)` writes them as a CSV in UTF-8 with a byte-order
    mark, and with `'` before text that begins like a formula.
    """
    require_count("prompts", prompts, smallest=ROUNDS, largest=MOST_PROMPTS)
    require_count("seed", seed, smallest=0)
    require_flags(memory=memory, compile=compile)
    for size in batch_sizes:
        require_count("a batch size", size, largest=MOST_ROWS)
    check = load_function(check) if isinstance(check, str) else check
    if not (check is None or callable(check)):
        raise ValueError(f"check must be a function of prompt, expected and answer, not {check!r}")

    loading: dict[Model, Settings] = {}  # how a new process would load each

    def loaded(source: Source | Model, drafter: Source | None) -> Model:
        if isinstance(source, Model):
            return source
        found = load(source, device, compile, dtype, drafter)
        named = source if isinstance(source, str) else os.path.abspath(Path(source).expanduser())
        loading[found] = {"source": named, "drafter": drafter and os.fspath(drafter), "device": str(found.device)}
        loading[found] |= {"compile": found.compiled, "dtype": dtype and str(dtype).removeprefix("torch.")}
        return found

    ours = loaded(model, drafter)
    twin = twin or (None if isinstance(model, Model) else twin_of(model))
    theirs = loaded(twin, None) if twin else None
    models = [ours, theirs] if theirs else [ours]
    entries = line_up(ours, theirs, decoders)
    if len({each.recipe.held_out for each in models}) > 1:
        raise ValueError("the model and its twin were trained with different held_out shares, so no test split is fair")
    evaluation = Evaluation(models, data, check, int(prompts), int(seed))

    if not evaluation.divided.pairs:  # text is judged by its likelihood, which a drafter alone does not have
        entries = {label: entry for label, entry in entries.items() if not entry.is_drafter_alone}
    tables = cache(evaluation.ngrams)
    for label, entry in entries.items():
        if entry.name and hasattr(entry.decoder, "table"):
            entries[label] = entry.with_settings(table=tables(entry.model))
    tuning = [case.prompt for case in evaluation.tuning]
    quality = evaluation.tuning_quality if evaluation.divided.pairs else None
    settings = {label: tuned_settings(entry, tuning, evaluation.options, quality) for label, entry in entries.items()}
    entries = {label: entry.with_settings(**settings[label]) for label, entry in entries.items()}
    rows, outputs = timed_rows(entries, evaluation, batch_sizes, int(seed))

    bits = cache(evaluation.bits_per_byte)
    for label, entry in entries.items():
        row = rows[label]
        row |= {"rival": entry.is_rival, "bound": not entry.decoder.lossless, "settings": settings[label]}
        row["drafter"] = Ability.DRAFTER in entry.decoder.needs or entry.is_drafter_alone
        if not (entry.model.recipe.in_place or entry.is_drafter_alone):
            row["bits_per_byte"] = bits(entry.model, row["bound"])
        if memory and entry.model in loading and runs_in_a_new_process(entry):
            request: Settings = {"loading": loading[entry.model], "name": entry.name, "settings": settings[label]}
            request |= {"prompts": [case.prompt for case in evaluation.cases[:3]], "options": evaluation.options}
            row["megabytes"] = peak_alone(peak_of_decoder, entry.model.compiled, **request)

    predictions = {label: predictions_of(label, own, evaluation) for label, own in outputs.items()}
    overlap = " and chrF" if evaluation.judges_overlap else ""
    results = add_quality(rows, predictions, evaluation) | {
        "data": evaluation.name,
        "test_split": evaluation.test_name,
        "own_test_split": "test" in evaluation.divided.own_splits,
        "left_out": evaluation.left_out,
        "trained_on_it": list(map(evaluation.was_training_data, models)),
        "could_have_a_drafter": ours.recipe.causal and not ours.drafter,
        "epochs": ours.training.get("epochs"),
        "minutes": ours.training.get("seconds", 0) / 60,
        "from_scratch": not ours.recipe.pretrained,
        "positions": [total_positions(each.training) or None for each in models],
        "twin_is_weaker": theirs is not None and is_weaker(theirs.training, ours.training),
        "prompts": len(evaluation.cases),
        "several_references": sum(len(case.references) > 1 for case in evaluation.cases),
        "tuning_prompts": len(tuning),
        "temperature": evaluation.options.get("temperature", 0.0),
        "judged_by": "your checker" if check else "its checker" if evaluation.task else f"exact match{overlap}",
        "compiled": ours.compiled,
        "hardware": hardware(ours.device) | ({"dtype": str(dtype)} if dtype else {}),
        "rows": rows,
    }
    return Comparison(results | {"verdict": verdict(results)}, list(chain.from_iterable(predictions.values())))
