"""Renaming a variable in a long function, with the old function as the `prediction`."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from dlm_helpers.common.printing import format_interval, markdown_table
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.race import race, speed_table
from dlm_helpers.model.generation import Generation
from dlm_helpers.model.loading import load
from dlm_helpers.text import stdlib_corpus

from .drafting import LARGE_MODEL

LINES = range(55, 66)
NEW_NAME = "renamed"


class Edit(NamedTuple):
    source: str
    name: str

    @property
    def prompt(self) -> str:
        code = f"```python\n{self.source}\n```"
        return f"{code}\nRewrite the whole function with the variable `{self.name}` renamed to `{NEW_NAME}`."


def edits() -> Iterator[Edit]:
    """Of the standard library's functions of about 60 lines, each with the variable that it uses most."""
    for text in stdlib_corpus().test:
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and (node.end_lineno or 0) - node.lineno + 1 in LINES:
                names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
                own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
                for name, _ in Counter(each.id for each in names if each.id in own).most_common(1):
                    yield Edit(ast.get_source_segment(text, node) or "", name)


def after_first_pass(outputs: list[Generation]) -> float:
    """Tokens a second, once the prompt is read."""
    tokens = sum(len(out.tokens) - out.drafts[0].settled for out in outputs)
    return tokens / sum(out.seconds - out.drafts[0].seconds for out in outputs)


def bench_editing(device: str | None, count: int | None = None) -> dict[str, Any]:
    model = load(LARGE_MODEL, device, dtype="int8")
    chosen = list(edits())[: count or 5]

    def answer(edit: Edit, decoder: str, predicted: bool = False, **options: Any) -> Generation:
        budget = len(model.tokenizer.encode(edit.source)) + 40
        return model.generate(edit.prompt, budget, decoder=decoder, prediction=edit.source if predicted else None)

    entries = {
        "cached AR": partial(answer, decoder="autoregressive"),
        "lookup": partial(answer, decoder="lookup"),
        "lookup, with the prediction": partial(answer, decoder="lookup", predicted=True),
    }
    model.generate("Hello", 4, decoder="lookup")
    results = race(entries, chosen, warm_up=0)
    plain = results["cached AR"]
    rows = speed_table(results, "cached AR")
    for label, outputs in results.items():
        rows[label]["same"] = sum(out.tokens == own.tokens for out, own in zip(outputs, plain, strict=True))
        rows[label]["later_speedup"] = after_first_pass(outputs) / after_first_pass(plain)
    wanted = [re.sub(rf"\b{edit.name}\b", NEW_NAME, edit.source) for edit in chosen]
    report = {
        "model": LARGE_MODEL,
        "functions": len(chosen),
        "tokens": sum(len(out.tokens) for out in plain),
        "rows": rows,
    }
    report["renamed"] = sum(NEW_NAME in out.text for out in plain)
    return report | {"exact": sum(text in out.text for text, out in zip(wanted, plain, strict=True))}


def describe_editing(report: Settings) -> str:
    rows = [
        {
            "Decoder": label,
            "Speed over AR": format_interval(row["speedup"], ".2f", "x"),
            "After the prompt's pass": f"{row['later_speedup']:.2f}x",
            "Tokens/pass": f"{row['tokens_per_pass']:.1f}",
            "Same text as AR": str(row["same"]),
        }
        for label, row in report["rows"].items()
    ]
    return (
        f"`{report['model']}` in int8: {report['functions']} functions, and {report['tokens']:,} tokens of answers. "
        f"The new name is in {report['renamed']} answers, and {report['exact']} are the exact rename."
        f"\n\n{markdown_table(rows)}"
    )
