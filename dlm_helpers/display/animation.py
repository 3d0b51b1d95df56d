"""Animations as GIFs, which play in JupyterLab with no extension, kernel or trust, and their still twins."""

import base64
import io
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ..model.generation import Generation
from .canvas import cells_after, count_lines, draw_panel, tile, with_header
from .plots import colour_of

FRAME_MS = 50
HOLD_MS = 2500
MOST_FRAMES = 100


@dataclass(frozen=True)
class Animation:
    gif: bytes = field(repr=False)
    still: Image.Image = field(repr=False)  # its most telling frame, for viewers that play nothing
    caption: str

    @classmethod
    def of(cls, frames: list[Image.Image], frame_ms: int, still: Image.Image, caption: str) -> "Animation":
        palette = tile([*frames[:: max(1, len(frames) // 6)], still], across=1).quantize(64, Image.Quantize.MAXCOVERAGE)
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


def passes_in_words(out: Generation, count: int) -> str:
    """Name the first `count` passes of its history, counting the model's and a drafter's apart."""
    own = sum(draft in out.drafts for draft in out.history[:count])
    words = f"{own} {'pass' if own == 1 else 'passes'}"
    return f"{count - own} small + {words}" if out.drafter_passes else words


def panels_after(out: Generation, passes: Sequence[int], columns: int) -> list[Image.Image]:
    cells = [cells_after(out, count) for count in passes]
    lines = max(count_lines(each, columns) for each in cells)
    panels = []
    for count, each in zip(passes, cells, strict=True):
        written = sum(kind not in ("open", "wrong") for _, kind in each)
        title = passes_in_words(out, count) if out.drafter_passes else f"pass {count} of {out.passes}"
        panels.append(with_header(draw_panel(each, columns, lines), title, f"{written}/{len(each)} tokens"))
    return panels


def spaced(first: int, last: int, most: int) -> list[int]:
    return sorted({last - round((last - first) * index / max(most - 1, 1)) for index in range(most)})


def animate(out: Generation) -> Animation:
    """One frame for each pass. Grey is open, blue is new, yellow is drafted, red will not stay, purple is edited."""
    frames = panels_after(out, spaced(0, len(out.history), MOST_FRAMES), fitting_columns([out], 88))
    frame_ms = min(1000, max(FRAME_MS, 5000 // len(frames)))
    return Animation.of(
        frames, frame_ms, frames[len(frames) // 2], f"An animation of {out.passes} passes that write:\n{out.text}"
    )


def filmstrip(out: Generation, most: int = 6) -> Image.Image:
    """The still twin of `animate`: up to `most` evenly spaced passes."""
    passes = spaced(0 if out.opening_draft else 1, len(out.history), most)
    return tile(
        panels_after(out, passes, fitting_columns([out], 60)), across=3 if out.spacing and len(passes) != 4 else 2
    )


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
            state = passes_in_words(out, passes)
            state = f"done in {state}" if passes == len(out.history) else state
            status = f"{state}, {1000 * min(now, out.seconds):.1f} ms"
            panels.append(with_header(drawn[label, passes], label, status, colour_of(label)))
        return tile(panels, across=2)

    count = max(1, round(1000 * seconds / FRAME_MS))
    frames = [*(frame(times[-1] * index / count) for index in range(count)), frame(times[-1])]
    finishes = "; ".join(f"{label}: {1000 * out.seconds:.1f} ms" for label, out in outputs.items())
    return Animation.of(
        frames, FRAME_MS, frame(times[0]), f"A race, slowed {seconds / times[-1]:.0f} times. {finishes}"
    )
