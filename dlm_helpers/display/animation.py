"""Pictures of a generation's passes, as a GIF or a strip of stills.

A GIF plays in JupyterLab with no extension, kernel or trust, and no text in a picture can act as markup.
"""

import base64
import io
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from ..model.generation import Generation
from ..text import Tokenizer
from .plots import colour_of

FRAME_MS = 50
HOLD_MS = 2500
MOST_FRAMES = 100

# Sizes in pixels.
CHARACTER = 9
LINE = 21
MARGIN = 12
HEADER = 34
INK = "#1B1B1B"
FAINT = "#666666"
FILLS = {  # a token's state -> its background
    "open": "#E6E6E6",
    "new": "#B5DCF5",
    "drafted": "#FCE3AE",
    "wrong": "#F4A582",
    "edited": "#C9A7EB",
    "changed": "#EE8FB8",
    "old": None,
}

Cell = tuple[str, str]  # a token's text, and a key of FILLS


@cache
def font(bold: bool = False) -> ImageFont.FreeTypeFont:
    name = "DejaVuSansMono-Bold.ttf" if bold else "DejaVuSansMono.ttf"
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", name)
    return ImageFont.truetype(path, 15, layout_engine=ImageFont.Layout.BASIC)


def token_texts(tokens: list[int], tokenizer: Tokenizer) -> list[str]:
    """Return each token's text. A character that spans tokens goes to the last of them."""
    texts = []
    start = 0
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode_after(tokens[:start], tokens[start:end])
        unfinished = text.endswith("\ufffd") and end - start < 4 and end < len(tokens)
        texts.append("" if unfinished else text)
        start = start if unfinished else end
    return texts


def cells_after(out: Generation, passes: int) -> list[Cell]:
    """Return each token's text and state after some passes. A masked ("open") one has its final token's width."""
    tokenizer = out.tokenizer
    count = len(out.tokens)

    def known(after: int) -> list[int]:
        tokens = [*out.tokens[: out.history[after - 1].settled], *out.history[after - 1].pending] if after > 0 else []
        return [*tokens, *out.opening_draft[len(tokens) :], *[tokenizer.mask_id] * count][:count]

    def verified_until(after: int) -> int:
        return out.history[after - 1].settled if after > 0 and out.history[after - 1].unverified else count

    cells = []
    rejected = False
    states = zip(token_texts(out.tokens, tokenizer), known(passes), known(passes - 1), strict=True)
    for at, (text, now, before) in enumerate(states):
        if now == tokenizer.mask_id:
            cells.append((text, "open"))
        elif now != out.tokens[at] or rejected:
            rejected = at >= verified_until(passes)  # verification throws away everything after a draft's first error
            changed = not rejected and before not in (now, tokenizer.mask_id)
            cells.append((tokenizer.decode([now]), "changed" if changed else "wrong"))
        elif at >= verified_until(passes):
            cells.append((text, "drafted"))
        elif now == before:
            cells.append((text, "old"))
        else:
            cells.append((text, "edited" if before != tokenizer.mask_id and at < verified_until(passes - 1) else "new"))
    return [(space + text, kind) for (text, kind), space in zip(cells, chain(out.spacing, repeat("")), strict=False)]


def lay_out(cells: list[Cell], columns: int) -> Iterator[tuple[int, int, str, str]]:
    """Wrap cells into lines, between cells where possible. Yield (line, column, text, state) for each run of text."""
    line = column = 0
    for text, kind in cells:
        for index, part in enumerate(text.expandtabs(4).split("\n")):
            if index:
                line += 1
                column = 0
            part = "".join(character if character.isprintable() else "\ufffd" for character in part)
            if part.strip() and len(part) <= columns < column + len(part):
                line += 1
                column = 0
                part = part.removeprefix(" ")
            while part:
                if column >= columns:
                    line += 1
                    column = 0
                run = part[: columns - column]
                part = part[columns - column :]
                yield line, column, run, kind
                column += len(run)


def count_lines(cells: list[Cell], columns: int) -> int:
    return 1 + max((line for line, *_ in lay_out(cells, columns)), default=0)


def draw_panel(cells: list[Cell], columns: int, lines: int) -> Image.Image:
    """Draw the cells, and leave room above them for a header."""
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


@dataclass(frozen=True)
class Animation:
    """Holds a GIF that a notebook displays, with one still frame and a caption."""

    gif: bytes = field(repr=False)
    still: Image.Image = field(repr=False)  # its most telling frame, for viewers that play nothing
    caption: str

    @classmethod
    def of(cls, frames: list[Image.Image], frame_ms: int, still: Image.Image, caption: str) -> "Animation":
        samples = [*frames[:2], *frames[:: max(1, len(frames) // 6)], still]  # only the first pass may have new tokens
        palette = tile(samples, across=1).quantize(64, Image.Quantize.MAXCOVERAGE)
        first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
        file = io.BytesIO()
        durations = [*[frame_ms] * len(rest), HOLD_MS] if rest else HOLD_MS
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        return cls(file.getvalue(), still, caption)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"image/gif": base64.b64encode(self.gif).decode(), "text/plain": self.caption}


def fitting_columns(outputs: Sequence[Generation], most: int) -> int:
    if all(out.spacing for out in outputs):
        return 36
    return min(most, max(44, *(len(line) + 1 for out in outputs for line in out.text.split("\n"))))


def describe_passes(out: Generation, count: int) -> str:
    """Name the first `count` passes of its history, counting the model's and a drafter's apart."""
    own = sum(draft in out.drafts for draft in out.history[:count])
    words = f"{own} {'pass' if own == 1 else 'passes'}"
    return f"{count - own} drafting + {words}" if out.drafter_passes else words


def panels_after(out: Generation, passes: Sequence[int], columns: int) -> list[Image.Image]:
    cells = [cells_after(out, count) for count in passes]
    lines = max(count_lines(each, columns) for each in cells)
    panels = []
    for count, each in zip(passes, cells, strict=True):
        written = sum(kind not in ("open", "wrong", "changed") for _, kind in each)
        title = describe_passes(out, count) if out.drafter_passes else f"pass {count} of {out.passes}"
        status = "unsolved" if out.unsolved else f"{written}/{len(each)} tokens"
        panels.append(with_header(draw_panel(each, columns, lines), title, status))
    return panels


def evenly_spaced(first: int, last: int, most: int) -> list[int]:
    return sorted({last - round((last - first) * index / max(most - 1, 1)) for index in range(most)})


def animate(out: Generation) -> Animation:
    """Return a GIF with a frame for each pass.

    Grey is masked, blue is new, yellow is drafted, and red will not stay. A token that has just been overwritten is
    purple, or pink if it will not stay either.
    """
    frames = panels_after(out, evenly_spaced(0, len(out.history), MOST_FRAMES), fitting_columns([out], 88))
    frame_ms = min(1000, max(FRAME_MS, 5000 // len(frames)))
    caption = f"An animation of {out.passes} passes that write:\n{out.text}"
    return Animation.of(frames, frame_ms, frames[len(frames) // 2], caption)


def filmstrip(out: Generation, most: int = 6) -> Image.Image:
    """Return one picture of up to `most` evenly spaced passes, in the colours of `animate`."""
    passes = evenly_spaced(0 if out.opening_draft else 1, len(out.history), most)
    across = 3 if out.spacing and len(passes) != 4 else 2
    return tile(panels_after(out, passes, fitting_columns([out], 60)), across)


def animate_race(outputs: Mapping[str, Generation], seconds: float = 4.0) -> Animation:
    """Replay generations side by side in their measured time, all slowed by one factor to last `seconds`."""
    if not outputs:
        raise ValueError("a race needs at least one generation")
    columns = fitting_columns(list(outputs.values()), 60)
    lines = max(count_lines(cells_after(out, len(out.history)), columns) for out in outputs.values())
    times = sorted(out.seconds for out in outputs.values())
    drawn: dict[tuple[str, int], Image.Image] = {}

    def frame(now: float) -> Image.Image:
        panels = []
        for label, out in outputs.items():
            passes = bisect_right([draft.seconds for draft in out.history], now)
            if (label, passes) not in drawn:
                drawn[label, passes] = draw_panel(cells_after(out, passes), columns, lines)
            state = describe_passes(out, passes)
            state = f"done in {state}" if passes == len(out.history) else state
            status = f"{state}, {1000 * min(now, out.seconds):.1f} ms"
            panels.append(with_header(drawn[label, passes], label, status, colour_of(label)))
        return tile(panels, across=2)

    count = max(1, round(1000 * seconds / FRAME_MS))
    frames = [*(frame(times[-1] * index / count) for index in range(count)), frame(times[-1])]
    finishes = "; ".join(f"{label}: {1000 * out.seconds:.1f} ms" for label, out in outputs.items())
    caption = f"A race, slowed {seconds / times[-1]:.0f} times. {finishes}"
    return Animation.of(frames, FRAME_MS, frame(times[0]), caption)
