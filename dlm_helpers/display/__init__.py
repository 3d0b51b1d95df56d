"""Plots, animations, tables and source listings for notebooks."""

from .animation import Animation, animate, animate_race, filmstrip
from .diagrams import attention_diagram, token_diagram
from .output import listing, table
from .pages import play, screenshot
from .plots import PALETTE, plot_comparison, plot_passes, plot_speeds, use_style

__all__ = [
    "PALETTE",
    "Animation",
    "animate",
    "animate_race",
    "attention_diagram",
    "filmstrip",
    "listing",
    "play",
    "plot_comparison",
    "plot_passes",
    "plot_speeds",
    "screenshot",
    "table",
    "token_diagram",
    "use_style",
]
