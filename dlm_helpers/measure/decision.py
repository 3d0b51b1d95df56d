"""A user's model against its twin, on the test split of the user's data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..decoding.loop import require_count
from ..devices import hardware
from ..generation import Generation
from ..loading import Device, Source, load, twin_of
from ..model import Model
from ..records.columns import Pair
from ..records.source import as_data
from ..records.splits import SplitData, report_left_out
from ..training.custom import load_function
from .contest import DIFFUSION, NGRAM, OVERLAPPED, SPECULATIVE, TWIN, Contestant, Settings, fastest, warm_up_for
from .held_out import NEW_TOKENS, HeldOut, held_out_bits, pair_row, text_rows
from .intervals import wilson_interval
from .memory import peak_alone
from .race import ROUNDS, Entry, race, speed_table
from .verdict import OWN_AR, OWN_NGRAM, describe_decision, verdict

Check = Callable[[Any, str, str], bool]  # the prompt, the expected answer, and the model's
LABELS = {"diffusion": DIFFUSION, "speculative": SPECULATIVE, "overlapped": OVERLAPPED, "autoregressive": OWN_AR}
LABELS |= {"ngram": OWN_NGRAM}
EXACT = ("autoregressive", "ngram", "speculative", "overlapped")  # these write the AR mode's own text
SCORED_PAIRS, BATCHES, TUNING_PROMPTS = 200, 3, 6


@dataclass(frozen=True)
class Comparison:
    """`results` is plain JSON. In a notebook, or printed, this is the report."""

    results: dict[str, Any]

    @property
    def verdict(self) -> str:
        return str(self.results["verdict"])

    def __str__(self) -> str:
        return describe_decision(self.results)

    _repr_markdown_ = __str__


def exact_match(prompt: Any, expected: str, answer: str) -> bool:
    return answer.strip() == expected.strip()


def line_up(model: Model, twin: Model | None) -> dict[str, tuple[Model, str]]:
    """Each decoder's model and name, by label. The first is the baseline."""
    own = {LABELS.get(name, name): (model, name) for name in model.decoders}
    if twin is None:
        if not model.recipe.causal:
            raise ValueError("this model has no AR mode to compare with; give its twin, which dlm.train_twins trains")
        return {OWN_AR: own[OWN_AR], OWN_NGRAM: own[OWN_NGRAM]} | own
    if not twin.recipe.causal:
        raise ValueError(f"a twin must be autoregressive, and this one has objective={twin.recipe.objective!r}")
    return {TWIN: (twin, "autoregressive"), NGRAM: (twin, "ngram")} | own


def is_weaker(twin: dict[str, Any], model: dict[str, Any]) -> bool:
    """By their records of training, which a published model lacks."""
    if not (twin and model):
        return False
    same_data = twin["data"]["sha256"] == model["data"]["sha256"]
    return not (twin["finished"] and same_data and twin["positions"] >= 0.99 * model["positions"])


def share_right(check: Check, pairs: Sequence[Pair], answers: Sequence[str]) -> tuple[float, float, float]:
    right = 0
    for pair, answer in zip(pairs, answers, strict=True):
        try:
            right += bool(check(pair.prompt, pair.answer, answer))
        except Exception as error:  # it is the user's code
            raise ValueError(
                f"check(prompt, expected, answer) raised {type(error).__name__}: {error}, on the answer {answer[:80]!r}"
            ) from error
    return wilson_interval(right, len(pairs))


def batch_rates(
    entries: Mapping[str, Entry], prompts: list[Any], size: int, warm_up: int, **options: Any
) -> dict[str, float]:
    """Tokens a second, when a batch lasts until its last answer is finished."""
    batches: list[Any] = [[prompts[(size * n + at) % len(prompts)] for at in range(size)] for n in range(BATCHES)]
    results: Any = race(entries, batches, warm_up=warm_up, **options)
    return {
        label: sum(len(out.tokens) for batch in outputs for out in batch)
        / sum(max(out.seconds for out in batch) for batch in outputs)
        for label, outputs in results.items()
    }


def latencies(outputs: Sequence[Generation]) -> dict[str, float]:
    median, tail = np.quantile([out.seconds for out in outputs], [0.5, 0.95]).tolist()
    return {"median_seconds": median, "p95_seconds": tail}


def fits(models: list[Model], pair: Pair) -> bool:
    return all(sum(map(len, pair_row(model, pair))) <= model.network.config.context for model in models)


def tuned_drafts(model: Model, validation: HeldOut | None, count: int, options: Settings) -> Settings:
    """The fastest settings for the n-gram rival. Sampling accepts few tokens, so only greedy drafts may be long."""
    if validation is None:
        return {}
    prompts: list[Any] = [pair.prompt for pair in validation.pairs if fits([model], pair)][:count]
    prompts = prompts or validation.text_prompts(model, count)
    lengths, shortest = ((1, 3, 7), (1,)) if options else ((3, 7, 15, 31), (1, 6) if model.training else (1,))
    grid = [{"draft_length": length, "shortest_own": own} for length in lengths for own in shortest]

    def entry(**settings: Any) -> Entry:
        return Contestant(model, model.decoder("ngram", **settings))

    return fastest(grid, entry, prompts, warm_up_for(model, count, otherwise=1), options) if prompts else {}


def cases_for(models: list[Model], held_out: HeldOut, source: str) -> tuple[list[Pair], dict[str, int]]:
    """The pairs that fit every model's context, and a count of the others."""
    cases = [pair for pair in held_out.pairs if fits(models, pair)]
    left_out = {"sampled test pairs longer than the context": len(held_out.pairs) - len(cases)}
    left_out["test pairs that repeat a prompt"] = held_out.repeats
    report_left_out(source, left_out)
    return cases, {reason: count for reason, count in left_out.items() if count}


def compare(
    model: Source,
    data: Any,
    *,
    twin: Source | None = None,
    drafter: Source | None = None,
    check: Check | str | None = None,
    prompts: int = 100,
    batch_sizes: Sequence[int] = (4, 16),
    memory: bool = True,
    compile: bool = False,
    device: Device = None,
    seed: int = 0,
    dtype: str | None = None,
) -> Comparison:
    """Race every decoder of `model` against its `twin`, and end with a verdict. Both are given as `load` takes them.

    The twin defaults to the model's name with "-ar", or else its own AR mode. Pairs are answered greedily and judged
    by `check(prompt, expected, answer)`, or by exact match. Text is continued at temperature 0.7.
    """
    require_count("prompts", prompts, smallest=ROUNDS)
    for size in batch_sizes:
        require_count("a batch size", size)
    if not all(isinstance(each, str | os.PathLike) for each in (model, twin or "")):
        raise ValueError("give each model's folder or name, since its memory is measured in a new process")
    judge = load_function(check) if isinstance(check, str) else check or exact_match
    ours, twin = load(model, device, compile, dtype, drafter), twin or twin_of(model)
    theirs = load(twin, device, compile, dtype) if twin else None
    decoders, models = line_up(ours, theirs), [ours, *filter(None, [theirs])]
    if len({each.recipe.held_out for each in models}) > 1:
        raise ValueError("the model and its twin were trained with different held_out shares, so no test split is fair")
    divided = SplitData(as_data(data), ours.recipe.held_out)
    if check and not divided.pairs:
        raise ValueError(f"check judges answers, but {divided.data.name} is plain text")
    held_out = HeldOut.of(divided, seed)
    pairs, too_long = cases_for(models, held_out, divided.data.name)
    asked: list[Any] = (
        [pair.prompt for pair in pairs[:prompts]] if divided.pairs else held_out.text_prompts(ours, prompts)
    )
    if len(asked) < ROUNDS:
        raise ValueError(
            f"the test split gives {len(asked)} prompts that fit, and a race needs {ROUNDS}; "
            "use more data, or train with a larger held_out"
        )
    options: dict[str, Any] = {}
    if not divided.pairs:
        options = {
            "temperature": 0.7,
            "max_new_tokens": min(NEW_TOKENS, ours.network.config.context // 2),
            "chat": False,
        }

    @cache
    def bits(scored: Model, as_diffusion: bool) -> Any:
        rows = [pair_row(scored, pair) for pair in pairs[:SCORED_PAIRS]] or text_rows(scored, held_out.texts)
        return held_out_bits(scored, rows, as_diffusion)

    ngram = tuned_drafts(theirs or ours, held_out.validation, min(TUNING_PROMPTS, 1 + len(asked) // 8), options)
    entries: dict[str, Entry] = {
        label: Contestant(its, its.decoder(name, **(ngram if name == "ngram" else {})))
        for label, (its, name) in decoders.items()
    }
    outputs = race(entries, asked, seed, warm_up_for(ours, len(asked)), **options)
    warm_up = warm_up_for(ours, BATCHES, otherwise=1)
    by_batch = {size: batch_rates(entries, asked, size, warm_up, seed=seed, **options) for size in batch_sizes}
    wrote = any(out.tokens for out in next(iter(outputs.values())))
    rows = speed_table(outputs, next(iter(outputs))) if wrote else {label: {} for label in outputs}
    for label, (its, name) in decoders.items():
        row = rows[label]
        row |= latencies(outputs[label]) | {"bits_per_byte": bits(its, name not in EXACT), "bound": name not in EXACT}
        row["by_batch"] = {str(size): rates[label] for size, rates in by_batch.items()}
        row["seconds"] = [out.seconds for out in outputs[label]]
        if divided.pairs:
            row["accuracy"] = share_right(judge, pairs[:prompts], [out.text for out in outputs[label]])
        if memory:
            where = {"source": model, "drafter": drafter} if its is ours else {"source": twin, "drafter": None}
            loading = {
                key: path and (path if isinstance(path, str) else os.path.abspath(path)) for key, path in where.items()
            }
            request = {
                "loading": loading | {"dtype": dtype},
                "label": name,
                "device": str(ours.device),
                "options": options,
            }
            row["megabytes"] = peak_alone(**request, mode="compiled" if compile else "eager", prompts=asked[:3])
    results = {
        "data": divided.data.name,
        "left_out": dict(+divided.left_out) | too_long,
        "trained_on_it": [each.training.get("data", {}).get("sha256") == divided.sha256 for each in models],
        "positions": [each.training.get("positions") for each in models],
        "twin_is_weaker": theirs is not None and is_weaker(theirs.training, ours.training),
        "prompts": len(asked),
        "judged_by": "your checker" if check else "exact match",
        "compiled": ours.compiled,
        "ngram_settings": ngram,
        "hardware": hardware(ours.device) | ({"dtype": str(dtype)} if dtype else {}),
        "rows": rows,
    }
    if divided.pairs:
        results["constant_accuracy"] = share_right(judge, pairs[:prompts], [held_out.commonest_answer] * len(asked))[0]
    else:
        results["compressed_bits_per_byte"] = held_out.compressed_bits_per_byte()
    return Comparison(results | {"verdict": verdict(results)})
