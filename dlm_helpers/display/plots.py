"""One palette for the collection, and the plots that several notebooks share."""

import base64
import io
import itertools
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
from cycler import cycler
from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..measure.report import Comparison
from ..model.generation import Generation

# From Okabe and Ito's palette for colour-blind readers.
PALETTE = {
    "diffusion": "#0072B2",
    "ar": "#D55E00",
    "speculative": "#009E73",
    "ngram": "#E69F00",
    "neutral": "#777777",
    "editing": "#CC79A7",
    "light": "#56B4E9",
}


def use_style() -> None:
    """Set matplotlib's defaults to the collection's palette and layout."""
    plt.rcParams.update(
        {
            "figure.figsize": (7, 3.2),
            "figure.dpi": 100,
            "figure.constrained_layout.use": True,
            "axes.prop_cycle": cycler(color=list(PALETTE.values())),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": "medium",
            "legend.frameon": False,
            "text.parse_math": False,
        }
    )


def colour_of(label: str) -> str:
    """Return the palette's colour for a decoder's label, by the first known word that it holds."""
    words = {
        "n-gram": "ngram",
        "lookup": "ngram",
        "overlapped": "light",
        "speculative": "speculative",
        "diffusion": "diffusion",
        "MDLM": "diffusion",
        "AR": "ar",
    }
    return PALETTE[next((kind for word, kind in words.items() if word in label), "neutral")]


def plot_speeds(speeds: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Plot the rows of `speed_table` as bars with their spread, each with its accuracy where it has one."""
    figure, axes = plt.subplots(figsize=(8, 0.9 + 0.45 * len(speeds)))
    for y, (label, row) in enumerate(speeds.items()):
        median, low, high = row["speedup"]
        axes.barh(y, median, xerr=[[median - low], [high - median]], color=colour_of(label), capsize=3)
        quality = f", {row['accuracy'][0]:.0%} correct" if "accuracy" in row else ""
        axes.annotate(f"{median:.2f}x{quality}", (high, y), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(speeds)), list(speeds), parse_math=False)
    axes.set(xlabel="speed over the baseline (median and range of five rounds)")
    axes.set_xlim(0, 1.5 * max(row["speedup"][2] for row in speeds.values()))
    axes.invert_yaxis()
    return figure


def plot_passes(outputs: Mapping[str, Generation]) -> Figure:
    """Plot each generation's count of final tokens, against passes and against measured time."""
    figure, (by_pass, by_time) = plt.subplots(1, 2, sharey=True, figsize=(8, 3.3))
    for label, out in outputs.items():
        settled = [0, *(draft.settled for draft in out.drafts)]
        by_pass.step(range(len(settled)), settled, where="post", color=colour_of(label))
        times = [0, *(1000 * draft.seconds for draft in out.drafts)]
        by_time.step(times, settled, where="post", color=colour_of(label), label=label)
    by_pass.set(xlabel="passes of the network", ylabel="final tokens")
    by_pass.xaxis.set_major_locator(MaxNLocator(integer=True))
    by_time.set(xlabel="milliseconds")
    for text in figure.legend(loc="outside lower center", ncols=4).get_texts():
        text.set_parse_math(False)
    return figure


AXIS_LABELS = {"accuracy": "share of right answers", "score": "mean score", "chrf": "chrF"}


def plot_comparison(report: Comparison) -> Figure:
    """Plot each of a comparison's quality measures against speed, with the best trivial answer as a dotted line."""
    results = report.results
    measures = results["measures"] or ["bits_per_byte"]
    figure = Figure(figsize=(3.2 + 3.6 * len(measures), 3.2), layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        for (label, row), marker in zip(results["rows"].items(), itertools.cycle("osD^vPX"), strict=False):
            y, lowest, highest = row[measure]
            x, slowest, quickest = row.get("speedup", (0.0, 0.0, 0.0))
            spreads = {"xerr": [[x - slowest], [quickest - x]], "yerr": [[y - lowest], [highest - y]]}
            axes.errorbar(x, y, fmt=marker, color=colour_of(label), elinewidth=0.8, label=label, **spreads)
        if measure in AXIS_LABELS:
            trivial = max(each["chrf" if measure == "chrf" else "score"] for each in results["baselines"].values())
            axes.axhline(trivial, color=PALETTE["neutral"], linestyle=":", label="the best trivial answer")
        if measure == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.set_xlabel("speed over the baseline (95% interval)")
        axes.set_ylabel(f"{AXIS_LABELS.get(measure, 'bits per byte, or its bound')} (95% interval)")
        axes.set_xscale("log", base=2)  # an unverified drafter can be fifty times as fast as the rest
        axes.xaxis.set_major_formatter("{x:g}x")
    legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def present(report: Comparison) -> None:
    """Display a comparison in a notebook: its report, and then its plot."""
    picture = io.BytesIO()
    plot_comparison(report).savefig(picture, format="png")
    display({"text/markdown": str(report), "text/plain": str(report)}, raw=True)
    encoded = base64.b64encode(picture.getvalue()).decode()
    display({"image/png": encoded, "text/plain": "A plot of quality against speed"}, raw=True)
