"""Rewrite the generated parts of the documents, from the result files and the checkpoints."""

import json
import math
import os
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from dlm_helpers.bench.calls import NGRAM_TREE, VERIFIED
from dlm_helpers.bench.drafting import DRAFTED, LOOKUP, PLAIN
from dlm_helpers.bench.llama_cpp import QUANTIZATIONS
from dlm_helpers.bench.parts import describe_part
from dlm_helpers.bench.races import RACES
from dlm_helpers.bench.results import machine_name, read_results, stored_results
from dlm_helpers.bench.rivals import rivals_table

from dlm_helpers.common.printing import describe_hardware, format_interval, markdown_table
from dlm_helpers.common.shipped import CHECKPOINTS, DRAFTERS, FIGURES, ROOT
from dlm_helpers.measure.lineup import DIFFUSION, LABELS, NGRAM, OVERLAPPED, OWN_AR, SPECULATIVE, TWIN
from dlm_helpers.training.checkpoint import CONFIG, expected_shapes, read_config, total_positions

PUBLISHED = "bench-intel-xeon-processor-2-60ghz-2-threads"  # what the documents show, unless they name another
OTHER_CPU = "bench-amd-epyc-2-threads"
GPU = "bench-nvidia-h100-80gb-hbm3"
OWN_PARTS = (
    "calls",
    "job",
    "pretrained",
    "pretrained_large",
    "int8",
    "schemas",
    "editing",
    "limits",
)  # from any machine
OWN_FILES = {name: name for name in OWN_PARTS}
OWN_FILES["shakespeare"] = "training"


def headline(parts: dict[str, Any]) -> str:
    def cell(part: str, decoder: str) -> str:
        rows = [mode["rows"][decoder] for mode in parts[part]["modes"].values() if decoder in mode["rows"]]
        if not rows:
            return ""
        eager = rows[0]
        speeds = " / ".join(f"{row['speedup'][0]:.1f}x" for row in rows)
        quality = f"{eager['accuracy'][0]:.1%}" if "accuracy" in eager else f"{eager['judge_bits_per_byte'][0]:.2f}"
        return quality if decoder == TWIN else f"{speeds}, {quality}"

    titles = {name: f"`{name}`" for name in RACES}
    return markdown_table(
        [
            {
                "Task": title,
                **{decoder: cell(part, decoder) for decoder in (TWIN, NGRAM, SPECULATIVE, OVERLAPPED, DIFFUSION)},
            }
            for part, title in (titles | {"python": "Open text"}).items()
            if part in parts
        ]
    )


def chat_row(size: str, part: str) -> dict[str, str]:
    """Median speeds, in case a round stalled. llama.cpp has its lookup where that is faster."""
    report = read_results(FIGURES / f"{part}.json")["parts"][part]
    races = report["greedy"]["rows"], report["sampled"]["rows"]
    rates = {label: geometric_mean(rows[label]["speedup"][0] for rows in races) for label in races[1]}
    leads = lead_row(f"SmolLM2-{size}, drafted", rates[DRAFTED], rates[PLAIN], rates[LOOKUP], rates)
    return leads | {"Answers": "as our int8 AR"}


def calls_row() -> dict[str, str]:
    rows = read_results(FIGURES / "calls.json")["parts"]["calls"]["rows"]
    rates = {label: row["speedup"][0] for label, row in rows.items()}
    right = f"as our int8 AR: {rows[VERIFIED]['accuracy'][0]:.0%} right"
    return lead_row("`calls`", rates[VERIFIED], rates[TWIN], max(rates[NGRAM], rates[NGRAM_TREE]), rates) | {
        "Answers": right
    }


def job_row() -> dict[str, str]:
    rows = read_results(FIGURES / "job.json")["parts"]["job"]["rows"]
    ours = rows[LABELS["tree"]]
    copying = max(row["speedup"][0] for label, row in rows.items() if row["rival"] and label != OWN_AR)
    leads = lead_row("TOPv2, by the recipe above", ours["speedup"][0], rows[OWN_AR]["speedup"][0], copying, {})
    return leads | {"Answers": f"as our int8 AR: {ours['accuracy'][0]:.0%} right"}


def lead_row(model: str, ours: float, plain: float, lookup: float, rates: dict[str, float]) -> dict[str, str]:
    rivals = {"AR": plain, "AR with copying": lookup}
    for kind in QUANTIZATIONS:
        rivals[f"llama.cpp {kind}"] = max((rate for label, rate in rates.items() if kind in label), default=0)
    return {"Speed over": model} | {name: f"{ours / rate:.1f}x" if rate else "not run" for name, rate in rivals.items()}


def real_models() -> str:
    return markdown_table(
        [calls_row(), job_row(), chat_row("1.7B", "pretrained_large"), chat_row("135M", "pretrained")]
    )


def graphed_rates(parts: dict[str, Any]) -> str:
    def row(name: str) -> dict[str, str]:
        rates = {
            label: f"{each['tokens_per_second']:,.0f}"
            for label, each in parts[name]["modes"]["compiled"]["rows"].items()
        }
        return {"Tokens a second": f"`{name}`", "Prompts": str(parts[name]["prompts"])} | rates

    return markdown_table([row(name) for name in RACES])


def against_rivals(parts: dict[str, Any], count: int | None = None) -> str:
    return markdown_table([{"Against": rival, **cells} for rival, cells in rivals_table(parts).items()][:count])


def notebook_numbers(name: str) -> Any:
    return json.loads((FIGURES / f"{name}.json").read_bytes())["numbers"]


def effort_table() -> str:
    return markdown_table(
        [
            {
                "Task": f"`{task}`",
                "Effort": level,
                "Correct": format_interval(point["correct"], ".0%"),
                "Passes": f"{point['passes'][0]:.1f}",
                "Milliseconds": f"{point['milliseconds'][0]:.0f}",
            }
            for task, points in notebook_numbers("09_effort").items()
            for level, point in points.items()
        ]
    )


def repair_table() -> str:
    return markdown_table(
        [
            {"Wrong cells": count, "Grids": str(row["grids"]), "Right afterwards": format_interval(row["right"], ".1%")}
            for count, row in notebook_numbers("08_edits")["repairs"].items()
        ]
    )


def pressure_table() -> str:
    return markdown_table(
        [
            {"Decoder": name, **{f"After {n} pushes": format_interval(curve[n], ".1%") for n in (0, 3, 5)}}
            for name, curve in notebook_numbers("11_pressure")["right"].items()
        ]
    )


def lengths_table() -> str:
    return markdown_table(
        [
            {"Decoder": name, **{kind.capitalize(): format_interval(right, ".0%") for kind, right in scores.items()}}
            for name, scores in notebook_numbers("11_lengths").items()
        ]
    )


def model_card(name: str) -> dict[str, str]:
    """From its files alone, so that adapters need no download."""
    config = read_config(CHECKPOINTS / name / CONFIG)
    training = config.training
    return {
        "Name": f"`{name}`",
        "Objective": config.recipe.objective,
        "Trained parameters": f"{sum(map(math.prod, expected_shapes(config).values())):,}",
        "Data": training["data"]["source"],
        "Steps": f"{training['steps']:,}",
        "Compute (million positions)": f"{total_positions(training) / 1e6:.1f}",
        "Trained on": training["hardware"]["device"],
        "Minutes": f"{training['seconds'] / 60:.0f}",
        "Validation bits/byte": f"{min(point['bits_per_byte'] for point in training['curve']):.4f}",
    }


def drafter_card(folder: Path) -> dict[str, str]:
    stored = json.loads((folder / "drafter.json").read_bytes())
    recipe = stored["recipe"]
    training = stored["training"]
    return {
        "Name": f"`{folder.name}`",
        "Layers, width, block": "{layers}, {width}, {block_size}".format(**recipe),
        "Answers": f"{training['prompts']:,}",
        "Predictions": f"{training['predictions']:,}",
        "Steps": f"{recipe['steps']:,}",
        "Trained on": training["hardware"]["device"],
        "Minutes, data + training": f"{training['seconds_for_lessons'] / 60:.0f} + {training['seconds'] / 60:.0f}",
    }


def on_each_machine(part: str) -> str:
    found = {machine: each["parts"][part] for machine, each in stored_results().items() if part in each["parts"]}
    return "\n\n".join(f"**{machine}**\n\n{describe_part(part, report)}" for machine, report in found.items())


def from_own_file(name: str, part: str) -> str:
    results = read_results(FIGURES / f"{name}.json")
    return f"**{machine_name(results['hardware'])}**\n\n{describe_part(part, results['parts'][part])}"


def sections() -> dict[str, str]:
    bench = read_results(FIGURES / f"{PUBLISHED}.json")
    other = read_results(FIGURES / f"{OTHER_CPU}.json")
    gpu = read_results(FIGURES / f"{GPU}.json")
    parts = bench["parts"] | read_results(FIGURES / "objectives.json")["parts"]
    described = {name: describe_part(name, part) for name, part in parts.items()}
    described |= {name: on_each_machine(name) for name in ("costs", "corpus")}
    described |= {part: from_own_file(name, part) for name, part in OWN_FILES.items()}
    return described | {
        "hardware": f"Measured on: {describe_hardware(bench['hardware'])}.",
        "int8_without_vnni": from_own_file("int8-without-vnni", "int8"),
        "real_models": real_models(),
        "headline": headline(bench["parts"]),
        "other_hardware": f"Measured on: {describe_hardware(other['hardware'])}.",
        "other_headline": headline(other["parts"]),
        "rivals": against_rivals(bench["parts"]),
        "gpu_hardware": f"Measured on: {describe_hardware(gpu['hardware'])}.",
        "gpu_headline": headline(gpu["parts"]),
        "gpu_rates": graphed_rates(gpu["parts"]),
        "gpu_rivals": against_rivals(gpu["parts"], 4),
        "gpu_scaling": describe_part("scaling", gpu["parts"]["scaling"]),
        "effort": effort_table(),
        "pressure": pressure_table(),
        "lengths": lengths_table(),
        "repair": repair_table(),
        "drafter": markdown_table([drafter_card(folder) for folder in sorted(DRAFTERS.iterdir())]),
        "checkpoints": markdown_table([model_card(name) for name in sorted(os.listdir(CHECKPOINTS))]),
    }


def updated_documents() -> dict[Path, str]:
    """Each document, with fresh text between every `<!-- name -->` and the next `<!-- end -->`."""
    texts = sections()
    marked = re.compile(r"<!-- (\w+) -->.*?<!-- end -->", re.S)
    return {
        path: marked.sub(
            lambda match: f"<!-- {match[1]} -->\n\n{texts[match[1]]}\n\n<!-- end -->", path.read_text(encoding="utf-8")
        )
        for path in (ROOT / "README.md", FIGURES / "README.md", ROOT / "data" / "README.md")
    }


if __name__ == "__main__":
    for path, text in updated_documents().items():
        path.write_text(text, encoding="utf-8")
