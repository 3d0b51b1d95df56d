"""Diagrams of mechanisms: rows of tokens in coloured boxes, and attention masks."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from .animation import FILLS
from .plots import PALETTE

# The colours are those of the animations. A "gap" has no box, so its text is a plain remark.
KINDS = {kind: fill or "white" for kind, fill in FILLS.items()} | {"cached": "#BFE5D7"}
Place = tuple[int, int]  # a box's row and column


def token_diagram(
    rows: Mapping[str, Sequence[tuple[str, str]]],
    legend: Mapping[str, str] | None = None,
    arrows: Sequence[tuple[Place, Place]] = (),
) -> Figure:
    """Draw labelled rows of tokens. A row is a list of (words, kind), and each word gets a box, which is empty for "_".

    The kinds are "open", "new", "old", "drafted", "wrong", "edited", "changed", "cached" and "gap". `legend` says what
    some of them mean, and each arrow leads from one box to another.
    """
    boxes = [[(word, kind) for words, kind in row for word in words.split()] for row in rows.values()]
    columns = max(map(len, boxes))
    box_inches = 0.16 + 0.085 * max(4, *(len(word) for row in boxes for word, _ in row))
    label_inches = 0.085 * max(len(line) for label in rows for line in label.split("\n"))
    pitch = 1.6 if arrows else 1.15
    size = (0.3 + label_inches + columns * box_inches, 0.15 + 0.33 * pitch * len(rows) + (0.4 if legend else 0))
    figure, axes = plt.subplots(figsize=size)
    for y, row in enumerate(boxes):
        for x, (word, kind) in enumerate(row):
            if kind != "gap":
                axes.add_patch(Rectangle((x - 0.46, pitch * y - 0.42), 0.92, 0.84, fc=KINDS[kind], ec="0.6", lw=0.8))
            axes.text(x, pitch * y, "" if word == "_" else word, ha="center", va="center", parse_math=False)
    for (y0, x0), (y1, x1) in arrows:
        edge = 0.42 if y1 > y0 else -0.42
        style = {"arrowstyle": "->", "color": "0.25", "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", (x1, pitch * y1 - edge), (x0, pitch * y0 + edge), arrowprops=style)
    axes.set_yticks([pitch * y for y in range(len(rows))], list(rows), parse_math=False)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(pitch * (len(rows) - 1) + 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0)
    if legend:
        patches = [Patch(fc=KINDS[kind], ec="0.6", label=meaning) for kind, meaning in legend.items()]
        figure.legend(handles=patches, loc="outside lower center", ncols=len(patches))
    return figure


def attention_diagram(masks: Mapping[str, Tensor], labels: Sequence[str], clean: int = 0) -> Figure:
    """Draw attention masks (L, L) side by side. A square means that its row's token sees its column's.

    The first `clean` rows are orange, and a line parts those tokens from the rest.
    """
    side = 1.5 + 0.2 * len(labels)
    figure, (panels,) = plt.subplots(
        1, len(masks), figsize=(0.5 + side * len(masks), side + 0.3), sharey=True, squeeze=False
    )
    for axes, (title, mask) in zip(panels, masks.items(), strict=True):
        for y, x in mask.nonzero().tolist():
            axes.add_patch(Rectangle((x - 0.43, y - 0.43), 0.86, 0.86, fc=PALETTE["ar" if y < clean else "diffusion"]))
        if clean:
            axes.axhline(clean - 0.5, color=PALETTE["neutral"], linewidth=0.8)
            axes.axvline(clean - 0.5, color=PALETTE["neutral"], linewidth=0.8)
        axes.set_xticks(range(len(labels)), labels, rotation=90 if max(map(len, labels)) > 2 else 0, parse_math=False)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set(title=title, xlabel="token that is seen (key)", aspect="equal")
        axes.set(xlim=(-0.6, len(labels) - 0.4), ylim=(len(labels) - 0.4, -0.6))
    panels[0].set(ylabel="token that looks (query)")
    return figure
