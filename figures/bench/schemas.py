"""JSON Schemas from real projects: how many are accepted, whether answers are valid, and what they cost."""

import json
import re
import statistics
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dlm_helpers.common.printing import format_interval
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.intervals import wilson_interval
from dlm_helpers.measure.race import race
from dlm_helpers.model import Model
from dlm_helpers.model.constraints import Constraints
from dlm_helpers.model.loading import load
from dlm_helpers.model.request import Request
from dlm_helpers.text.grammars import Matcher
from dlm_helpers.training.recipes import CHAT_MODEL

from .contest import Answers, race_rows, seconds_after_first_pass
from .public_prompts import spread
from .tables import Column, paragraphs, table

SCHEMAS = 500
RACED = 15
LONGEST_RACED = 700  # characters, since the schema is in the prompt
LONGEST_WALK = 400
CLOSING = ('"', "]", "}", ",")


def is_valid(schema: Any, text: str) -> bool:
    import jsonschema

    draft = jsonschema.validators.validator_for(schema)
    return bool(draft(schema).is_valid(json.loads(text)))


def random_answer(model: Model, grammar: Matcher, generator: torch.Generator) -> str | None:
    """Walk at random through the grammar, leaning towards closing what is open. Return None if it does not end."""
    tokenizer = model.tokenizer
    weights = torch.full((tokenizer.spelled_ids,), 1e-4, dtype=torch.float64)
    weights[[tokenizer.end_id, *(tokenizer.encode(text)[0] for text in CLOSING)]] = 1
    tokens: list[int] = []
    while len(tokens) < LONGEST_WALK and (allowed := grammar.allowed(tokens)) is not None:
        ids = allowed.nonzero()[:, 0]
        totals = weights[ids].cumsum(0)
        token = int(ids[torch.searchsorted(totals, torch.rand((), generator=generator) * totals[-1])])
        if token == tokenizer.end_id:
            return tokenizer.decode(tokens)
        tokens.append(token)
    return None


def cause_of(error: ValueError) -> str:
    """Return the keyword or the fault that a refusal names, to count refusals by."""
    words = re.search(
        r"oneOf|Unimplemented keys: .\W(\w+)|patternProperties|regex|maxProperties|too complex|Unsatisfiable|\$ref",
        str(error),
    )
    return (words[1] or words[0]) if words else "other"


def coverage(model: Model, schemas: list[Any]) -> tuple[Settings, list[Any]]:
    """Prepare each schema and check a random answer to it. Return the counts and times, and the accepted schemas."""
    began = time.perf_counter()
    forms = Constraints(model.tokenizer)
    forms.grammar(Request(schema={}))
    engine_seconds = time.perf_counter() - began

    accepted = []
    seconds = []
    valid = []
    causes = Counter[str]()
    generator = torch.Generator().manual_seed(0)
    for schema in schemas:
        began = time.perf_counter()
        try:
            grammar = forms.grammar(Request(schema=schema))
            seconds.append(time.perf_counter() - began)
            answer = random_answer(model, grammar.fresh(), generator)
        except ValueError as error:
            causes[cause_of(error)] += 1
            continue
        accepted.append(schema)
        if answer is not None:
            valid.append(is_valid(schema, answer))
    found: Settings = {"schemas": len(schemas), "accepted": len(accepted), "refused": dict(causes.most_common())}
    found |= {"finished": len(valid), "valid": sum(valid), "engine_seconds": engine_seconds}
    return found | {"median_seconds": statistics.median(seconds), "longest_seconds": max(seconds)}, accepted


def cost(model: Model, schemas: list[Any]) -> dict[str, Settings]:
    """Race each decoder held to a schema against the same decoder writing freely, from the same prompt.

    The two texts differ, and forced tokens need no pass, so the time of a pass is measured too. Under a tree of drafts
    a schema can be slower, if the free answers happen to be easier to draft.
    """

    def answer(schema: Any, decoder: str, held: bool, **options: Any) -> Any:
        prompt = f"Write an example that fits this JSON Schema. Reply with JSON only.\n{json.dumps(schema)}"
        return model.generate(prompt, decoder=decoder, schema=schema if held else None, **options)

    def measure(answers: Answers, free: Answers) -> Settings:
        pairs = [] if answers is free else zip(schemas, answers, strict=True)
        valid = [is_valid(schema, out.text) for schema, out in pairs if not out.cut_short]
        pass_seconds = seconds_after_first_pass(answers) / sum(out.passes - 1 for out in answers)
        return {"pass_seconds": pass_seconds, "finished": len(valid), "valid": sum(valid)}

    rows: Settings = {}
    for decoder in ("autoregressive", "tree"):
        entries = {
            f"{decoder}, free": partial(answer, decoder=decoder, held=False),
            f"{decoder}, schema": partial(answer, decoder=decoder, held=True),
        }
        with warnings.catch_warnings(action="ignore"):  # those that are cut short are counted
            rows |= race_rows(race(entries, schemas, warm_up=1, max_new_tokens=64), measure)
    return rows


def bench_schemas(device: str | None, count: int = SCHEMAS, schemas: Path | None = None) -> dict[str, Any]:
    """Measure `count` of the files under the folder `schemas`, and race on a few short ones."""
    if not schemas or not (paths := sorted(schemas.rglob("*.json"))):
        raise ValueError("give --schemas a folder of JSON Schemas, such as the data folder of JSONSchemaBench")
    model = load(CHAT_MODEL, device, dtype="int8")
    report, accepted = coverage(model, [json.loads(path.read_bytes()) for path in spread(paths, count)])
    raced = spread([schema for schema in accepted if len(json.dumps(schema)) <= LONGEST_RACED], RACED)
    return report | {"model": CHAT_MODEL, "raced": len(raced), "rows": cost(model, raced) if raced else {}}


def describe_schemas(report: Settings) -> str:
    share = format_interval(wilson_interval(report["accepted"], report["schemas"]), ".1%")
    refused = ", ".join(f"`{cause}` {count}" for cause, count in report["refused"].items()) or "none"
    text = (
        f"Of {report['schemas']} schemas, {share} were accepted. Refused, by cause: {refused}. "
        f"Preparing one took {1000 * report['median_seconds']:.0f} ms at the median, and "
        f"{report['longest_seconds']:.2f} s at most, after {report['engine_seconds']:.2f} s for the vocabulary. "
        f"Of {report['finished']} random answers that finished, {report['valid']} were valid. "
        f"`{report['model']}` in int8, on {report['raced']} short schemas:"
    )
    rows = {
        label: row | {"valid": f"{row['valid']} of {row['finished']}" if row["finished"] else ""}
        for label, row in report["rows"].items()
    }
    speeds = table(
        "Decoder",
        rows,
        Column("Speed over free", "speedup", ".2f", "x"),
        Column("Tokens/pass", "tokens_per_pass", ".2f"),
        Column("A later pass, ms", "pass_seconds", ".1f", scale=1000),
        Column("Valid, of those finished", "valid"),
    )
    return paragraphs(text, speeds)
