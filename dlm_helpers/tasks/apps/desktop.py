"""Checking a web desktop by clicking each icon, using the app that opens, and closing it."""

import re
from collections.abc import Callable

from .families import APPS, Options
from .page import Element, Page, expect, numbers_in, parse_colour

SIDES = ("top", "bottom", "left", "right")


def descendants(page: Page, parent: Element, *tags: str) -> list[Element]:
    """Return the elements under `parent` that are visible now and have one of these tags."""
    family = {parent.index}
    found = []
    for element in page.elements():
        if element.parent in family:
            family.add(element.index)
            if element.tag in tags and not element.hidden:
                found.append(element)
    return found


def numbers_shown(page: Page, window: Element) -> list[int]:
    outputs = " ".join(each.value for each in descendants(page, window, "output"))
    return numbers_in(f"{page.elements()[window.index].text} {outputs}")


def press_last_button(page: Page, window: Element) -> list[int]:
    """Click the window's last button, and return the numbers that it then shows."""
    buttons = descendants(page, window, "button")
    expect(len(buttons) > 1, "an app has no button of its own")
    page.click(buttons[-1])
    return numbers_shown(page, window)


def calculator_adds(page: Page, window: Element) -> bool:
    for field, text in zip(descendants(page, window, "input"), ("19", "23"), strict=False):
        page.type(field, text)
    return press_last_button(page, window) == [42]


def clock_runs(page: Page, window: Element) -> bool:
    times = []
    for _ in range(4):
        page.tick()
        times.append(tuple(numbers_shown(page, window)))
    return len(times[-1]) == 3 and len(set(times) - {()}) > 1


def dice_rolls(page: Page, window: Element) -> bool:
    return {tuple(press_last_button(page, window)) for _ in range(40)} == {(face,) for face in range(1, 7)}


APP_CHECKS: dict[str, Callable[[Page, Element], bool]] = {
    "Calculator": calculator_adds,
    "Clock": clock_runs,
    "Counter": lambda page, window: [press_last_button(page, window) for _ in range(2)] == [[1], [2]],
    "Dice": dice_rolls,
    "Notes": lambda page, window: bool(descendants(page, window, "textarea")),
}


def background(element: Element) -> tuple[int, ...] | None:
    return parse_colour(element.style.get("background", element.style.get("background-color", "")))


def use_icon(page: Page, icon: Element, theme: str) -> str:
    """Open an icon's app, check it and its theme, close it, and return its name."""
    shapes = descendants(page, icon, "path", "circle", "rect", "polygon")
    paths = [shape.attributes.get("d", "") for shape in shapes if shape.tag == "path"]
    expect(shapes and all(re.fullmatch(r"[Mm][-\d.,\sMLHVCSQTAZmlhvcsqtaz]+", d) for d in paths), "an icon is blank")
    hidden = {element.index for element in page.elements() if element.hidden}
    page.click(icon)
    visible = [each for each in page.elements() if not each.hidden]
    opened = [each for each in visible if each.index in hidden and each.parent not in hidden]
    expect(len(opened) == 1, "an icon does not open one window")
    window = opened[0]
    names = [app for app in APPS if app in window.text]
    expect(len(names) == 1, "a window has no title")
    fill = background(window)
    ink = parse_colour(window.style.get("color", "black"))
    expect(fill and ink and (sum(fill) < 384) == (sum(ink) >= 384) == (theme == "dark"), f"the theme is not {theme}")
    expect(APP_CHECKS[names[0]](page, window), f"{names[0]} does not work")
    for button in descendants(page, window, "button")[:1]:
        page.click(button)
    expect(page.elements()[window.index].hidden, f"{names[0]} does not close")
    return names[0]


def check_desktop(html: str, options: Options) -> None:
    page = Page(html)
    elements = page.elements()
    icons = [element for element in elements if element.tag == "svg" and not element.hidden]
    expect(len({icon.parent for icon in icons}) == 1, "it has no dock of SVG icons")
    dock = elements[icons[0].parent or 0].style
    touched_sides = [side for side in SIDES if re.fullmatch(r"0|[12]?[0-9]px", dock.get(side, ""))]
    in_a_row = dock.get("display") != "grid" and dock.get("flex-direction") != "column"
    placed = dock.get("position") in ("fixed", "absolute") and in_a_row == (options["dock"] == "bottom")
    expect(placed and touched_sides == [options["dock"]], f"the dock is not along the {options['dock']}")
    expect(
        background(elements[0]) == parse_colour(options["wallpaper"]), f"the wallpaper is not {options['wallpaper']}"
    )
    menu = any(each.tag == "header" and each.text.strip() and not each.hidden for each in elements)
    expect(menu == options["menu"], "it has no menu bar" if options["menu"] else "it has a menu bar")
    starts_open = any(app in each.text for each in elements[1:] if not each.hidden for app in APPS)
    expect(not starts_open, "a window starts open")
    apps = sorted(use_icon(page, icon, options["theme"]) for icon in icons)
    expect(apps == sorted(options["apps"]), f"its apps are {', '.join(apps)}")
