"""Showing a web page that a model wrote: live in a sandboxed frame, and as a picture from a real browser."""

import html
import os
import re
import shutil
import tempfile
from pathlib import Path
from urllib.parse import unquote

from IPython.display import HTML
from PIL import Image

from ..common.processes import run_child

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome", "microsoft-edge")
QUIET_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --hide-scrollbars""".split()
SAME_CLOCK = "--disable-features=IsolateSandboxedIframes"  # a frame in its own process would not follow the fast clock
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; form-action 'none'"


def sandboxed(page: str, width: int | str = "100%", height: int | str = "100%") -> str:
    """Return an iframe in which the page's scripts run, but cannot reach the page around them or fetch anything."""
    policy = f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    document = f'<!DOCTYPE html><meta charset="utf-8">{policy}{page}'
    size = f'width="{html.escape(str(width))}" height="{html.escape(str(height))}"'
    style = "border:0;background:white"
    return f'<iframe sandbox="allow-scripts" {size} style="{style}" srcdoc="{html.escape(document)}"></iframe>'


def play(*pages: str, width: int = 440, height: int = 470) -> HTML:
    """Show the pages live, side by side. Jupyter shows frames only in a notebook that you have run or trusted."""
    frames = "".join(sandboxed(page, width, height) for page in pages)
    return HTML(f'<div style="display:flex;flex-wrap:wrap;gap:8px">{frames}</div>')


def find_browser() -> str | None:
    """Return `$DLM_BROWSER`, or else Chromium, Chrome or Edge on the PATH, or else None."""
    if chosen := os.environ.get("DLM_BROWSER"):
        if not shutil.which(chosen):
            raise FileNotFoundError(f"DLM_BROWSER names {chosen}, which is not a program")
        return chosen
    return next(filter(None, map(shutil.which, BROWSERS)), None)


def run_browser(document: str, folder: Path, milliseconds: int, *flags: str) -> str:
    """Load a document in a headless browser with a fresh profile, on a clock that runs as fast as it can."""
    if (browser := find_browser()) is None:
        raise FileNotFoundError("there is no Chromium, Chrome or Edge on the PATH; set DLM_BROWSER to one")
    (file := folder / "page.html").write_text(document, encoding="utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # it will not start otherwise
    own = [f"--user-data-dir={folder / 'profile'}", f"--virtual-time-budget={milliseconds}", *flags]
    try:
        done = run_child([browser, *QUIET_FLAGS, *as_root, *own, file.resolve().as_uri()], seconds=60)
    except TimeoutError:
        raise TimeoutError("the page kept the browser busy for a minute") from None
    if done.returncode:
        raise ChildProcessError(f"the browser failed: {done.stderr[-300:]}")
    return done.stdout


def page_fault(page: str, milliseconds: int = 2000) -> str | None:
    """Return why a page fails in a real browser, given keys and clicks, or None. What it shows is not judged."""
    listener = "onmessage = event => document.body.dataset.report = encodeURIComponent(event.data)"
    probe = Path(__file__).with_name("probe.js").read_text(encoding="utf-8").replace("MILLISECONDS", str(milliseconds))
    document = f"<body><script>{listener}</script>{sandboxed(f'<script>{probe}</script>{page}', 800, 600)}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            dump = run_browser(document, Path(folder), milliseconds + 500, "--dump-dom", SAME_CLOCK)
        except TimeoutError as error:
            return str(error)
    found = re.search(r'<body data-report="([^"]*)"', dump)
    return "it stopped responding" if found is None else unquote(found[1])[:200] or None


def screenshot(*pages: str, width: int = 440, height: int = 470, milliseconds: int = 3000) -> Image.Image:
    """Return a picture of the pages side by side after `milliseconds`. Raise `FileNotFoundError` with no browser."""
    document = '<body style="margin:0;white-space:nowrap">' + "".join(sandboxed(page, width, height) for page in pages)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, "page.png")
        size = f"--window-size={width * len(pages)},{height + 200}"
        run_browser(document, Path(folder), milliseconds, f"--screenshot={file}", size, SAME_CLOCK)
        with Image.open(file) as picture:
            return picture.convert("RGB").crop((0, 0, width * len(pages), height))
