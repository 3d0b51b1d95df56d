"""A benchmark's results as Markdown, which reads well in a terminal too."""

from statistics import geometric_mean
from typing import Any

from dlm_helpers.common.printing import format_interval, markdown_table
from dlm_helpers.measure.race import describe_row
from dlm_helpers.training.recipes import RECIPES

from .drafting import DRAFTED
from .llama_cpp import describe_llama_cpp
from .objectives import comparison


def describe_race(name: str, report: dict[str, Any]) -> str:
    parts = []
    for mode, result in report["modes"].items():
        title = f"`{name}`, {mode}: {report['prompts']} held-out prompts at temperature {report['temperature']:g}."
        if "skipped" in result:
            parts.append(f"{title} Skipped: {result['skipped']}.")
            continue
        rows = result["rows"] | ({"(the real continuation)": report["real_text"]} if "real_text" in report else {})
        ngram = "N-gram drafts: length {draft_length}, contexts of up to {longest_context}.".format(
            **result["ngram_settings"]
        )
        diffusion = "Diffusion alone: blocks of {block_size}, threshold {threshold:g}".format(
            **result["diffusion_settings"]
        )
        diffusion += ", in order" if result["diffusion_settings"].get("in_order") else ""
        diffusion += ", editing." if "reviews" in result["diffusion_settings"] else "."
        absent = f" Left out: {result['absent']}." if "absent" in result else ""
        parts += [
            f"{title} {diffusion} {ngram}{absent}",
            markdown_table([{"Decoder": label, **describe_row(row)} for label, row in rows.items()]),
        ]
    return "\n\n".join(parts)


def describe_likelihood(report: dict[str, Any]) -> str:
    twin = report["bits_per_byte"]["python-ar"]
    rows = [
        {
            "Checkpoint": f"`{name}`",
            "Bits/byte": f"{value:.3f}" if RECIPES[name].causal else f"{value:.3f} (bound)",
            "Against the twin": f"{value / twin - 1:+.1%}",
        }
        for name, value in report["bits_per_byte"].items()
    ]
    return (
        f"{report['files']} test files ({report['bytes']:,} bytes) of the {report['source']}.\n\n{markdown_table(rows)}"
    )


def describe_costs(report: dict[str, Any]) -> str:
    limits = report["limits"]
    shares = report["share_of_peak"]
    rows = [
        {"Milliseconds, for tokens:": f"{size}, {mode}"}
        | {str(count): f"{1000 * seconds:.3g}" for count, seconds in zip(cost["tokens"], cost["seconds"], strict=True)}
        for mode, costs in report["modes"].items()
        for size, cost in costs.items()
    ]
    return (
        f"The machine multiplies large matrices at {limits['flops'] / 1e9:,.0f} GFLOP/s, and reads memory at "
        f"{limits['bytes'] / 1e9:,.0f} GB/s. A 32-token pass of `programs` reaches "
        f"{' and '.join(f'{100 * share:.2g}% {mode}' for mode, share in shares.items())} of that arithmetic rate. "
        f"One pass with random weights, after {report['cached']} cached tokens:\n\n{markdown_table(rows)}"
    )


def describe_scaling(report: dict[str, Any]) -> str:
    def cell(row: dict[str, Any], baseline: bool) -> str:
        return f"{row['tokens_per_second']:,.0f}/s" if baseline else f"{row['speedup'][0]:.1f}x"

    return "\n\n".join(
        markdown_table(
            [
                {title: f"{label}, {mode}", **{size: cell(rows[label], at == 0) for size, rows in tables.items()}}
                for mode, tables in report[name].items()
                for at, label in enumerate(next(iter(tables.values())))
            ]
        )
        for name, title in (("batch", "`programs`, by batch size:"), ("length", "Random weights, by tokens written:"))
    )


def drafting_cells(row: dict[str, Any]) -> dict[str, str]:
    """An earlier result file has no rates by kind, and compares its text with that of `transformers`."""
    found = {
        "Speed over AR": format_interval(row["speedup"], ".2f", "x"),
        "Tokens/s": f"{row['tokens_per_second']:.1f}",
    }
    found["Tokens/pass"] = format_interval(row["by_kind"]["all"], ".2f")
    for kind, each in row["by_kind"].items():
        if kind != "all":
            found[f"On {kind}"] = f"{each[0]:.2f}" + (f", {row['rates'][kind]:.0f}/s" if "rates" in row else "")
    titles = {"identical": "Same text as transformers", "same_as_ar": "Same text as AR"}
    return found | {title: str(row[key]) for key, title in titles.items() if key in row}


def drafters_lead(rows: dict[str, Any]) -> str:
    ours = rows[DRAFTED]["rates"]
    leads = [
        f"{geometric_mean(ours[kind] / rate for kind, rate in row['rates'].items()):.2f}x {label}"
        for label, row in rows.items()
        if label != DRAFTED
    ]
    return f"The drafter's speed, as a geometric mean over the sets: {'; '.join(leads)}."


def describe_pretrained(report: dict[str, Any]) -> str:
    what = f"`{report['model']}` in {report.get('dtype', 'fp32')}"
    parts = [f"{what}: {report['prompts']} held-out prompts, up to {report['max_new_tokens']} tokens."]
    parts[0] += f" {describe_llama_cpp(report['llama_cpp'])}" if "dtype" in report and "llama_cpp" in report else ""
    parts[0] += f" Left out: {report['absent']}." if "absent" in report else ""
    for name, title in (("greedy", "Greedy"), ("sampled", "At temperature 0.7")):
        rows = report[name]["rows"]
        parts.append(f"{title}, where {report[name]['repeated']:.0%} of an answer's 4-grams are repeats:")
        parts.append(markdown_table([{"Decoder": label, **drafting_cells(row)} for label, row in rows.items()]))
        parts += [drafters_lead(rows)] if "rates" in rows.get(DRAFTED, ()) else []
    if alone := report.get("alone"):
        by_kind = alone["by_kind"]
        listed = ", ".join(f"{format_interval(each, '.2f')} on {kind}" for kind, each in by_kind.items())
        mean = geometric_mean(each[0] for each in by_kind.values())
        parts.append(
            f"The drafter's greedy tokens a pass on {alone['prompts']} prompts of each set: {listed}. "
            f"Their geometric mean is {mean:.2f}."
        )
    if lead := report.get("over_lookup"):
        listed = ", ".join(f"{format_interval(each, '.2f', 'x')} on {kind}" for kind, each in lead["by_kind"].items())
        parts.append(f"The drafter's greedy speed over lookup's, on {lead['prompts']} prompts: {listed}.")
    if ceiling := report.get("lookup_ceiling"):
        parts.append(f"With drafts of any length, greedy prompt lookup would get {ceiling:.2f} tokens a pass.")
    return "\n\n".join(parts)


def by_decoder(title: str, cells: dict[str, dict[str, str]]) -> str:
    """A column for each task, from its cells by decoder."""
    labels = dict.fromkeys(label for column in cells.values() for label in column)
    return markdown_table(
        [{title: label, **{f"`{name}`": column.get(label, "") for name, column in cells.items()}} for label in labels]
    )


def memory_cells(modes: dict[str, dict[str, float | None]]) -> dict[str, str]:
    """By decoder: eager / compiled."""
    found = {label: [peaks.get(label) for peaks in modes.values()] for label in modes["eager"]}
    return {label: " / ".join(f"{peak:.0f}" for peak in peaks if peak) or "not run" for label, peaks in found.items()}


def corpus_cells(size: str, cost: dict[str, Any]) -> dict[str, str]:
    return {
        "Corpus, MB": size,
        "Training tokens": f"{cost['tokens']:,}",
        "Processor seconds to prepare": f"{cost['processor_seconds']:.0f}",
        "Peak MB, training included": f"{cost['peak_megabytes']:,.0f}" if cost["peak_megabytes"] else "",
    }


def describe_corpus(report: dict[str, Any]) -> str:
    return markdown_table([corpus_cells(size, cost) for size, cost in report.items()])


def describe_memory(report: dict[str, Any]) -> str:
    cells = {name: memory_cells(modes) for name, modes in report["megabytes"].items()}
    return by_decoder(f"Peak MB of the {report['of']}", cells)


def describe_overhead(report: dict[str, Any]) -> str:
    cells = {name: {label: f"{share:.0%}" for label, share in shares.items()} for name, shares in report.items()}
    return by_decoder("Eager time outside the passes", cells)


def describe_objectives(report: dict[str, Any]) -> str:
    return markdown_table([{"Objective": label, **cells} for label, cells in comparison(report).items()])


def describe_startup(report: dict[str, Any]) -> str:
    memory = f", with a peak of {report['peak_megabytes']:.0f} MB" if report["peak_megabytes"] else ""
    return f"From starting Python to the first `programs` answer, eager: {report['seconds']:.1f} s{memory}."


def describe_training(report: dict[str, Any]) -> str:
    return (
        f'`objective="ar"` for {report["minutes"]:g} minutes on `{report["data"]["source"]}` ({report["precision"]}): '
        f"{report['bits_per_byte']:.3f} bits/byte on its test split, "
        f"with the weights of step {report['best_step']:,} of {report['steps']:,}."
    )
