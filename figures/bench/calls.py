"""The race on people's own requests: `calls` against its twin, its controls and other engines, all quantized."""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlm_helpers.common.printing import format_interval, markdown_table
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.intervals import mean_interval, ratio_interval, wilson_interval
from dlm_helpers.measure.lineup import NGRAM, TWIN, Contestant, fastest, line_up, ngram_tree, tuned_settings
from dlm_helpers.measure.quality import accuracy, is_right
from dlm_helpers.measure.race import Entry, race
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation
from dlm_helpers.model.loading import load
from dlm_helpers.tasks import Example, task
from dlm_helpers.tasks.calls import DECLINED, unserved

from .genai import describe_genai, genai_entries
from .llama_cpp import describe_llama_cpp, llama_cpp_entries
from .public_prompts import spread

NGRAM_TREE = "AR twin + n-grams in a tree"
VERIFIED = "calls: speculative, with the drafter"
TOKEN_BY_TOKEN = "calls: speculative, drafting token by token"
UNVERIFIED = "calls: diffusion alone, unverified"
CONVERTED = {"calls-converted: diffusion alone": "diffusion", "calls-converted: speculative": "speculative"}
PEERS = {"llama_cpp": (llama_cpp_entries, describe_llama_cpp), "genai": (genai_entries, describe_genai)}
TUNING_PROMPTS = 24
TURN = 20  # requests
NGRAM_GRID = [{"draft_length": length, "shortest_own": own} for length in (2, 3, 4, 7) for own in (2, 3, 6)]


def summary(results: dict[str, list[Generation]], examples: Sequence[Example], default: str) -> dict[str, Settings]:
    """Every entry answers the same requests, so intervals come from the differences request by request."""
    calls = task("calls")
    seconds = {label: [out.seconds for out in outputs] for label, outputs in results.items()}
    texts = {label: [calls.tidy(out.text) for out in outputs] for label, outputs in results.items()}
    right = {
        label: [is_right(calls, example, text) for example, text in zip(examples, own, strict=True)]
        for label, own in texts.items()
    }
    return {
        label: {
            "accuracy": accuracy(calls, examples, texts[label]),
            "same_as_twin": sum(a == b for a, b in zip(texts[label], texts[TWIN], strict=True)),
            "accuracy_over_twin": mean_interval([a - b for a, b in zip(right[label], right[TWIN], strict=True)]),
            "tokens_per_pass": ratio_interval([len(out.tokens) for out in outputs], [out.passes for out in outputs]),
            "tokens_per_second": sum(len(out.tokens) for out in outputs) / sum(seconds[label]),
            "median_seconds": statistics.median(seconds[label]),
            "speedup": ratio_interval(seconds[TWIN], seconds[label]),
            "default_over_it": ratio_interval(seconds[label], seconds[default]),
        }
        for label, outputs in results.items()
    }


def our_entries(model: Model, twin: Model, tuning: Sequence[str], options: Settings) -> dict[str, Contestant]:
    """Return the twin with its tuned rivals, `calls` with its controls, and the converted model."""
    entries = line_up(model, twin, {NGRAM: "ngram", VERIFIED: "tree", UNVERIFIED: "diffusion"})
    ngram = entries[NGRAM].with_settings(**fastest(NGRAM_GRID, entries[NGRAM].with_settings, tuning, 1, options))
    tree = ngram_tree(twin)
    converted = load("calls-converted", model.device, dtype="int8")
    return {
        TWIN: entries[TWIN],
        NGRAM: ngram,
        NGRAM_TREE: tree.with_settings(**tuned_settings(tree, tuning, options, None)),
        VERIFIED: entries[VERIFIED],
        TOKEN_BY_TOKEN: entries[VERIFIED].with_settings(block_size=1),
        UNVERIFIED: entries[UNVERIFIED],
        **{label: Contestant.of(converted, decoder) for label, decoder in CONVERTED.items()},
    }


def declined(outputs: Sequence[Generation]) -> Settings:
    return {
        "requests": len(outputs),
        "share": wilson_interval(sum(out.text == DECLINED for out in outputs), len(outputs)),
    }


def bench_calls(device: str | None, count: int | None = None) -> dict[str, Any]:
    """Race on the test requests, or `count` of them. Rivals are tuned on validation requests first."""
    calls = task("calls")
    examples = calls.examples(count) if count else calls.every_example("test")
    tuning = [example.prompt for example in calls.examples(min(TUNING_PROMPTS, len(examples) // 2), "validation")]
    model = load("calls", device, dtype="int8")
    twin = load("calls-ar", device, dtype="int8")
    options: Settings = {"max_new_tokens": calls.max_new_tokens}
    ours = our_entries(model, twin, tuning, options)
    entries: dict[str, Entry] = dict(ours)
    report: Settings = {"prompts": len(examples), "default": VERIFIED}
    report["ngram_settings"] = {name: getattr(ours[NGRAM].decoder, name) for name in NGRAM_GRID[0]}
    absent = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, (peer_entries, _) in PEERS.items():
            try:
                peers, report[name] = peer_entries(twin, Path(folder), tuning[:12], options)
                entries |= peers
            except ImportError as error:
                absent.append(error.name)
                report["absent"] = f"{' and '.join(map(str, absent))}, which pip install '.[peers]' adds"
        results = race(entries, [example.prompt for example in examples], warm_up=0, turn=TURN, **options)

    report["declined"] = {"SNIPS's test requests": declined(results[VERIFIED])}
    for title, part in (
        ("CLINC150's out-of-scope requests", "oos_test"),
        ("CLINC150's requests of other intents", "test"),
    ):
        requests = spread(unserved(part), count or 1000)
        report["declined"][title] = declined([model.generate(request) for request in requests])
    return report | {"rows": summary(results, examples, VERIFIED)}


def calls_cells(row: Settings) -> dict[str, str]:
    return {
        "Exact calls": format_interval(row["accuracy"], ".1%"),
        "Points over the twin": format_interval([100 * each for each in row["accuracy_over_twin"]], "+.1f"),
        "Same text as the twin": str(row.get("same_as_twin", "")),
        "Tokens/pass": f"{row['tokens_per_pass'][0]:.1f}",
        "Median, ms": f"{1000 * row['median_seconds']:.0f}",
        "Speed over the twin": format_interval(row["speedup"], ".2f", "x"),
        "Our default's speed over it": format_interval(row["default_over_it"], ".2f", "x"),
    }


def describe_calls(report: Settings) -> str:
    ngram = "N-gram drafts: length {draft_length}, own matches of at least {shortest_own}."
    notes = [f"`calls` in int8: {report['prompts']} test requests.", ngram.format(**report["ngram_settings"])]
    notes.append(f'Our default is "{report["default"]}".')
    notes += [describe(report[name]) for name, (_, describe) in PEERS.items() if name in report]
    if "absent" in report:
        notes.append(f"Left out: {report['absent']}.")
    tables = [[{"Decoder": label, **calls_cells(row)} for label, row in report["rows"].items()]]
    if "declined" in report:
        tables.append(
            [
                {"Requests": title, "Count": str(each["requests"]), "Declined": format_interval(each["share"], ".1%")}
                for title, each in report["declined"].items()
            ]
        )
    return "\n\n".join([" ".join(notes), *map(markdown_table, tables)])
