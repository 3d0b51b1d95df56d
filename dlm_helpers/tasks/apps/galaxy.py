"""Checking a galaxy against physics: the stars' accelerations are read off the canvas, and compared with the law."""

import numpy as np
from numpy.typing import NDArray

from .families import Options
from .page import Page, expect, parse_colour

Points = NDArray[np.float64]  # (N, 2), in pixels
SOFTENING = 100  # added to each squared distance
TOLERANCE = 0.2


def attraction(stars: Points, bodies: Points, law: str) -> Points:
    """Return each star's acceleration towards unit masses, for G = 1. The two laws agree at a distance of 100."""
    offsets = bodies[None] - stars[:, None]
    squares = (offsets**2).sum(-1, keepdims=True) + SOFTENING
    return np.asarray((offsets / (squares**1.5 if law == "square" else 100 * squares)).sum(1))


def median_error(measured: Points, expected: Points) -> float:
    """Return the median over the stars of the relative error."""
    return float(np.median(np.hypot(*(measured - expected).T) / (np.hypot(*expected.T) + 1e-12)))


def next_frame(page: Page, options: Options) -> Points:
    """Run one frame, check its colours and trails, and return the stars' positions (N, 2)."""
    expect(page.tick(), "it is not animated")
    marks, faded = page.drawing()
    stars = [mark for mark in marks if mark[0] == "filled"]
    colours = {parse_colour(name) for name in {star[3] for star in stars}}
    expect(colours == {parse_colour(options["colour"])}, f"it has no {options['colour']} stars")
    expect(faded == options["trails"], "stars leave no trails" if options["trails"] else "stars leave trails")
    return np.array([star[1:3] for star in stars], dtype=float)


def check_start(stars: Points, velocity: Points, size: list[float], options: Options) -> None:
    expect(((stars >= 0) & (stars <= size)).all(), "stars start outside the canvas")
    x, y = (stars - np.array(size) / 2).T
    radius = np.hypot(x, y)
    hollow = np.quantile(radius, 0.1) > 0.7 * radius.max()
    all_round = len({(a, b) for a, b in zip(x > 0, y > 0, strict=True)}) == 4
    expect(all_round and hollow == (options["shape"] == "ring"), f"it does not start as a {options['shape']}")
    turning = abs(np.median((x * velocity[:, 1] - y * velocity[:, 0]) / (radius**2 + 1e-12)))  # radians a frame
    expect((turning > 0.003) == options["spinning"], "it does not spin" if options["spinning"] else "it spins")


def check_black_hole(page: Page, before: Points, last: Points, options: Options) -> None:
    hole = last[:1].round()  # on top of a star
    page.click(page.canvas(), *hole[0])
    after = next_frame(page, options)
    rings = [mark[1:3] for mark in page.drawing()[0] if mark[0] == "ring"]
    expect(rings == hole.tolist() * (options["holes"] != "none"), "a click does not add the black hole that was asked")
    swallows = options["holes"] == "swallow"
    expect((len(after) < len(last)) == swallows, "it swallows no star" if swallows else "stars vanish")
    if options["holes"] == "none":
        return
    # The survivors keep their order, and are the furthest from the hole.
    kept = np.sort(np.hypot(*(last - hole).T).argsort()[len(last) - len(after) :])
    expect(len(kept) == len(after) > len(last) / 2, "most stars vanish")
    extra = after - (2 * last - before + options["strength"] * attraction(last, last, options["law"]))[kept]
    towards = attraction(last[kept], hole, options["law"])
    mass = float(np.median((extra * towards).sum(1) / ((towards**2).sum(1) + 1e-30)))
    expect(mass > 10 and median_error(extra, mass * towards) < TOLERANCE, "the black hole does not pull the stars")


def check_galaxy(html: str, options: Options) -> None:
    page = Page(html)
    frames = [next_frame(page, options) for _ in range(3)]
    expect({len(frame) for frame in frames} == {options["stars"]}, f"it has {len(frames[-1])} stars")
    first, second, third = frames
    check_start(first, second - first, page.canvas().size, options)
    measured = third - 2 * second + first
    expected = options["strength"] * attraction(second, second, options["law"])
    expect(np.median((measured * expected).sum(1)) > 0, "stars do not attract")
    expect(median_error(measured, expected) < TOLERANCE, "the force has another law or strength")
    check_black_hole(page, second, third, options)
