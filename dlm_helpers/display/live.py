"""Drawing each pass as it happens, in a notebook or a terminal. Whatever a model writes stays text."""

import html
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from IPython import get_ipython
from IPython.display import DisplayHandle
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..common.printing import harmless
from ..model.generation import Frame
from .canvas import FAINT, FILLS, INK

SHORTEST_FRAME = 0.005  # seconds. Jupyter drops output that comes faster
SKETCH_FRAME = 0.08  # seconds for which a drafter's pass is shown
Draw = Callable[[Frame, int], None]  # also given how much of the settled text was there before


class Interrupted(KeyboardInterrupt):
    """With the text that was settled by then."""

    def __init__(self, text: str) -> None:
        self.text = text


def pieces_of(frame: Frame, old: int) -> list[tuple[str, str]]:
    """Each with a key of FILLS."""
    texts = {"old": frame.settled[:old], "new": frame.settled[old:], "drafted": frame.draft}
    return [(harmless(text), kind) for kind, text in texts.items() if text]


def status_of(frame: Frame) -> str:
    rate = frame.tokens / frame.seconds
    passes = f"{frame.passes} {'pass' if frame.passes == 1 else 'passes'}"
    if frame.drafter_passes:
        passes += f" and {frame.drafter_passes} of the drafter"
    return f"{frame.tokens} tokens in {passes}, {frame.seconds:.2f} s, {rate:.0f} tokens/s"


def as_html(frame: Frame, old: int) -> str:
    def span(text: str, kind: str) -> str:
        style = f' style="background-color:{FILLS[kind]};color:{INK}"' if FILLS[kind] else ""
        return f"<span{style}>{html.escape(text)}</span>"

    body = "".join(span(*piece) for piece in pieces_of(frame, old))  # MathJax leaves a <pre> alone
    return f'<pre style="white-space:pre-wrap">{body}</pre><div style="color:{FAINT}">{status_of(frame)}</div>'


def as_rich(frame: Frame, old: int) -> Text:
    styled = [(text, f"{INK} on {FILLS[kind]}" if FILLS[kind] else "") for text, kind in pieces_of(frame, old)]
    return Text.assemble(*styled, (f"\n{status_of(frame)}", "dim"))


@contextmanager
def in_notebook() -> Iterator[Draw]:
    """One output, replaced each time. The last is saved with the notebook."""
    handle = DisplayHandle()
    handle.display({"text/plain": ""}, raw=True)

    def draw(frame: Frame, old: int) -> None:
        handle.update({"text/html": as_html(frame, old), "text/plain": as_rich(frame, old).plain}, raw=True)

    yield draw


@contextmanager
def in_terminal() -> Iterator[Draw]:
    """The end of the answer is redrawn in place, and the whole of it is printed last. A pipe gets only that."""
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
    """It ends on a still of the settled text, even if it is interrupted."""
    frame: Frame | None = None
    old = 0
    drawn_at = 0.0
    with in_notebook() if hasattr(get_ipython(), "kernel") else in_terminal() as draw:
        try:
            for frame in frames:
                sketch = bool(frame.drafter_passes and frame.draft)
                if sketch or time.perf_counter() - drawn_at >= SHORTEST_FRAME:
                    draw(frame, old)
                    drawn_at = time.perf_counter()
                    old = len(frame.settled)
                if sketch:
                    time.sleep(SKETCH_FRAME)
        except KeyboardInterrupt:
            raise Interrupted(frame.settled if frame else "") from None
        finally:
            if frame:
                draw(frame._replace(draft=""), len(frame.settled))
