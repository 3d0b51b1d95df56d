"""Rewrite the generated parts of the documents, from the result files and the checkpoints.

The documents show a selection of each result, and `dlm bench` prints the whole. A section, or a row of the front
page's table, is left out if its result file is absent.
"""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any

from dlm_helpers.bench.drafting import DRAFTED, LOOKUP, PLAIN, describe_large_lead
from dlm_helpers.bench.llama_cpp import LLAMA_CPP, QUANTIZATIONS
from dlm_helpers.bench.objectives import CONTESTANTS, comparison
from dlm_helpers.bench.peers import GENAI
from dlm_helpers.bench.races import RACES
from dlm_helpers.bench.results import machine_name, read_results
from dlm_helpers.bench.scarce import best_runs
from dlm_helpers.bench.tables import Column, paragraphs, sentences, table

from dlm_helpers.common.printing import format_interval, markdown_table
from dlm_helpers.common.shipped import CHECKPOINTS, DRAFTERS, FIGURES, ROOT
from dlm_helpers.measure.lineup import DIFFUSION, LABELS, NGRAM, OVERLAPPED, OWN_AR, SPECULATIVE, TWIN
from dlm_helpers.training.checkpoint import CONFIG, expected_shapes, read_config, total_positions
from dlm_helpers.training.recipes import CHAT_MODEL

CPU = "bench-intel-xeon-processor-2-60ghz-2-threads"
OTHER_CPU = "bench-amd-epyc-2-threads"
GPU = "bench-nvidia-h100-80gb-hbm3"
TINY_DECODERS = (NGRAM, SPECULATIVE, OVERLAPPED, DIFFUSION)
Report = dict[str, Any]  # one part of a result file
Parts = dict[str, Report]  # all the parts of one


def stored(name: str) -> Path:
    return FIGURES / f"{name}.json"


def calls_table(report: Report) -> str:
    """Return the race of `calls`. Each outside engine has one row: the faster of those with and without its drafts."""
    rows = {label: row | {"tokens_per_pass": row["tokens_per_pass"][0]} for label, row in report["rows"].items()}
    for label in [label for label in rows if label.startswith((LLAMA_CPP, GENAI)) and " + " in label]:
        del rows[min(label, label.partition(" + ")[0], key=lambda each: rows[each]["speedup"][0])]
    speeds = table(
        "Decoder",
        rows,
        Column("Speed over the twin", "speedup", ".2f", "x"),
        Column("Exact calls", "accuracy", ".1%"),
        Column(f"Same text, of {report['prompts']}", "same_as_twin"),
        Column("Tokens/pass", "tokens_per_pass", ".1f"),
        Column("Median, ms", "median_seconds", ".0f", scale=1000),
    )
    declined = [f"{each['share'][0]:.1%} of {name}" for name, each in report["declined"].items()]
    return paragraphs(speeds, f"The model declined {'; '.join(declined)}.")


def chat_table(report: Report) -> str:
    """Return each decoder's speed over plain AR: greedy, sampled, and sampled on each set of prompts."""
    sampled = report["sampled"]["rows"]
    rows = {
        label: {
            "Greedy": format_interval(report["greedy"]["rows"][label]["speedup"], ".2f", "x"),
            "Sampled": format_interval(row["speedup"], ".2f", "x"),
            **{kind: f"{rate / sampled[PLAIN]['rates'][kind]:.2f}x" for kind, rate in row["rates"].items()},
        }
        for label, row in sampled.items()
        if label != PLAIN
    }
    title = (
        f"`{report['model'].rpartition('/')[2]}`, on {report['prompts']} prompts. "
        "When sampling, our AR decoding writes "
        f"{sampled[PLAIN]['tokens_per_second']:.0f} tokens a second. With the drafter a pass yields "
        f"{sampled[DRAFTED]['tokens_per_pass']:.1f} tokens, and with lookup {sampled[LOOKUP]['tokens_per_pass']:.1f}."
    )
    return paragraphs(title, table("Speed over our AR", rows))


def job_table(report: Report) -> str:
    minutes = {name: run["minutes"] for name, run in report["training"].items()}
    title = (
        f"The model trained for {minutes['model']:.0f} minutes ({report['epochs']:.2f} epochs), and the drafter for "
        f"{minutes['drafter']:.0f}. There are {report['prompts']} test requests."
    )
    speeds = table(
        "Decoder",
        report["rows"],
        Column("Speed", "speedup", ".2f", "x"),
        Column("Exact parses", "accuracy", ".0%"),
        Column("Tokens/pass", "tokens_per_pass", ".1f"),
    )
    return paragraphs(title, speeds)


def task_title(name: str) -> str:
    return "Open text" if name == "python" else f"`{name}`"


def tiny_speeds(parts: Parts) -> str:
    """Return the tiny models' compiled speeds over the twin. There is a mean only if every task was raced."""
    races = {name: parts[name]["modes"] for name in RACES if name in parts}
    rows = {
        task_title(name): {
            "Twin, tokens/s": f"{median(modes['compiled']['rows'][TWIN]['rounds']):,.0f}",
            **{each: format_interval(modes["compiled"]["rows"][each]["speedup"], ".1f", "x") for each in TINY_DECODERS},
        }
        for name, modes in races.items()
    }

    def mean_speed(mode: str, decoder: str) -> float:
        return geometric_mean(modes[mode]["rows"][decoder]["speedup"][0] for modes in races.values())

    if len(races) == len(RACES):
        for mode, title in (("compiled", "Geometric mean of all"), ("eager", "The same, both eager")):
            rows[title] = {decoder: f"{mean_speed(mode, decoder):.1f}x" for decoder in TINY_DECODERS}
    return table("Compiled", rows)


def tiny_quality(parts: Parts) -> str:
    """Return the share of right answers in the compiled races, or for open text the judge's bits per byte."""

    def quality(row: Report) -> str:
        if "accuracy" in row:
            return format_interval(row["accuracy"], ".1%")
        return format_interval(row["judge_bits_per_byte"], ".2f")

    rows = {}
    for name in [name for name in RACES if name in parts]:
        raced = parts[name]["modes"]["compiled"]["rows"]
        scores = {decoder: quality(raced[decoder]) for decoder in (TWIN, SPECULATIVE, DIFFUSION)}
        rows[task_title(name)] = {"Prompts": str(parts[name]["prompts"]), **scores}
    return table("Quality", rows)


def batch_sentence(report: Report) -> str:
    (fewest, first), *_, (most, last) = report["batch"]["compiled"].items()
    return (
        f"On `programs`, compiled, diffusion alone is {first[DIFFUSION]['speedup'][0]:.1f} times as fast as the twin "
        f"in a batch of {fewest}, and {last[DIFFUSION]['speedup'][0]:.1f} times in a batch of {most}."
    )


def sudoku_table(report: Report) -> str:
    rows = {
        effort: {name: format_interval(report[name][effort]["solved"], ".0%") for name in report}
        | {"Median ms, diabolical": f"{1000 * row['median_seconds']:.1f}" if "median_seconds" in row else ""}
        for effort, row in report["diabolical"].items()
    }
    return table("Solved, by effort", rows)


def refinement_table(report: Report) -> str:
    def share_right(runs: list[Report]) -> str:
        shares = [run["right"] for run in runs]
        return format_interval((fmean(shares), min(shares), max(shares)), ".0%") if runs else ""

    headings = {"sudoku": "Sudoku solved", "calls": "Calls right"}
    rows = {
        method: {heading: share_right(report[name]["rows"].get(method, [])) for name, heading in headings.items()}
        for method in report["sudoku"]["rows"]
    }
    return table("Method", rows)


def scarce_table(report: Report) -> str:
    rows = {text: {name: f"{run['test']:.2f}" for name, run in own.items()} for text, own in best_runs(report).items()}
    return table("Test bits/byte", rows)


def objectives_table(report: Report) -> str:
    scores = comparison(report)
    column = Column("Bits/byte", "Bits/byte (95% interval)")
    return table("Objective", {name: scores[name] for name in CONTESTANTS}, column)


def int8_sentence(report: Report) -> str:
    """Describe the smaller model's passes on one processor, beside the faster of llama.cpp's ways to attend."""
    model = report["models"][CHAT_MODEL]
    ours, *peers = ([1000 * each for each in seconds] for seconds in model["seconds"].values())
    theirs = [min(times) for times in zip(*peers, strict=True)]
    return sentences(
        f"{'Without' if report['lacks_vnni'] else 'With'} VNNI, passes of {report['widths'][0]} and "
        f"{report['widths'][-1]} tokens take {ours[0]:.0f} and {ours[-1]:.0f} ms.",
        f"llama.cpp's Q8_0 takes {theirs[0]:.0f} and {theirs[-1]:.0f} ms." if theirs else "",
        f"Our likeliest token is that of fp32 at {model['top_1'][0]:.1%} of positions.",
    )


def serving_sentences(report: Report) -> str:
    first, later = report["turns"].values()
    name, start = list(report["starts"].items())[-1]
    return (
        f"With {first['prompt_tokens']:,} tokens of history, the 135M model's first token takes {first['seconds']:.1f} "
        f"s, and in the next turn {later['seconds']:.1f} s. `{name.rpartition('/')[2]}` first starts in "
        f"{start['first_seconds']:.0f} s, with a peak of {start['first_megabytes'] / 1000:.1f} GB, and later in "
        f"{start['seconds']:.0f} s. The server takes {format_interval(report['server']['Whole']['time'], '.2f', 'x')} "
        "the time of `generate`."
    )


def schemas_sentences(report: Report) -> str:
    return (
        "Of {schemas} schemas, {accepted} were accepted. Of the {finished} random answers that reached their end, "
        "{valid} were valid."
    ).format(**report)


def editing_sentences(report: Report) -> str:
    _, lookup, predicted = (format_interval(row["speedup"], ".1f", "x") for row in report["rows"].values())
    return (
        f"Prompt lookup runs at {lookup} the speed of AR decoding, and at {predicted} with the old function as "
        f"`prediction`. Of {report['functions']} answers, {report['exact']} had the exact edit."
    )


def limits_sentences(report: Report) -> str:
    largest = {cost["kind"]: cost for cost in report["costs"]}
    cost = "{seconds:.0f} s and {peak_megabytes:,.0f} MB"
    return sentences(
        f"One call of `generate` on {{count:,}} `programs` prompts takes {cost}.".format(**largest["prompts"]),
        f"Preparing {{count:,}} rows of CSV for training takes {cost}.".format(**largest["rows"]),
    )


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
    return lead_cells(speeds[DRAFTED], speeds[PLAIN], speeds[LOOKUP], speeds) | {"Answers": "same as AR's"}


def calls_cells(report: Report) -> dict[str, str]:
    """Return the default decoder's leads. Its answers are called the twin's only if the race found them all so."""
    rows = report["rows"]
    ours = rows[report["default"]]
    speeds = {label: row["speedup"][0] for label, row in rows.items()}
    copying = max(speed for label, speed in speeds.items() if label.startswith(f"{TWIN} + "))
    right = f"{ours['accuracy'][0]:.0%} right"
    if ours["same_as_twin"] == report["prompts"]:
        answers = f"same as AR's: {right}"
    else:
        answers = f"{right}, AR {rows[TWIN]['accuracy'][0]:.0%}"
    return lead_cells(ours["speedup"][0], speeds[TWIN], copying, speeds) | {"Answers": answers}


def job_cells(report: Report) -> dict[str, str]:
    rows = report["rows"]
    ours = rows[LABELS["tree"]]
    copying = max(row["speedup"][0] for label, row in rows.items() if row["rival"] and label != OWN_AR)
    leads = lead_cells(ours["speedup"][0], rows[OWN_AR]["speedup"][0], copying, {})
    return leads | {"Answers": f"same as AR's: {ours['accuracy'][0]:.0%} right"}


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


def from_part(name: str, part: str, write: Callable[[Report], str]) -> str:
    """Return a section that is written from one part of a result file, or nothing if that file is absent."""
    return write(read_results(stored(name))["parts"][part]) if stored(name).exists() else ""


def from_parts(name: str, write: Callable[[Parts], str]) -> str:
    """Return a section that is written from a whole result file, or nothing if that file is absent."""
    return write(read_results(stored(name))["parts"]) if stored(name).exists() else ""


def with_machine(name: str, text: str) -> str:
    """Follow a section's text, if it has any, with the machine that its result file was measured on."""
    return text and paragraphs(text, f"Measured on {machine_name(read_results(stored(name))['hardware'])}.")


def sections() -> dict[str, str]:
    """Return the text of each generated section, by its marker's name."""
    timed = {  # each is the only part in a file of its own name
        "calls": calls_table,
        "pretrained": chat_table,
        "pretrained_large": chat_table,
        "large_lead": describe_large_lead,
        "job": job_table,
        "hard_sudoku": sudoku_table,
        "serving": serving_sentences,
        "editing": editing_sentences,
        "limits": limits_sentences,
    }
    untimed = {
        "refinement": refinement_table,
        "scarce": scarce_table,
        "objectives": objectives_table,
        "schemas": schemas_sentences,
    }
    return {
        **{name: with_machine(name, from_part(name, name, write)) for name, write in timed.items()},
        **{name: from_part(name, name, write) for name, write in untimed.items()},
        "tiny_speeds": with_machine(CPU, from_parts(CPU, tiny_speeds)),
        "tiny_quality": from_parts(CPU, tiny_quality),
        "tiny_batch": from_part(CPU, "scaling", batch_sentence),
        "other_speeds": with_machine(OTHER_CPU, from_parts(OTHER_CPU, tiny_speeds)),
        "gpu_speeds": with_machine(GPU, from_parts(GPU, tiny_speeds)),
        "gpu_quality": from_parts(GPU, tiny_quality),
        "gpu_batch": from_part(GPU, "scaling", batch_sentence),
        "int8": paragraphs(*(from_part(name, "int8", int8_sentence) for name in ("int8", "int8-without-vnni"))),
        "real_models": real_models(),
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
