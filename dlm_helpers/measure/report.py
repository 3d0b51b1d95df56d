"""The report of a comparison: as text, and as a spreadsheet of its answers."""

import codecs
import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.files import replacing
from ..common.printing import describe_hardware, escape_markdown, format_interval, markdown_table
from .verdict import Measured

COLUMNS = ("decoder", "prompt", "expected", "answer", "score", "chrf", "passes", "seconds")


def quality_cells(row: Measured) -> dict[str, str]:
    cells = {}
    if "bits_per_byte" in row:
        form = ".3f" if row["bits_per_byte"][0] >= 0.01 else ".1e"
        cells["Held-out bits/byte"] = ("≤ " if row["bound"] else "") + format_interval(row["bits_per_byte"], form)
    for measure, heading, form in (("accuracy", "Correct", ".0%"), ("score", "Score", ".3g"), ("chrf", "chrF", ".1f")):
        if measure in row:
            cells[heading] = format_interval(row[measure], form)
    if row.get("megabytes"):
        cells["Peak MB"] = f"{row['megabytes']:.0f}"
    return cells


def baseline_cells(baseline: dict[str, float], measures: Sequence[str]) -> dict[str, str]:
    score = {"Correct": f"{baseline['score']:.0%}"} if "accuracy" in measures else {"Score": f"{baseline['score']:.3g}"}
    return score | {"chrF": f"{baseline['chrf']:.1f}"}


def speed_cells(row: Measured) -> dict[str, str]:
    cells = {"Median, ms": f"{1000 * row['median_seconds']:.1f}", "95th percentile": f"{1000 * row['p95_seconds']:.1f}"}
    if "speedup" in row:
        cells["Speed"] = format_interval(row["speedup"], ".2f", "x")
        cells["Bytes/s"] = f"{row['bytes_per_second']:,.0f}"
        cells["Tokens/pass"] = f"{row['tokens_per_pass']:.1f}"
        cells["Tokens/s, batch 1"] = f"{row['tokens_per_second']:,.0f}"
    cells |= {f"Batch {size}": f"{rate:,.0f}" for size, rate in row["by_batch"].items()}
    return cells | {
        "Tuned to": escape_markdown(", ".join(f"{name} {value}" for name, value in row["settings"].items()))
    }


def notes_on(results: dict[str, Any]) -> Iterator[str]:
    how = f"at temperature {results['temperature']:g}" if results["temperature"] else "greedy"
    judged = f", judged by {results['judged_by']}" if results["measures"] else ""
    yield f"{results['prompts']} test prompts from {escape_markdown(results['test_split'])}, {how}{judged}."
    if results["several_references"]:
        yield f"{results['several_references']} of them have several references."
    yield "Speed is the ratio of bytes a second over all prompts, with its 95% interval."
    yield f"{'Compiled' if results['compiled'] else 'Eager'}, on {describe_hardware(results['hardware'])}."
    if results["left_out"]:
        yield (
            "Left out: "
            + "; ".join(f"{escape_markdown(reason)}: {n:,}" for reason, n in results["left_out"].items())
            + "."
        )
    for label, row in results["rows"].items():
        if row["empty"]:
            yield f"{row['empty']} answers of {escape_markdown(label)} are empty."
    if results["tuning_prompts"]:
        yield f"Decoders were tuned on the same {results['tuning_prompts']} validation prompts."
    if not all(results["trained_on_it"]):
        yield "This is not the data that the models were trained with, which may have included these test cases."
    if len(positions := results["positions"]) == 2 and all(positions):
        yield f"The twin had {positions[1] / positions[0]:.2f} times the model's training compute."


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[:width]}..."


def as_cell(value: Any) -> Any:
    """Return a value for a spreadsheet. Text that would run as a formula gets a leading apostrophe."""
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]", value):
        return f"'{value}"
    return value


def require_replaceable(path: Path) -> None:
    """Raise if the path holds anything but an earlier file of predictions."""
    opening = codecs.BOM_UTF8 + ",".join(f'"{name}"' for name in COLUMNS).encode() + b"\r\n"
    if path.exists():
        with path.open("rb") as file:
            if file.readline(1000) != opening:
                raise FileExistsError(f"{path} is not a file of predictions that this package wrote; choose another")


@dataclass(frozen=True)
class Comparison:
    """Shows the report when it is printed or displayed. `results` is plain JSON, and `predictions` has every answer."""

    results: dict[str, Any]
    predictions: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def verdict(self) -> str:
        return str(self.results["verdict"])

    def __str__(self) -> str:
        results = self.results
        rows = results["rows"].items()
        by_quality = [{"Decoder": escape_markdown(label), **quality_cells(row)} for label, row in rows]
        by_quality += [
            {"Decoder": f"({name})", **baseline_cells(baseline, results["measures"])}
            for name, baseline in results.get("baselines", {}).items()
        ]
        by_speed = [{"Decoder": escape_markdown(label), **speed_cells(row)} for label, row in rows]
        verdict = re.sub(r"[<$*`\[]", r"\\\g<0>", self.verdict)  # it may quote a user's label
        parts = [" ".join(notes_on(results)), markdown_table(by_quality), markdown_table(by_speed)]
        if answers := results.get("answers"):
            shown = [
                {name.capitalize(): escape_markdown(shorten(text, 160)) for name, text in each.items()}
                for each in answers
            ]
            parts.append(markdown_table(shown))
        return "\n\n".join([*parts, f"**Verdict.** {verdict}"])

    _repr_markdown_ = __str__

    def _ipython_display_(self) -> None:
        from ..display.plots import present

        present(self)

    def save_predictions(self, path: str | os.PathLike[str]) -> None:
        """Write every answer as CSV, in UTF-8 with the byte-order mark that spreadsheets look for."""
        require_replaceable(path := Path(path).expanduser())
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as written, written.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(COLUMNS)
            writer.writerows([as_cell(each[name]) for name in COLUMNS] for each in self.predictions)
