"""Judging answers against their references: by exact match or a user's checker, and by overlap."""

import statistics
from collections.abc import Sequence
from typing import Any

from ..records.checks import Case, Check, Score, score_of
from .intervals import Interval, mean_interval, wilson_interval


def chrf_of(case: Case, answer: str) -> float:
    """From 0 to 100: the F-score of character n-grams (Popović, 2015), with sacreBLEU's defaults.

    A report shows the mean over answers, which is not the corpus score that papers quote.
    """
    from sacrebleu import sentence_chrf

    return float(sentence_chrf(answer, case.references).score)


def intervals_of(scores: Sequence[Score], overlaps: Sequence[float]) -> dict[str, Interval]:
    """Booleans give an `accuracy`, and numbers a mean `score`."""
    if all(isinstance(score, bool) for score in scores):
        found = {"accuracy": wilson_interval(int(sum(scores)), len(scores))}
    else:
        found = {"score": mean_interval(scores)}
    mean, low, high = mean_interval(overlaps)
    return found | {"chrf": (mean, max(low, 0.0), min(high, 100.0))}


def last_request(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


def lenient_scores(check: Check, cases: Sequence[Case], answers: Sequence[str]) -> dict[str, float]:
    """Return the mean score and chrF. A checker may fail on an answer, as a JSON parser would, which counts as zero."""

    def lenient(case: Case, answer: str) -> Score:
        try:
            return score_of(check, case, answer)
        except ValueError:
            return 0.0

    return {
        "score": statistics.fmean(map(lenient, cases, answers)),
        "chrf": statistics.fmean(map(chrf_of, cases, answers)),
    }


def trivial_scores(
    check: Check, cases: Sequence[Case], commonest: str, best: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Score what is to be had without understanding a prompt. `best` are the answers of the best decoder."""
    answers = {
        "the commonest answer": [commonest for _ in cases],
        "a copy of the prompt": [last_request(case.prompt) for case in cases],
        "its answer to another prompt": [*best[1:], best[0]],
    }
    return {name: lenient_scores(check, cases, texts) for name, texts in answers.items()}
