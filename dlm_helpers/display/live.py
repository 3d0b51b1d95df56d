"""Drawing each pass as it happens, in a notebook or a terminal. Whatever a model writes stays text."""

import html
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, groupby, repeat
from operator import itemgetter

from IPython import get_ipython
from IPython.display import DisplayHandle
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..common.printing import escape_controls
from ..model.generation import Frame
from .animation import FAINT, FILLS, INK

SHORTEST_FRAME = 0.005  # seconds. Jupyter drops output that comes faster
DRAFTER_FRAME = 0.08  # seconds for which a drafter's pass is shown, or one that rewrites a draft
SLOW_PASSES = 50  # later ones that rewrite are not slowed
Draw = Callable[[Frame, int], None]  # draws a frame, given how many settled characters were shown before


class Interrupted(KeyboardInterrupt):
    """A `KeyboardInterrupt` that carries the text that was final by then."""

    def __init__(self, text: str) -> None:
        self.text = text


def styled_parts(frame: Frame, old: int) -> list[tuple[str, str]]:
    """Return the frame's runs of old, new, drafted and edited text, each with its key in FILLS."""
    kinds = ["old" if at < old else "new" for at in range(len(frame.settled))]
    kinds += ["edited" if at in frame.changed else "drafted" for at in range(len(frame.draft))]
    cells: list[tuple[str, str]] = []
    for space, character, kind in zip(
        chain(frame.spacing, repeat("")), frame.settled + frame.draft, kinds, strict=False
    ):
        cells += [(space, "old"), (character, kind)] if space else [(character, kind)]
    return [(escape_controls("".join(text for text, _ in run)), kind) for kind, run in groupby(cells, itemgetter(1))]


def status_line(frame: Frame) -> str:
    rate = frame.tokens / frame.seconds
    passes = f"{frame.passes} {'pass' if frame.passes == 1 else 'passes'}"
    if frame.drafter_passes:
        passes += f" and {frame.drafter_passes} of the drafter"
    verdict = f". Unsolved: {escape_controls(frame.unsolved)}" if frame.unsolved else ""
    return f"{frame.tokens} tokens in {passes}, {frame.seconds:.2f} s, {rate:.0f} tokens/s{verdict}"


def as_html(frame: Frame, old: int) -> str:
    def span(text: str, kind: str) -> str:
        style = f' style="background-color:{FILLS[kind]};color:{INK}"' if FILLS[kind] else ""
        return f"<span{style}>{html.escape(text)}</span>"

    body = "".join(span(*piece) for piece in styled_parts(frame, old))  # MathJax leaves a <pre> alone
    status = html.escape(status_line(frame))
    return f'<pre style="white-space:pre-wrap">{body}</pre><div style="color:{FAINT}">{status}</div>'


def as_rich(frame: Frame, old: int) -> Text:
    styled = [(text, f"{INK} on {FILLS[kind]}" if FILLS[kind] else "") for text, kind in styled_parts(frame, old)]
    return Text.assemble(*styled, (f"\n{status_line(frame)}", "dim"))


@contextmanager
def in_notebook() -> Iterator[Draw]:
    """Yield a function that redraws one notebook output. Its last state is saved with the notebook."""
    handle = DisplayHandle()
    handle.display({"text/plain": ""}, raw=True)

    def draw(frame: Frame, old: int) -> None:
        handle.update({"text/html": as_html(frame, old), "text/plain": as_rich(frame, old).plain}, raw=True)

    yield draw


@contextmanager
def in_terminal() -> Iterator[Draw]:
    """Yield a function that redraws the answer's end in place. On exit, print it whole; a pipe gets only that."""
    console = Console(force_jupyter=False)
    latest: Text | None = None

    def draw(frame: Frame, old: int) -> None:
        nonlocal latest
        latest = as_rich(frame, old)
        if console.is_terminal:
            lines = latest.wrap(console, console.width)
            live.update(Text("\n").join(lines[-max(console.height - 1, 1) :]), refresh=True)

    live = Live(console=console, auto_refresh=False, transient=True)
    try:
        with live if console.is_terminal else nullcontext():
            yield draw
    finally:
        if latest:
            console.print(latest, soft_wrap=True)


def show(frames: Iterator[Frame]) -> None:
    """Draw the frames as they arrive, and end on the final text, even after an interrupt."""
    frame: Frame | None = None
    old = 0
    drawn_at = 0.0
    with in_notebook() if hasattr(get_ipython(), "kernel") else in_terminal() as draw:
        try:
            for frame in frames:
                sketch = bool(frame.drafter_passes and frame.draft) or bool(
                    frame.changed and frame.passes <= SLOW_PASSES
                )
                if sketch or time.perf_counter() - drawn_at >= SHORTEST_FRAME:
                    draw(frame, old)
                    drawn_at = time.perf_counter()
                    old = len(frame.settled)
                if sketch:
                    time.sleep(DRAFTER_FRAME)
        except KeyboardInterrupt:
            raise Interrupted(frame.settled if frame else "") from None
        finally:
            if frame:
                draw(frame._replace(draft=""), len(frame.settled))
