"""What a comparison on a user's data comes to, in plain words, and its report."""

import re
import string
from typing import Any

from .contest import NGRAM, TWIN
from .intervals import ratio_interval
from .tables import describe_hardware, markdown_table, with_range

OWN_AR, OWN_NGRAM = "its own AR mode", "its own AR mode + n-gram drafts"
WITHOUT_DIFFUSION = (TWIN, NGRAM, OWN_AR, OWN_NGRAM)
TOLERANCE = 0.02  # in accuracy, or as a share of the bits

Row = dict[str, Any]


def as_good(row: Row, baseline: Row) -> bool:
    if "accuracy" in row:
        return bool(row["accuracy"][0] >= baseline["accuracy"][0] - TOLERANCE - 1e-9)
    return bool(row["bits_per_byte"][0] <= baseline["bits_per_byte"][0] * (1 + TOLERANCE))


def quality(row: Row) -> str:
    if "accuracy" in row:
        return f"{row['accuracy'][0]:.0%} right"
    return f"{'at most ' * row['bound']}{row['bits_per_byte'][0]:.2f} bits per byte"


def not_learned(results: dict[str, Any]) -> str | None:
    rows = results["rows"].values()
    who = "Neither model learned" if TWIN in results["rows"] else "The model has not learned"
    if "constant_accuracy" not in results:
        best, bar = min(row["bits_per_byte"][0] for row in rows), results["compressed_bits_per_byte"]
        found = f"{who} this text: the best takes {best:.2f} bits per byte, and a file compressor {bar:.2f}."
        return f"{found} Train for longer, or on more text." if best >= bar else None
    (best, low, _), constant = max(tuple(row["accuracy"]) for row in rows), results["constant_accuracy"]
    if best >= 0.5 and low > constant:
        return None
    return (
        f"{who} the task, as judged by {results['judged_by']}: the best decoder is {best:.0%} right, and always giving "
        f"the commonest answer is {constant:.0%} right. If many answers can be right, as in chat, only a checker of "
        "yours can judge them. Otherwise train for longer or on more data, or train a drafter for a pretrained model."
    )


def speed_over(row: Row, other: Row) -> tuple[float, float, float]:
    """In bytes a second, with a 95% interval from the two decoders' times on the same prompts."""
    sooner = ratio_interval(other["seconds"], row["seconds"])
    lengths = row["bytes_per_second"] / other["bytes_per_second"] / sooner[0]
    return sooner[0] * lengths, sooner[1] * lengths, sooner[2] * lengths


def choice(rows: dict[str, Row]) -> str:
    """Diffusion wins if it is surely more accurate than every decoder without it, or as good and surely faster.

    On open text only its verified drafts count, since a bound on the likelihood does not judge parallel samples.
    """
    ranked = sorted(
        rows, key=lambda k: -rows[k]["accuracy"][0] if "accuracy" in rows[k] else rows[k]["bits_per_byte"][0]
    )
    best, bar = rows[ranked[0]], rows[next(label for label in ranked if label in WITHOUT_DIFFUSION)]
    if "accuracy" in bar and best["accuracy"][1] > bar["accuracy"][2]:
        return f'Use diffusion, for its accuracy: "{ranked[0]}" is {quality(best)}, against {quality(bar)} without it.'
    good = [label for label, row in rows.items() if as_good(row, bar) and row["bytes_per_second"]]
    good.sort(key=lambda label: -rows[label]["bytes_per_second"])
    if (rival := next((label for label in good if label in WITHOUT_DIFFUSION), None)) is None:
        return "The best decoder without diffusion wrote nothing, so there is no speed to compare with."
    judged = (
        label for label in good if label not in WITHOUT_DIFFUSION and ("accuracy" in bar or not rows[label]["bound"])
    )
    if (ours := next(judged, None)) is None:
        return f'Use "{rival}", at {quality(rows[rival])}: no diffusion decoder is shown to be as good.'
    ratio = speed_over(rows[ours], rows[rival])
    opening = (
        "Use diffusion" if ratio[1] > 1 else "Diffusion is slower" if ratio[2] < 1 else "Diffusion gains nothing clear"
    )
    return (
        f'{opening}: "{ours}" is {quality(rows[ours])}, at {with_range(ratio, ".2f", "x")} the speed of the fastest '
        f'decoder without diffusion, "{rival}", which is {quality(rows[rival])}.'
    )


def verdict(results: dict[str, Any]) -> str:
    if failure := not_learned(results):
        return failure
    if not all("speedup" in row for row in results["rows"].values()):
        return "The baseline wrote nothing, so there is no speed to compare with. Train it for longer."
    found = choice(results["rows"])
    if found.startswith("Use diffusion") and results["twin_is_weaker"]:
        return "None yet: diffusion leads, but its twin is unfinished, had less compute, or was trained on other data."
    return found


def as_text(name: str) -> str:
    """Markdown shows it as it is."""
    return re.sub(
        f"(?![-.,' ])[{re.escape(string.punctuation)}]", lambda found: f"\\{found[0]}", " ".join(name.split())
    )


def quality_cells(row: Row) -> dict[str, str]:
    form = ".3f" if row["bits_per_byte"][0] >= 0.01 else ".1e"
    cells = {"Held-out bits/byte": "≤ " * row["bound"] + with_range(row["bits_per_byte"], form)}
    cells |= {"Correct": with_range(row["accuracy"], ".0%")} if "accuracy" in row else {}
    return cells | ({"Peak MB": f"{row['megabytes']:.0f}"} if row.get("megabytes") else {})


def speed_cells(row: Row) -> dict[str, str]:
    cells = {"Median, ms": f"{1000 * row['median_seconds']:.1f}", "95th percentile": f"{1000 * row['p95_seconds']:.1f}"}
    if "speedup" in row:
        cells |= {"Speed": with_range(row["speedup"], ".2f", "x"), "Tokens/pass": f"{row['tokens_per_pass']:.1f}"}
        cells["Tokens/s, batch 1"] = f"{row['tokens_per_second']:,.0f}"
    return cells | {f"Batch {size}": f"{rate:,.0f}" for size, rate in row["by_batch"].items()}


def describe_decision(results: dict[str, Any]) -> str:
    how = f"greedy, judged by {results['judged_by']}" if "constant_accuracy" in results else "at temperature 0.7"
    notes = [
        f"{results['prompts']} test prompts from {as_text(results['data'])}, {how}.",
        f"{'Compiled' if results['compiled'] else 'Eager'}, on {describe_hardware(results['hardware'])}.",
    ]
    if results["left_out"]:
        notes.append(
            "Left out: " + "; ".join(f"{as_text(reason)}: {n:,}" for reason, n in results["left_out"].items()) + "."
        )
    if ngram := results.get("ngram_settings"):
        notes.append(f"N-gram drafts are {ngram['draft_length']} long, as tuned on validation prompts.")
    if not all(results["trained_on_it"]):
        notes.append("A model here was trained on other data, which may have included these test cases.")
    if len(positions := results["positions"]) == 2 and all(positions):
        notes.append(f"The twin had {positions[1] / positions[0]:.2f} times the model's training compute.")
    tables = [
        markdown_table([{"Decoder": label, **cells(row)} for label, row in results["rows"].items()])
        for cells in (quality_cells, speed_cells)
    ]
    return "\n\n".join([" ".join(notes), *tables, f"**Verdict.** {results['verdict']}"])
