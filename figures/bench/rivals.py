"""From the races' results: our fastest fair decoder against each rival."""

import statistics
from typing import Any

from dlm_helpers.measure.lineup import DIFFUSION, NGRAM, OVERLAPPED, SPECULATIVE, TWIN
from dlm_helpers.measure.race import speed_ratio
from dlm_helpers.tasks.base import TASKS, task

from .contest import TRANSFORMERS
from .races import RACES

# Those whose prompt settles the answer, and that is not a grid.
SETTLED_TASKS = tuple(name for name in RACES if name in TASKS and not (task(name).temperature or task(name).cells))
MARGIN = 0.02
RIVALS = {  # its mode and label, and the modes that ours may be in
    "the twin, both eager": ("eager", TWIN, ("eager",)),
    "the twin, both compiled": ("compiled", TWIN, ("compiled",)),
    "n-gram drafts, both eager": ("eager", NGRAM, ("eager",)),
    "n-gram drafts, both compiled": ("compiled", NGRAM, ("compiled",)),
    "transformers.generate, against our best": ("eager", TRANSFORMERS, ("eager", "compiled")),
}


def champion(rows: dict[str, Any]) -> tuple[str, bool]:
    """Our fastest decoder within two points of the twin's accuracy, and True; or else our most accurate, and False.

    Open text has no accuracy, so only the decoders that keep the AR mode's distribution count.
    """
    ours = [label for label in (DIFFUSION, SPECULATIVE, OVERLAPPED) if label in rows]
    if "accuracy" not in rows[TWIN]:
        return max(set(ours) - {DIFFUSION}, key=lambda label: rows[label]["tokens_per_second"]), True
    enough = rows[TWIN]["accuracy"][0] - MARGIN - 1e-9
    best = max(ours, key=lambda label: (min(rows[label]["accuracy"][0], enough), rows[label]["tokens_per_second"]))
    return best, rows[best]["accuracy"][0] >= enough


def against(report: dict[str, Any], rival: str) -> tuple[float, bool] | None:
    """Our median ratio in one race, and whether our quality was close enough. None if the rival did not run."""
    mode, label, our_modes = RIVALS[rival]
    tables = {name: result["rows"] for name, result in report["modes"].items() if "rows" in result}
    if label not in tables.get(mode, ()):
        return None
    champions = [(tables[each], *champion(tables[each])) for each in our_modes if each in tables]
    return max(
        (speed_ratio(rows[best]["rounds"], tables[mode][label]["rounds"])[0], close) for rows, best, close in champions
    )


def rivals_table(parts: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Cells by rival and race. A dagger marks a speed at lower accuracy."""
    table = {}
    for rival in RIVALS:
        found = {name: against(parts[name], rival) if name in parts else None for name in (*SETTLED_TASKS, "python")}
        open_text = found.pop("python")
        settled = [each for each in found.values() if each]
        mean = (
            (statistics.geometric_mean(ratio for ratio, _ in settled), all(close for _, close in settled))
            if len(settled) == len(found)
            else None
        )
        cells = found | {"Geometric mean": mean, "Open text": open_text}
        table[rival] = {
            name: f"{each[0]:.1f}x{'' if each[1] else ' †'}" if each else "not run" for name, each in cells.items()
        }
    return table
