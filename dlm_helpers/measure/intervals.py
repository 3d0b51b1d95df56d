"""95% intervals, each as (estimate, low, high)."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

Interval = tuple[float, float, float]
Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(right: int, total: int) -> Interval:
    """For a share. Unlike the normal approximation, it stays honest at 0% and 100%."""
    if not 0 <= right <= total or total == 0:
        raise ValueError(f"cannot take a share of {right} in {total}")
    centre = (right + Z**2 / 2) / (total + Z**2)
    half = Z * math.sqrt(right * (total - right) / total + Z**2 / 4) / (total + Z**2)
    return right / total, 0.0 if right == 0 else centre - half, 1.0 if right == total else centre + half


def t_quantile(freedom: int) -> float:
    """The half-width, in standard errors, of Student's 95% interval.

    With t = sqrt(freedom) tan(angle), the angle's density is proportional to cos(angle)^(freedom - 1).
    """
    angles = np.linspace(0, min(np.pi / 2, 8 / math.sqrt(freedom)), 4001)
    mass = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass.cumsum() / mass.sum(), angles[1:]))


def mean_interval(values: Sequence[float]) -> Interval:
    """For a mean, by Student's t. For three values, it is more than twice as wide as the normal approximation."""
    if len(values) < 2:
        raise ValueError(f"an interval needs at least 2 values, not {len(values)}")
    mean = statistics.fmean(values)
    half = t_quantile(len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return mean, mean - half, mean + half


def ratio_interval(tops: Sequence[float], bottoms: Sequence[float]) -> Interval:
    """For a ratio of two sums over the same cases, by the delta method. One case gives no width."""
    ratio = sum(tops) / sum(bottoms)
    scale = statistics.fmean(bottoms)
    linearized = [ratio + (top - ratio * bottom) / scale for top, bottom in zip(tops, bottoms, strict=True)]
    return mean_interval(linearized) if len(linearized) > 1 else (ratio, ratio, ratio)
