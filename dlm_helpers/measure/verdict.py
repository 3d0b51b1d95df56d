"""The verdict of a comparison on a user's data: which decoder to use, and why."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..common.printing import format_interval
from ..training.recipes import CHAT_MODEL
from .intervals import ratio_interval
from .lineup import TWIN

TOLERANCE = 0.02  # of accuracy, of chrF's range, of a score's size if that is above 1, or as a share of the bits
UNDERTRAINED = "a model that its own drafter beats is probably undertrained."
USE_THE_DRAFTER = " It needs the drafter, so give that to dlm.load as drafter=."
TRY_A_DRAFTER = "A drafter may be faster, with the same answers: dlm.train_drafter(run, data, minutes=10) trains one."

Measured = dict[str, Any]  # one decoder's row of the results


def scale_of(measure: str, row: Measured) -> float:
    return 100.0 if measure == "chrf" else max(1.0, abs(row[measure][0]))


def merit(row: Measured, measures: Sequence[str]) -> float:
    """Return a number to rank a row by. Text has no `measures`, and is ranked by its bits per byte."""
    if not measures:
        return -row["bits_per_byte"][0]
    return float(sum(row[measure][0] / (100 if measure == "chrf" else 1) for measure in measures))


def as_good(row: Measured, bar: Measured, measures: Sequence[str]) -> bool:
    if not measures:
        return bool(row["bits_per_byte"][0] <= bar["bits_per_byte"][0] * (1 + TOLERANCE))
    return all(row[each][0] >= bar[each][0] - TOLERANCE * scale_of(each, bar) - 1e-9 for each in measures)


def in_words(measure: str, value: float) -> str:
    return {"accuracy": f"{value:.0%} right", "score": f"a score of {value:.3g}", "chrf": f"chrF {value:.1f}"}[measure]


def quality(row: Measured, measures: Sequence[str] = ("accuracy", "score")) -> str:
    """Describe a row's quality in a few words."""
    if found := [in_words(measure, row[measure][0]) for measure in measures if measure in row]:
        return ", ".join(found)
    return f"{'at most ' if row['bound'] else ''}{row['bits_per_byte'][0]:.2f} bits per byte"


def advice(results: dict[str, Any]) -> str:
    if (epochs := results.get("epochs")) and epochs < 1:
        minutes = results["minutes"] / epochs
        length = f"about {minutes:.0f} minutes" if minutes >= 2 else "under two minutes"
        return f"It saw {epochs:.0%} of the pairs, and one epoch would take {length}: train for longer."
    if results["from_scratch"]:
        return f'Train for more minutes, or start from a published model, with pretrained="{CHAT_MODEL}" and lora=8.'
    return "Train for more minutes or on more data, or start from a larger published model."


def not_learned(results: dict[str, Any]) -> str | None:
    """Return a verdict that nothing was learned, or None if the best decoder significantly beats the baselines."""
    rows = results["rows"].values()
    who = "Neither model learned" if TWIN in results["rows"] else "The model has not learned"
    if not results["measures"]:
        best, _, high = min(tuple(row["bits_per_byte"]) for row in rows)
        bar = results["compressed_bits_per_byte"]
        found = (
            f"{who} this text, or not surely: the best takes {best:.2f} bits per byte (up to {high:.2f}), and a file "
            f"compressor that has seen the training text {bar:.2f}."
        )
        return None if high < bar else f"{found} {advice(results)}"

    findings = []
    for measure in results["measures"]:
        best, low, _ = max(tuple(row[measure]) for row in rows)
        trivial = {name: each["chrf" if measure == "chrf" else "score"] for name, each in results["baselines"].items()}
        name = max(trivial, key=trivial.__getitem__)
        if low > trivial[name]:
            return None
        findings.append(
            f"the best decoder has {in_words(measure, best)}, and {name} {in_words(measure, trivial[name])}"
        )
    return f"{who} the task, as judged by {results['judged_by']}: {'; '.join(findings)}. {advice(results)}"


def speed_over(row: Measured, other: Measured) -> tuple[float, float, float]:
    """Return the ratio of two decoders' bytes a second, with a 95% interval from their times on the same prompts."""
    sooner = ratio_interval(other["seconds"], row["seconds"])
    lengths = row["bytes_per_second"] / other["bytes_per_second"] / sooner[0]
    return sooner[0] * lengths, sooner[1] * lengths, sooner[2] * lengths


def choice(rows: dict[str, Measured], measures: Sequence[str]) -> tuple[bool, str]:
    """Return whether diffusion is advised, and the advice in words.

    It is advised if it is significantly more accurate than every decoder without it, or as good and significantly
    faster. On open text only its verified drafts count, since the ELBO does not judge parallel samples.
    """

    def stated(label: str) -> str:
        return f'"{label}" ({quality(rows[label], measures)})'

    ranked = sorted(rows, key=lambda label: -merit(rows[label], measures))
    best_rival = next(label for label in ranked if rows[label]["rival"])
    best = rows[ranked[0]]
    bar = rows[best_rival]
    if any(best[measure][1] > bar[measure][2] for measure in measures) and as_good(best, bar, measures):
        beats = f"{stated(ranked[0])} beats the best without it, {stated(best_rival)}"
        return True, f"Use diffusion, for its quality: {beats}."

    good = [label for label, row in rows.items() if as_good(row, bar, measures) and row["bytes_per_second"]]
    good.sort(key=lambda label: -rows[label]["bytes_per_second"])
    rival = next((label for label in good if rows[label]["rival"]), None)
    ours = next((label for label in good if not rows[label]["rival"] and (measures or not rows[label]["bound"])), None)
    if rival is None:
        return False, "The best decoder without diffusion wrote nothing, so there is no speed to compare with."
    if all(row["rival"] for row in rows.values()):
        return False, f"Use {stated(rival)}, of those that raced. No diffusion decoder did."
    if ours is None:
        return False, f"Use {stated(rival)}: no diffusion decoder is shown to be as good."
    _, low, high = ratio = speed_over(rows[ours], rows[rival])
    speed = format_interval(ratio, ".2f", "x")
    opening = "Use diffusion" if low > 1 else "Diffusion is slower" if high < 1 else "Diffusion gains nothing clear"
    return low > 1, (
        f"{opening}: {stated(ours)} runs at {speed} the speed of the fastest decoder without "
        f"diffusion, {stated(rival)}.{USE_THE_DRAFTER if low > 1 and rows[ours].get('drafter') else ''}"
    )


def drafter_is_best(results: dict[str, Any]) -> bool:
    """Return whether a drafter's unverified answers scored higher than its own model's."""
    best = max(results["rows"].values(), key=lambda row: merit(row, results["measures"])) if results["measures"] else {}
    return bool(best.get("drafter") and best["bound"])


def caveats(results: dict[str, Any], advises_diffusion: bool) -> Iterator[str]:
    rows = results["rows"].values()
    if advises_diffusion and sum(row["rival"] for row in rows) == 1:
        yield "N-gram drafts, which are often the fastest rival, did not race."
    if advises_diffusion and drafter_is_best(results):
        yield f"But {UNDERTRAINED} {advice(results)}"
    if "accuracy" in results["measures"] and max(row["accuracy"][0] for row in rows) < 0.5:
        yield f"But most answers are not counted as right, so read some first. {advice(results)}"
    if (
        results.get("could_have_a_drafter")
        and results["measures"]
        and not (advises_diffusion or results["from_scratch"])
    ):
        yield TRY_A_DRAFTER
    if not (all(results["trained_on_it"]) or results["own_test_split"]) and any(results["positions"]):
        yield "Check that no model was trained on these test cases."


def verdict(results: dict[str, Any]) -> str:
    if failure := not_learned(results):
        return failure
    rows = results["rows"]
    if not all("speedup" in row for row in rows.values()):
        return "The baseline wrote nothing, so there is no speed to compare with. Train it for longer."
    advises_diffusion, found = choice(rows, results["measures"])
    if advises_diffusion and results["twin_is_weaker"]:
        return "None yet: diffusion leads, but its twin is unfinished, had less compute, or was trained on other data."
    if advises_diffusion and drafter_is_best(results) and (results.get("epochs") or 1) < 1:
        return f"None yet: {UNDERTRAINED} {advice(results)}"
    return " ".join([found, *caveats(results, advises_diffusion)])
