"""Drawing one moment of a generation as a picture of its text. Being pixels, no text can act as markup."""

from collections.abc import Iterator
from functools import cache
from itertools import chain, repeat
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from ..model.generation import Generation
from ..text import Tokenizer

# Sizes in pixels.
CHARACTER = 9
LINE = 21
MARGIN = 12
HEADER = 34
INK = "#1B1B1B"
FAINT = "#666666"
FILLS = {
    "open": "#E6E6E6",
    "new": "#B5DCF5",
    "drafted": "#FCE3AE",
    "wrong": "#F4A582",
    "edited": "#C9A7EB",
    "old": None,
}

Cell = tuple[str, str]  # a token's text, and a key of FILLS


@cache
def font(bold: bool = False) -> ImageFont.FreeTypeFont:
    name = "DejaVuSansMono-Bold.ttf" if bold else "DejaVuSansMono.ttf"
    return ImageFont.truetype(
        Path(matplotlib.get_data_path(), "fonts", "ttf", name), 15, layout_engine=ImageFont.Layout.BASIC
    )


def pieces(tokens: list[int], tokenizer: Tokenizer) -> list[str]:
    """Each token's text. A character that spans tokens goes to the last of them."""
    texts = []
    start = 0
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode_after(tokens[:start], tokens[start:end])
        unfinished = text.endswith("\ufffd") and end - start < 4 and end < len(tokens)
        texts.append("" if unfinished else text)
        start = start if unfinished else end
    return texts


def cells_after(out: Generation, passes: int) -> list[Cell]:
    """Return the answer after some passes of its history. An open position has the size of its final token."""
    tokenizer = out.tokenizer
    count = len(out.tokens)

    def known(after: int) -> list[int]:
        tokens = [*out.tokens[: out.history[after - 1].settled], *out.history[after - 1].pending] if after > 0 else []
        return [*tokens, *out.opening_draft[len(tokens) :], *[tokenizer.mask_id] * count][:count]

    def verified_until(after: int) -> int:
        return out.history[after - 1].settled if after > 0 and out.history[after - 1].unverified else count

    cells = []
    rejected = False
    for at, (text, now, before) in enumerate(
        zip(pieces(out.tokens, tokenizer), known(passes), known(passes - 1), strict=True)
    ):
        if now == tokenizer.mask_id:
            cells.append((text, "open"))
        elif now != out.tokens[at] or rejected:
            rejected = at >= verified_until(passes)  # verification throws away everything after a draft's first error
            cells.append((tokenizer.decode([now]), "wrong"))
        elif at >= verified_until(passes):
            cells.append((text, "drafted"))
        elif now == before:
            cells.append((text, "old"))
        else:
            cells.append((text, "edited" if before != tokenizer.mask_id and at < verified_until(passes - 1) else "new"))
    return [(space + text, kind) for (text, kind), space in zip(cells, chain(out.spacing, repeat("")), strict=False)]


def lay_out(cells: list[Cell], columns: int) -> Iterator[tuple[int, int, str, str]]:
    """(line, column, text, kind) for each run of a cell that fits on one line. Lines break between cells."""
    line = column = 0
    for text, kind in cells:
        for index, part in enumerate(text.expandtabs(4).split("\n")):
            if index:
                line = line + 1
                column = 0
            part = "".join(character if character.isprintable() else "\ufffd" for character in part)
            if part.strip() and len(part) <= columns < column + len(part):
                line = line + 1
                column = 0
                part = part.removeprefix(" ")
            while part:
                if column >= columns:
                    line = line + 1
                    column = 0
                run = part[: columns - column]
                part = part[columns - column :]
                yield line, column, run, kind
                column += len(run)


def count_lines(cells: list[Cell], columns: int) -> int:
    return 1 + max((line for line, *_ in lay_out(cells, columns)), default=0)


def draw_panel(cells: list[Cell], columns: int, lines: int) -> Image.Image:
    """The text, below room for a header."""
    image = Image.new("RGB", (columns * CHARACTER + 2 * MARGIN, HEADER + lines * LINE + MARGIN), "white")
    draw = ImageDraw.Draw(image)
    for line, column, text, kind in lay_out(cells, columns):
        x = MARGIN + column * CHARACTER
        y = HEADER + line * LINE
        if FILLS[kind] and text.strip():
            indent = (len(text) - len(text.lstrip())) * CHARACTER
            draw.rectangle((x + indent, y + 1, x + len(text) * CHARACTER - 2, y + LINE - 3), FILLS[kind])
        if kind != "open":
            draw.text((x, y), text, INK, font())
    return image


def with_header(panel: Image.Image, title: str, status: str, colour: str = INK) -> Image.Image:
    image = panel.copy()
    draw = ImageDraw.Draw(image)
    draw.text((MARGIN, 6), " ".join(title.split()), colour, font(bold=True))
    draw.text((image.width - MARGIN, 6), status, FAINT, font(), anchor="ra")
    draw.line((MARGIN, HEADER - 6, image.width - MARGIN, HEADER - 6), colour)
    return image


def tile(panels: list[Image.Image], across: int) -> Image.Image:
    width, height = panels[0].size
    image = Image.new("RGB", (width * min(across, len(panels)), height * -(-len(panels) // across)), "white")
    for index, panel in enumerate(panels):
        image.paste(panel, (index % across * width, index // across * height))
    return image
