"""The races of published chat models: a drafter on public prompts, and lookup on edits of long functions."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from dlm_helpers.common.printing import format_interval
from dlm_helpers.decoding.base import Settings
from dlm_helpers.drafter.prompts import completion_prompt, held_out_requests
from dlm_helpers.measure.lineup import Contestant
from dlm_helpers.measure.quality import continuations, repeated_share
from dlm_helpers.measure.race import race, tokens_per_second
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation
from dlm_helpers.model.loading import load
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.recipes import CHAT_MODEL

from .contest import (
    Answers,
    count_same,
    describe_peers,
    outside_peers,
    paired_speedup,
    race_rows,
    seconds_after_first_pass,
    tokens_per_pass,
)
from .peers import TRANSFORMERS
from .public_prompts import public_prompts
from .tables import Column, cells, paragraphs, sentences, table

PLAIN = "cached AR"
LOOKUP = "AR + prompt lookup"
DRAFTED = "speculative, with the drafter"
TOKEN_BY_TOKEN = "speculative, drafting token by token"
DECODERS = {PLAIN: "autoregressive", LOOKUP: "lookup", DRAFTED: "tree"}
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NEW_TOKENS = 128
TUNING_TOKENS = 48
PROMPTS = 24  # of each public set
LARGE_PROMPTS = 3
EDITS = 5
EDITED_LINES = range(55, 66)
NEW_NAME = "renamed"
SPEEDUP = Column("Speed over AR", "speedup", ".2f", "x")


def asked(request: str) -> list[dict[str, str]]:
    """Return a request as a conversation of one message."""
    return [{"role": "user", "content": request}]


def tuning_prompts(model: Model) -> list[Any]:
    """Return three prompts of our own, one like each public set's."""
    requests = held_out_requests()
    ((source, _),) = continuations(stdlib_corpus().test, model.tokenizer, 1)
    return [asked(text) for text in (requests["chat"][0], completion_prompt(source), requests["code"][0])]


def public_requests(count: int) -> tuple[list[str], list[Any]]:
    """Return each prompt's set, and the prompts: `count` of each set, with the sets taking turns."""
    sets = public_prompts(count)
    kinds = [kind for _ in range(min(map(len, sets.values()))) for kind in sets]
    return kinds, [asked(text) for turn in zip(*sets.values(), strict=False) for text in turn]


def by_kind(answers: Answers, kinds: Sequence[str]) -> dict[str, Answers]:
    """Group the answers by the set that each prompt came from."""
    return {kind: [out for out, its in zip(answers, kinds, strict=True) if its == kind] for kind in kinds}


def summary(results: Mapping[str, Answers], kinds: Sequence[str], greedy: bool) -> Settings:
    """Return a race's rows, with each set measured apart, and the share of repeats in the baseline's text."""

    def measure(answers: Answers, plain: Answers) -> Settings:
        groups = by_kind(answers, kinds)
        found: Settings = {
            "by_kind": {kind: tokens_per_pass(group) for kind, group in ({"all": answers} | groups).items()},
            "rates": {kind: tokens_per_second(group) for kind, group in groups.items()},
        }
        return found | ({"same_as_ar": count_same(answers, plain)} if greedy else {})

    return {
        "rows": race_rows(results, measure),
        "repeated": fmean(repeated_share(out.tokens) for out in results[PLAIN]),
    }


def lead_over_lookup(results: Mapping[str, Answers], kinds: Sequence[str]) -> Settings:
    """Return the drafter's speed over lookup's, on each set and on all. Both write the same text, so times compare."""
    drafted, lookup = ({"all": results[label]} | by_kind(results[label], kinds) for label in (DRAFTED, LOOKUP))
    return {"prompts": len(kinds), "by_kind": {kind: paired_speedup(drafted[kind], lookup[kind]) for kind in drafted}}


def public_race(model: Model, count: int, peer_names: Sequence[str]) -> Settings:
    """Race on `count` prompts of each set, greedily and then sampling, since greedy text that loops is easy to draft.

    `transformers` is slow, so it races only greedily, in fp32. llama.cpp's attention and lookup length are tuned on
    three other prompts, and one length serves every set. With lookup, `llama-cpp-python` computes logits for the whole
    prompt, which slows it. It and we both keep the chat template's opening cached.

    The drafter also races token by token, as a control, if it has learned to go on from its own drafts.
    """
    kinds, prompts = public_requests(count)
    tuning = tuning_prompts(model)
    ours = {label: Contestant.of(model, decoder) for label, decoder in DECODERS.items()}
    if model.drafter and model.drafter.config.pointer:
        ours[TOKEN_BY_TOKEN] = ours[DRAFTED].with_settings(block_size=1)
    with outside_peers(peer_names, model, tuning, {"max_new_tokens": TUNING_TOKENS}) as (peers, record):
        entries: dict[str, Any] = {**ours, **peers}
        race(entries, tuning[:1], warm_up=0, max_new_tokens=8)  # to warm up
        greedy = race(entries, prompts, warm_up=0, max_new_tokens=NEW_TOKENS, temperature=0.0)
        entries.pop(TRANSFORMERS, None)
        sampled = race(entries, prompts, warm_up=0, max_new_tokens=NEW_TOKENS, temperature=0.7)
    return {
        "model": model.recipe.pretrained,
        "dtype": "int8",
        "prompts": len(prompts),
        "max_new_tokens": NEW_TOKENS,
        **record,
        "greedy": summary(greedy, kinds, greedy=True),
        "sampled": summary(sampled, kinds, greedy=False),
        "over_lookup": lead_over_lookup(greedy, kinds),
    }


def bench_pretrained(device: str | None, count: int = PROMPTS) -> Settings:
    return public_race(load(CHAT_MODEL, device, dtype="int8"), count, ["transformers", "llama_cpp"])


def bench_pretrained_large(device: str | None, count: int = LARGE_PROMPTS) -> Settings:
    """Race the large model on few prompts, since the usual number would take hours on two cores.

    `transformers` is left out: in fp32 it needs 7 GB more, and is far slower than any other entry.
    """
    return public_race(load(LARGE_MODEL, device, dtype="int8"), count, ["llama_cpp"])


def bench_large_lead(device: str | None, count: int = PROMPTS) -> Settings:
    """Race only the large model's drafter and lookup, greedily, on enough prompts to tell which is faster."""
    model = load(LARGE_MODEL, device, dtype="int8")
    kinds, prompts = public_requests(count)
    entries = {label: Contestant.of(model, DECODERS[label]) for label in (LOOKUP, DRAFTED)}
    race(entries, tuning_prompts(model)[:1], warm_up=0, max_new_tokens=8)  # to warm up
    results = race(entries, prompts, warm_up=0, max_new_tokens=NEW_TOKENS, temperature=0.0)
    return {
        "model": LARGE_MODEL,
        "rows": race_rows(results, lambda answers, lookup: {"same": count_same(answers, lookup)}),
        "over_lookup": lead_over_lookup(results, kinds),
    }


def drafting_cells(row: Settings) -> dict[str, str]:
    return {
        **cells(row, SPEEDUP, Column("Tokens/s", "tokens_per_second", ".1f")),
        "Tokens/pass": format_interval(row["by_kind"]["all"], ".2f"),
        **{f"On {kind}": f"{row['by_kind'][kind][0]:.2f}, {rate:.0f}/s" for kind, rate in row["rates"].items()},
        **cells(row, Column("Same text as AR", "same_as_ar")),
    }


def describe_summary(title: str, found: Settings) -> str:
    rows = found["rows"]
    leads = [
        f"{geometric_mean(rows[DRAFTED]['rates'][kind] / rate for kind, rate in row['rates'].items()):.2f}x {label}"
        for label, row in rows.items()
        if label != DRAFTED
    ]
    return paragraphs(
        f"{title}, where {found['repeated']:.0%} of an answer's 4-grams are repeats:",
        table("Decoder", {label: drafting_cells(row) for label, row in rows.items()}),
        f"The drafter's speed, as a geometric mean over the sets: {'; '.join(leads)}.",
    )


def describe_lead(lead: Settings) -> str:
    speeds = {kind: format_interval(each, ".2f", "x") for kind, each in lead["by_kind"].items()}
    overall = speeds.pop("all")
    listed = "; ".join(f"{speed} on {kind}" for kind, speed in speeds.items())
    return f"On {lead['prompts']} prompts, the drafter's greedy speed over lookup's is {overall}: {listed}."


def describe_large_lead(report: Settings) -> str:
    drafted, lookup = report["rows"][DRAFTED], report["rows"][LOOKUP]
    return (
        f"{describe_lead(report['over_lookup'])} A pass yields {drafted['tokens_per_pass']:.1f} tokens with the "
        f"drafter, and {lookup['tokens_per_pass']:.1f} with lookup. "
        f"The two write the same text for {drafted['same']} of the prompts."
    )


def describe_pretrained(report: Settings) -> str:
    title = "`{model}` in {dtype}: {prompts} held-out prompts, up to {max_new_tokens} tokens.".format(**report)
    texts = [
        sentences(title, describe_peers(report)),
        describe_summary("Greedy", report["greedy"]),
        describe_summary("At temperature 0.7", report["sampled"]),
    ]
    if alone := report.get("alone"):  # only in results that earlier releases stored
        listed = ", ".join(f"{format_interval(each, '.2f')} on {kind}" for kind, each in alone["by_kind"].items())
        mean = geometric_mean(each[0] for each in alone["by_kind"].values())
        texts.append(
            f"The drafter's greedy tokens a pass on {alone['prompts']} prompts of each set: {listed}. "
            f"Their geometric mean is {mean:.2f}."
        )
    if lead := report.get("over_lookup"):
        texts.append(describe_lead(lead))
    return paragraphs(*texts)


class Edit(NamedTuple):
    """Holds a function's source, and the variable to rename in it."""

    source: str
    name: str

    @property
    def prompt(self) -> str:
        code = f"```python\n{self.source}\n```"
        return f"{code}\nRewrite the whole function with the variable `{self.name}` renamed to `{NEW_NAME}`."


def edits(files: Sequence[str]) -> Iterator[Edit]:
    """Yield the top-level functions of about 60 lines, each with the variable that it assigns and uses most."""
    for text in files:
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and (node.end_lineno or 0) - node.lineno + 1 in EDITED_LINES:
                names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
                own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
                for name, _ in Counter(each.id for each in names if each.id in own).most_common(1):
                    yield Edit(ast.get_source_segment(text, node) or "", name)


def rate_after_first_pass(answers: Answers) -> float:
    """Return the tokens a second, once the prompt has been read."""
    return sum(len(out.tokens) - out.drafts[0].settled for out in answers) / seconds_after_first_pass(answers)


def bench_editing(device: str | None, count: int = EDITS) -> Settings:
    """Race to rename a variable in the standard library's functions, with and without the old one as `prediction`."""
    model = load(LARGE_MODEL, device, dtype="int8")
    chosen = list(edits(stdlib_corpus().test))[:count]

    def answer(edit: Edit, decoder: str, predicted: bool = False, **options: Any) -> Generation:
        budget = len(model.tokenizer.encode(edit.source)) + 40
        return model.generate(edit.prompt, budget, decoder=decoder, prediction=edit.source if predicted else None)

    def measure(answers: Answers, plain: Answers) -> Settings:
        later_speedup = rate_after_first_pass(answers) / rate_after_first_pass(plain)
        return {"same": count_same(answers, plain), "later_speedup": later_speedup}

    entries = {
        PLAIN: partial(answer, decoder="autoregressive"),
        "lookup": partial(answer, decoder="lookup"),
        "lookup, with the prediction": partial(answer, decoder="lookup", predicted=True),
    }
    model.generate("Hello", 4, decoder="lookup")  # to warm up
    results = race(entries, chosen, warm_up=0)
    wanted = [re.sub(rf"\b{edit.name}\b", NEW_NAME, edit.source) for edit in chosen]
    return {
        "model": LARGE_MODEL,
        "functions": len(chosen),
        "tokens": sum(len(out.tokens) for out in results[PLAIN]),
        "rows": race_rows(results, measure),
        "renamed": sum(NEW_NAME in out.text for out in results[PLAIN]),
        "exact": sum(text in out.text for text, out in zip(wanted, results[PLAIN], strict=True)),
    }


def describe_editing(report: Settings) -> str:
    title = (
        "`{model}` in int8: {functions} functions, and {tokens:,} tokens of answers. "
        "The new name is in {renamed} answers, and {exact} are the exact rename."
    )
    speeds = table(
        "Decoder",
        report["rows"],
        SPEEDUP,
        Column("After the prompt's pass", "later_speedup", ".2f", "x"),
        Column("Tokens/pass", "tokens_per_pass", ".1f"),
        Column("Same text as AR", "same"),
    )
    return paragraphs(title.format(**report), speeds)
