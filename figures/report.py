"""Rewrite the generated parts of the documents, from the result files and the checkpoints.

A section, or a row of the front page's table, is left out if its result file is absent.
"""

import json
import math
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from dlm_helpers.bench.drafting import DRAFTED, LOOKUP, PLAIN
from dlm_helpers.bench.llama_cpp import QUANTIZATIONS
from dlm_helpers.bench.parts import describe_part
from dlm_helpers.bench.races import RACES, rivals_table
from dlm_helpers.bench.results import Results, machine_name, read_results, stored_results
from dlm_helpers.bench.tables import Column, paragraphs, table

from dlm_helpers.common.printing import describe_hardware, format_interval, markdown_table
from dlm_helpers.common.shipped import CHECKPOINTS, DRAFTERS, FIGURES, ROOT
from dlm_helpers.measure.lineup import DIFFUSION, LABELS, NGRAM, OVERLAPPED, OWN_AR, SPECULATIVE, TWIN
from dlm_helpers.training.checkpoint import CONFIG, expected_shapes, read_config, total_positions

PUBLISHED = "bench-intel-xeon-processor-2-60ghz-2-threads"  # what the documents show, unless they name another
OTHER_CPU = "bench-amd-epyc-2-threads"
GPU = "bench-nvidia-h100-80gb-hbm3"
PUBLISHED_PARTS = (*RACES, "scaling", "overhead", "memory", "likelihood", "startup")
OWN_PARTS: tuple[str, ...] = (
    "calls",
    "job",
    "pretrained",
    "pretrained_large",
    "int8",
    "serving",
    "schemas",
    "editing",
    "limits",
)
OWN_PARTS += ("hard_sudoku",)
OWN_FILES = {  # by section: a file that any machine may have made, and its one part
    **{name: (name, name) for name in OWN_PARTS},
    "training": ("shakespeare", "training"),
    "int8_without_vnni": ("int8-without-vnni", "int8"),
}
Report = dict[str, Any]  # one part of a result file


def stored(name: str) -> Path:
    return FIGURES / f"{name}.json"


def hardware_line(results: Results) -> str:
    return f"Measured on: {describe_hardware(results['hardware'])}."


def part_text(part: str, results: Results) -> str:
    return describe_part(part, results["parts"][part])


def part_with_machine(part: str, results: Results) -> str:
    return paragraphs(f"**{machine_name(results['hardware'])}**", part_text(part, results))


def on_each_machine(part: str) -> str:
    return paragraphs(*(part_with_machine(part, each) for each in stored_results().values() if part in each["parts"]))


def headline(results: Results) -> str:
    """Return a table of the tiny models' speeds, eager / compiled, with the quality of the eager answers."""

    def cell(report: Report, decoder: str) -> str:
        rows = [mode["rows"][decoder] for mode in report["modes"].values() if decoder in mode["rows"]]
        if not rows:
            return ""
        eager = rows[0]
        speeds = " / ".join(f"{row['speedup'][0]:.1f}x" for row in rows)
        quality = f"{eager['accuracy'][0]:.1%}" if "accuracy" in eager else f"{eager['judge_bits_per_byte'][0]:.2f}"
        return quality if decoder == TWIN else f"{speeds}, {quality}"

    parts = results["parts"]
    titles = {name: f"`{name}`" for name in RACES} | {"python": "Open text"}
    decoders = (TWIN, NGRAM, SPECULATIVE, OVERLAPPED, DIFFUSION)
    rows = {
        title: {decoder: cell(parts[name], decoder) for decoder in decoders}
        for name, title in titles.items()
        if name in parts
    }
    return table("Task", rows)


def lead_cells(ours: float, plain: float, copying: float, speeds: dict[str, float]) -> dict[str, str]:
    """Return our speed over each rival's. llama.cpp's is the best in `speeds`, with or without its lookup."""
    rivals = {"AR": plain, "AR with copying": copying}
    for kind in QUANTIZATIONS:
        rivals[f"llama.cpp {kind}"] = max((speed for label, speed in speeds.items() if kind in label), default=0)
    return {name: f"{ours / speed:.1f}x" if speed else "not run" for name, speed in rivals.items()}


def chat_cells(report: Report) -> dict[str, str]:
    """Return a drafter's leads, from the geometric mean of its median speeds, greedy and sampled."""
    races = report["greedy"]["rows"], report["sampled"]["rows"]
    speeds = {label: geometric_mean(rows[label]["speedup"][0] for rows in races) for label in races[1]}
    return lead_cells(speeds[DRAFTED], speeds[PLAIN], speeds[LOOKUP], speeds) | {"Answers": "as our int8 AR"}


def calls_cells(report: Report) -> dict[str, str]:
    """Return the default decoder's leads. Its answers are called the twin's only if the race found them all so."""
    rows = report["rows"]
    ours = rows[report["default"]]
    speeds = {label: row["speedup"][0] for label, row in rows.items()}
    copying = max(speed for label, speed in speeds.items() if label.startswith(f"{TWIN} + "))
    right = f"{ours['accuracy'][0]:.0%} right"
    if ours["same_as_twin"] == report["prompts"]:
        answers = f"as our int8 AR: {right}"
    else:
        answers = f"{right}, AR {rows[TWIN]['accuracy'][0]:.0%}"
    return lead_cells(ours["speedup"][0], speeds[TWIN], copying, speeds) | {"Answers": answers}


def job_cells(report: Report) -> dict[str, str]:
    rows = report["rows"]
    ours = rows[LABELS["tree"]]
    copying = max(row["speedup"][0] for label, row in rows.items() if row["rival"] and label != OWN_AR)
    leads = lead_cells(ours["speedup"][0], rows[OWN_AR]["speedup"][0], copying, {})
    return leads | {"Answers": f"as our int8 AR: {ours['accuracy'][0]:.0%} right"}


def real_models() -> str:
    """Return the front page's table."""
    parts = {
        "calls": ("`calls`", calls_cells),
        "job": ("TOPv2, by the recipe above", job_cells),
        "pretrained_large": ("SmolLM2-1.7B, drafted", chat_cells),
        "pretrained": ("SmolLM2-135M, drafted", chat_cells),
    }
    rows = {
        title: cells(read_results(stored(part))["parts"][part])
        for part, (title, cells) in parts.items()
        if stored(part).exists()
    }
    return table("Speed over", rows)


def graphed_rates(results: Results) -> str:
    """Return a table of each race's tokens a second under CUDA graphs."""
    rows = {}
    for name in RACES:
        report = results["parts"][name]
        rates = {
            label: f"{row['tokens_per_second']:,.0f}" for label, row in report["modes"]["compiled"]["rows"].items()
        }
        rows[f"`{name}`"] = {"Prompts": str(report["prompts"])} | rates
    return table("Tokens a second", rows)


def against_rivals(results: Results, count: int | None = None) -> str:
    """Return a table of our best speed over each rival, or over the first `count` of them."""
    return table("Against", dict(list(rivals_table(results["parts"]).items())[:count]))


def effort_table(numbers: Any) -> str:
    return markdown_table(
        [
            {
                "Task": f"`{task}`",
                "Effort": level,
                "Correct": format_interval(point["correct"], ".0%"),
                "Passes": f"{point['passes'][0]:.1f}",
                "Milliseconds": f"{point['milliseconds'][0]:.0f}",
            }
            for task, points in numbers.items()
            for level, point in points.items()
        ]
    )


def repair_table(numbers: Any) -> str:
    columns = Column("Grids", "grids"), Column("Right afterwards", "right", ".1%")
    return table("Wrong cells", numbers["repairs"], *columns)


def pressure_table(numbers: Any) -> str:
    rows = {
        name: {f"After {n} pushes": format_interval(curve[n], ".1%") for n in (0, 3, 5)}
        for name, curve in numbers["right"].items()
    }
    return table("Decoder", rows)


def lengths_table(numbers: Any) -> str:
    rows = {
        name: {kind.capitalize(): format_interval(right, ".0%") for kind, right in scores.items()}
        for name, scores in numbers.items()
    }
    return table("Decoder", rows)


def model_card(name: str) -> dict[str, str]:
    """Return a checkpoint's row, from its files alone, so that adapters need no download."""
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
        "Validation bits/byte": ""
        if config.recipe.rollout
        else f"{min(point['bits_per_byte'] for point in training['curve']):.4f}",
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


def from_results(name: str, write: Callable[[Results], str]) -> str:
    """Return a section that is written from a result file of `dlm bench`, or nothing if that file is absent."""
    return write(read_results(stored(name))) if stored(name).exists() else ""


def from_notebook(name: str, write: Callable[[Any], str]) -> str:
    """Return a section that is written from the numbers of a notebook's figure, or nothing if they are absent."""
    return write(json.loads(stored(name).read_bytes())["numbers"]) if stored(name).exists() else ""


def sections() -> dict[str, str]:
    """Return the text of each generated section, by its marker's name."""
    return {
        **{part: from_results(PUBLISHED, partial(part_text, part)) for part in PUBLISHED_PARTS},
        **{part: on_each_machine(part) for part in ("costs", "corpus")},
        **{name: from_results(file, partial(part_with_machine, part)) for name, (file, part) in OWN_FILES.items()},
        **{part: from_results(part, partial(part_text, part)) for part in ("objectives", "refinement", "scarce")},
        "real_models": real_models(),
        "hardware": from_results(PUBLISHED, hardware_line),
        "headline": from_results(PUBLISHED, headline),
        "rivals": from_results(PUBLISHED, against_rivals),
        "other_hardware": from_results(OTHER_CPU, hardware_line),
        "other_headline": from_results(OTHER_CPU, headline),
        "gpu_hardware": from_results(GPU, hardware_line),
        "gpu_headline": from_results(GPU, headline),
        "gpu_rates": from_results(GPU, graphed_rates),
        "gpu_rivals": from_results(GPU, partial(against_rivals, count=4)),
        "gpu_scaling": from_results(GPU, partial(part_text, "scaling")),
        "effort": from_notebook("09_effort", effort_table),
        "pressure": from_notebook("11_pressure", pressure_table),
        "lengths": from_notebook("11_lengths", lengths_table),
        "repair": from_notebook("08_edits", repair_table),
        "drafter": markdown_table([drafter_card(folder) for folder in sorted(DRAFTERS.iterdir())]),
        "checkpoints": markdown_table([model_card(name) for name in sorted(os.listdir(CHECKPOINTS))]),
    }


def updated_documents() -> dict[Path, str]:
    """Return each document, with fresh text between every `<!-- name -->` and the next `<!-- end -->`."""
    texts = sections()

    def fresh(match: re.Match[str]) -> str:
        return paragraphs(f"<!-- {match[1]} -->", texts[match[1]], "<!-- end -->")

    return {
        path: re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fresh, path.read_text(encoding="utf-8"), flags=re.S)
        for path in (ROOT / "README.md", FIGURES / "README.md", ROOT / "data" / "README.md")
    }


if __name__ == "__main__":
    for path, text in updated_documents().items():
        path.write_text(text, encoding="utf-8")
