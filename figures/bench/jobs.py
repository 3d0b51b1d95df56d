"""The races of models that were tuned for one job, on requests that people wrote.

`calls` races its twin, its controls and other engines, all quantized. `job` follows the README's recipe on TOPv2's
requests and their nested parses. Its rows are those of Hinglish-TOP (Agarwal et al., arXiv 2211.07514; Apache 2.0),
from TOPv2 (Chen et al.).
"""

import csv
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlm_helpers.common.downloads import PublicFile
from dlm_helpers.decoding.base import Settings
from dlm_helpers.drafter.files import DRAFTER_CONFIG
from dlm_helpers.measure.comparison import compare
from dlm_helpers.measure.intervals import mean_interval, wilson_interval
from dlm_helpers.measure.lineup import NGRAM, TWIN, Contestant, fastest, line_up, ngram_tree, tuned_settings
from dlm_helpers.measure.quality import accuracy, is_right
from dlm_helpers.measure.race import race
from dlm_helpers.measure.report import Comparison
from dlm_helpers.model import Model, train, train_drafter
from dlm_helpers.model.loading import load
from dlm_helpers.tasks import Example, task
from dlm_helpers.tasks.calls import DECLINED, unserved
from dlm_helpers.training.recipes import CHAT_MODEL

from .contest import Answers, describe_peers, outside_peers, paired_speedup, race_rows, tokens_per_pass
from .public_prompts import spread
from .tables import Column, paragraphs, sentences, table

NGRAM_TREE = "AR twin + n-grams in a tree"
VERIFIED = "calls: speculative, with the drafter"
TOKEN_BY_TOKEN = "calls: speculative, drafting token by token"
UNVERIFIED = "calls: diffusion alone, unverified"
CONVERTED = {"calls-converted: diffusion alone": "diffusion", "calls-converted: speculative": "speculative"}
TUNING_PROMPTS = 24
PEER_TUNING_PROMPTS = 12
TURN = 20  # requests
NGRAM_GRID = [{"draft_length": length, "shortest_own": own} for length in (3, 4, 5, 7, 11) for own in (1, 2, 3, 6)]
UNSERVED = {"CLINC150's out-of-scope requests": "oos_test", "CLINC150's requests of other intents": "test"}
UNSERVED_PROMPTS = 1000

TOPV2 = [
    PublicFile(
        "google-research-datasets/Hinglish-TOP-Dataset",
        "fdd3998a6573130659bfa1ce4b1ebe698df2bf3a",
        f"Dataset/Human Annotated Data/{split}.tsv",
        sha256,
    )
    for split, sha256 in (
        ("train", "8bcf9a01e467a97195631f1ec9983af27ef9a752b6d8f8537764e81814102360"),
        ("validation", "c713c7fb367713c3a5ed65b727d3d6329dd944f1032e786b06bcaedcf3cdc332"),
        ("test", "9f7bd4f80b15956143b4188a113981735264944ac825d6231b60cc2444533791"),
    )
]
JOB_MODEL: Settings = {"pretrained": CHAT_MODEL, "objective": "ar", "lora": 8, "minutes": 20}
JOB_DRAFTER: Settings = {"minutes": 10}
JOB_PROMPTS = 200


def calls_entries(model: Model, twin: Model, tuning: Sequence[str], options: Settings) -> dict[str, Contestant]:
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


def calls_rows(results: Mapping[str, Answers], examples: Sequence[Example], default: str) -> dict[str, Settings]:
    """Return each entry's speed and accuracy. Their intervals over the twin's pair the answers to each request."""
    calls = task("calls")

    def measure(answers: Answers, twins: Answers) -> Settings:
        texts, twin_texts = ([calls.tidy(out.text) for out in each] for each in (answers, twins))
        cases = list(zip(examples, texts, twin_texts, strict=True))
        gains = [is_right(calls, example, text) - is_right(calls, example, other) for example, text, other in cases]
        return {
            "accuracy": accuracy(calls, examples, texts),
            "accuracy_over_twin": mean_interval(gains),
            "same_as_twin": sum(text == other for _, text, other in cases),
            "tokens_per_pass": tokens_per_pass(answers),
            "median_seconds": statistics.median(out.seconds for out in answers),
            "speedup": paired_speedup(answers, twins),
            "default_over_it": paired_speedup(results[default], answers),
        }

    return race_rows(results, measure)


def share_declined(answers: Answers) -> Settings:
    declined = sum(out.text == DECLINED for out in answers)
    return {"requests": len(answers), "share": wilson_interval(declined, len(answers))}


def bench_calls(device: str | None, count: int | None = None) -> dict[str, Any]:
    """Race on the test requests, or `count` of them. Rivals are tuned on validation requests first.

    The outside engines run the twin's merged weights, with their attention and lookup tuned. Every entry keeps the chat
    template's opening cached. The passes of the unverified entry are the drafter's, and all others are the big model's.
    """
    calls = task("calls")
    examples = calls.examples(count) if count else calls.every_example("test")
    tuning = [example.prompt for example in calls.examples(min(TUNING_PROMPTS, len(examples) // 2), "validation")]
    model = load("calls", device, dtype="int8")
    twin = load("calls-ar", device, dtype="int8")
    options: Settings = {"max_new_tokens": calls.max_new_tokens}
    ours = calls_entries(model, twin, tuning, options)
    with outside_peers(["llama_cpp", "genai"], twin, tuning[:PEER_TUNING_PROMPTS], options) as (peers, record):
        results = race({**ours, **peers}, [example.prompt for example in examples], warm_up=0, turn=TURN, **options)

    declined = {"SNIPS's test requests": share_declined(results[VERIFIED])}
    for title, part in UNSERVED.items():
        requests = spread(unserved(part), count or UNSERVED_PROMPTS)
        declined[title] = share_declined([model.generate(request) for request in requests])
    return {
        "prompts": len(examples),
        "default": VERIFIED,
        "ngram_settings": {name: getattr(ours[NGRAM].decoder, name) for name in NGRAM_GRID[0]},
        **record,
        "declined": declined,
        "rows": calls_rows(results, examples, VERIFIED),
    }


def describe_calls(report: Settings) -> str:
    notes = sentences(
        f"`calls` in int8: {report['prompts']} test requests.",
        "N-gram drafts: length {draft_length}, own matches of at least {shortest_own}.".format(
            **report["ngram_settings"]
        ),
        f'Our default is "{report["default"]}".',
        describe_peers(report),
    )
    speeds = table(
        "Decoder",
        {label: row | {"tokens_per_pass": row["tokens_per_pass"][0]} for label, row in report["rows"].items()},
        Column("Exact calls", "accuracy", ".1%"),
        Column("Points over the twin", "accuracy_over_twin", "+.1f", scale=100),
        Column("Same text as the twin", "same_as_twin"),
        Column("Tokens/pass", "tokens_per_pass", ".1f"),
        Column("Median, ms", "median_seconds", ".0f", scale=1000),
        Column("Speed over the twin", "speedup", ".2f", "x"),
        Column("Our default's speed over it", "default_over_it", ".2f", "x"),
    )
    declined = table("Requests", report["declined"], Column("Count", "requests"), Column("Declined", "share", ".1%"))
    return paragraphs(notes, speeds, declined)


def topv2_pairs() -> list[dict[str, str]]:
    """Return TOPv2's three files as one table, which `train` splits as it would a user's."""
    rows = (row for file in TOPV2 for row in csv.DictReader(file.read().decode().splitlines(), dialect="excel-tab"))
    return [{"prompt": row["en_query"], "answer": row["en_parse"]} for row in rows]


def train_job(pairs: list[dict[str, str]], folder: Path, device: str | None) -> dict[str, Any]:
    """Train the model and its drafter, or find them finished in `folder`. Return what each run records."""
    model = train(pairs, out=folder / "model", device=device, **JOB_MODEL).training
    train_drafter(folder / "model", pairs, out=folder / "drafter", device=device, **JOB_DRAFTER)
    drafter = json.loads((folder / "drafter" / DRAFTER_CONFIG).read_bytes())["training"]
    return {
        name: {"steps": run["steps"], "minutes": run["seconds"] / 60, "threads": run["hardware"]["threads"]}
        for name, run in (("model", model), ("drafter", drafter))
    }


def bench_job(device: str | None, count: int | None = None) -> dict[str, Any]:
    """Train on TOPv2, and race the result. The runs are kept in `runs/job`, so a second call only races."""
    pairs = topv2_pairs()
    training = train_job(pairs, folder := Path("runs", "job"), device)
    options: dict[str, Any] = {"prompts": count or JOB_PROMPTS, "batch_sizes": (), "memory": False, "dtype": "int8"}
    results = compare(folder / "model", pairs, drafter=folder / "drafter", **options).results
    del results["answers"]  # they quote the data set
    return results | {"test_split": "TOPv2", "training": training}


def describe_job(report: dict[str, Any]) -> str:
    runs = (
        f"The {name} trained for {run['minutes']:.0f} minutes ({run['steps']:,} steps; threads: {run['threads']})."
        for name, run in report["training"].items()
    )
    return f"{' '.join(runs)} {Comparison(report)}"
