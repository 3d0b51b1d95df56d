"""95% intervals, each as (estimate, low, high)."""

import statistics
from collections.abc import Sequence

Interval = tuple[float, float, float]


def wilson_interval(right: int, total: int) -> Interval:
    """Return a share with Wilson's interval, which unlike the normal approximation has a width at 0% and 100%."""
    from scipy.stats import binomtest  # it takes most of a second to import

    if not 0 <= right <= total or total == 0:
        raise ValueError(f"cannot take a share of {right} in {total}")
    low, high = binomtest(int(right), total).proportion_ci(method="wilson")
    return right / total, float(low), float(high)


def mean_interval(values: Sequence[float]) -> Interval:
    """Return a mean with Student's t interval."""
    from scipy.stats import t

    if len(values) < 2:
        raise ValueError(f"an interval needs at least 2 values, not {len(values)}")
    mean = statistics.fmean(values)
    half = float(t.ppf(0.975, len(values) - 1)) * statistics.stdev(values) / len(values) ** 0.5
    return mean, mean - half, mean + half


def ratio_interval(tops: Sequence[float], bottoms: Sequence[float]) -> Interval:
    """Return the ratio of two sums over the same cases, with an interval by the delta method (none for one case)."""
    ratio = sum(tops) / sum(bottoms)
    scale = statistics.fmean(bottoms)
    linearized = [ratio + (top - ratio * bottom) / scale for top, bottom in zip(tops, bottoms, strict=True)]
    return mean_interval(linearized) if len(linearized) > 1 else (ratio, ratio, ratio)
