"""Running a web page in QuickJS, an embedded JavaScript engine that has no files, network or processes to offer.

`browser.js` stands in for the browser. It lays nothing out, so a checker reads style rules and not pixels.
"""

import json
import re
import time
from dataclasses import dataclass
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

LONGEST_PAGE = 100_000
DEEPEST = 100
VOID_TAGS = {"br", "hr", "img", "input", "link", "meta"}


class PageFault(Exception):
    """The page does not do what was asked."""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise PageFault(fault)


class TreeParser(HTMLParser):
    """Turns HTML into nested [tag, attributes, children], with the text of scripts and style sheets set apart."""

    def __init__(self) -> None:
        super().__init__()
        self.open: list[list[Any]] = [["body", {}, []]]
        self.code: dict[str, list[str]] = {"script": [], "style": []}

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in reversed(attrs)}
        if tag in ("html", "head", "body"):
            self.open[0][1] |= attributes
            return
        expect(len(self.open) < DEEPEST, "its elements are nested too deeply")
        self.open[-1][2].append(element := [tag, attributes, []])
        if tag not in VOID_TAGS:
            self.open.append(element)

    def handle_endtag(self, tag: str) -> None:
        if tag in (tags := [element[0] for element in self.open[1:]]):
            del self.open[len(tags) - tags[::-1].index(tag) :]

    def handle_data(self, data: str) -> None:
        self.code.get(self.open[-1][0], self.open[-1][2]).append(data)


@dataclass(frozen=True)
class Element:
    index: int
    parent: int | None
    tag: str
    attributes: dict[str, str]
    style: dict[str, str]  # from the style sheets, the attribute and the script; a later one wins
    hidden: bool  # itself, or through a parent
    text: str
    value: str
    size: list[float]  # of a canvas


def declarations(text: str) -> dict[str, str]:
    return {name.strip(): value.strip() for name, _, value in (part.partition(":") for part in text.split(";"))}


@cache
def browser_source() -> str:
    return Path(__file__).with_name("browser.js").read_text(encoding="utf-8")


class Page:
    """Runs a page's scripts, for `seconds` in all. A script that throws, or passes a limit, raises `PageFault`."""

    def __init__(self, html: str, seed: int = 1, seconds: float = 10.0, megabytes: int = 64) -> None:
        import quickjs  # only checking a page needs it

        if not isinstance(html, str):
            raise ValueError(f"expected the answer as text, not {type(html).__name__}")
        expect(len(html) <= LONGEST_PAGE, f"it is longer than {LONGEST_PAGE} characters")
        parser = TreeParser()
        try:
            parser.feed(html)
        except AssertionError as error:  # how html.parser refuses a malformed declaration
            raise PageFault(f"it is not HTML: {error}") from None
        is_closed = len(parser.open) == 1 or parser.open[-1][0] not in parser.code
        expect(is_closed, "its script or style sheet is never closed")
        sheet = "".join(parser.code["style"])
        self._rules = [rule.rpartition("{")[::2] for rule in sheet.split("}")]
        self._engine = quickjs.Context()
        self._seconds = seconds
        self._thrown = quickjs.JSException
        self._engine.set_memory_limit(megabytes << 20)
        self._engine.set_max_stack_size(256 << 10)
        self._run(browser_source())
        self._call("load", parser.open[0], 1 + seed * 7919)
        for script in parser.code["script"]:
            self._run(script)

    def _run(self, source: str) -> Any:
        expect(self._seconds > 0, "its script ran out of time")
        self._engine.set_time_limit(self._seconds)
        began = time.process_time()
        try:
            return self._engine.eval(source)
        except (self._thrown, MemoryError, ValueError) as error:
            message = str(error).partition("\n")[0][:200]
            fault = "its script ran out of time" if "interrupted" in message else f"its script failed: {message}"
            raise PageFault(fault) from None
        finally:
            self._seconds -= time.process_time() - began

    def _call(self, name: str, *arguments: object) -> Any:
        return json.loads(self._run(f"JSON.stringify(host.{name}(...{json.dumps(arguments)}) ?? null)"))

    def tick(self) -> float | None:
        """Run the next timer or animation frame. Return the milliseconds waited for it, or None if there is none."""
        return self._call("tick")

    def press(self, key: str) -> None:
        self._call("send", "keydown", 0, {"key": key})

    def click(self, element: Element, x: float = 0, y: float = 0) -> None:
        self._call("send", "click", element.index, {"offsetX": x, "offsetY": y, "clientX": x, "clientY": y})

    def type(self, element: Element, text: str) -> None:
        self._call("type", element.index, text)

    def drawing(self) -> tuple[list[tuple[str, float, float, str]], bool]:
        """Return the marks (kind, x, y, colour) since the canvas was last wiped, and whether that only faded it."""
        drawing = self._call("drawing")
        expect(all(None not in mark for mark in drawing["marks"]), "it draws at a place that is not a number")
        return drawing["marks"], drawing["faded"]

    def elements(self) -> list[Element]:
        found: list[Element] = []
        for each in self._call("elements"):
            attributes = each["attributes"]
            style = dict[str, str]()
            names = {each["tag"], f"#{attributes.get('id')}", *(f".{c}" for c in attributes.get("class", "").split())}
            for selectors, body in self._rules:
                if names & set(map(str.strip, selectors.split(","))):
                    style |= declarations(body)
            style |= {key: str(v) for key, v in each["style"].items()}
            inherited = each["parent"] in range(len(found)) and found[each["parent"]].hidden
            hidden = each["hidden"] or style.get("display") == "none" or inherited
            found.append(Element(**each | {"style": style, "hidden": hidden}))
        return found

    def canvas(self) -> Element:
        canvases = [element for element in self.elements() if element.tag == "canvas" and not element.hidden]
        expect(len(canvases) == 1 and all(canvases[0].size), "it does not show one canvas")
        return canvases[0]


def parse_colour(name: str) -> tuple[int, ...] | None:
    """Return a CSS colour as (red, green, blue), or None if it is not one."""
    from PIL import ImageColor

    try:
        return ImageColor.getrgb(name)[:3]
    except ValueError:
        return None


def numbers_in(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"-?[0-9]{1,9}", text)]
