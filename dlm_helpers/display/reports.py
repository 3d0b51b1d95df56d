"""A comparison in a notebook: its tables, and a plot of quality against speed."""

import base64
import io
import itertools

from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..measure.report import Comparison
from .plots import PALETTE, colour_of

AXES = {"accuracy": "share of right answers", "score": "mean score", "chrf": "chrF"}


def plot_comparison(report: Comparison) -> Figure:
    """A panel for each measure that the verdict goes by, with the best trivial answer as a dotted line."""
    results = report.results
    measures = results["measures"] or ["bits_per_byte"]
    figure = Figure(figsize=(3.2 + 3.6 * len(measures), 3.2), layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        for (label, row), marker in zip(results["rows"].items(), itertools.cycle("osD^vPX"), strict=False):
            y, lowest, highest = row[measure]
            x, slowest, quickest = row.get("speedup", (0.0, 0.0, 0.0))
            spreads = {"xerr": [[x - slowest], [quickest - x]], "yerr": [[y - lowest], [highest - y]]}
            axes.errorbar(x, y, fmt=marker, color=colour_of(label), elinewidth=0.8, label=label, **spreads)
        if measure in AXES:
            trivial = max(each["chrf" if measure == "chrf" else "score"] for each in results["baselines"].values())
            axes.axhline(trivial, color=PALETTE["neutral"], linestyle=":", label="the best trivial answer")
        if measure == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.set_xlabel("speed over the baseline (median, range)")
        axes.set_ylabel(f"{AXES.get(measure, 'bits per byte, or its bound')} (95% interval)")
        axes.set_xlim(left=0)
    legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def present(report: Comparison) -> None:
    picture = io.BytesIO()
    plot_comparison(report).savefig(picture, format="png")
    display({"text/markdown": str(report), "text/plain": str(report)}, raw=True)
    encoded = base64.b64encode(picture.getvalue()).decode()
    display({"image/png": encoded, "text/plain": "A plot of quality against speed"}, raw=True)
