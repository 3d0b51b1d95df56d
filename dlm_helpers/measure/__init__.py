"""Measuring the quality and speed of decoders, against baselines and with confidence intervals."""

from .comparison import compare
from .exact import RuleScore, score_rule
from .intervals import mean_interval, wilson_interval
from .lineup import Contestant, line_up
from .quality import accuracy, continuations, sample_quality
from .race import race, speed_table
from .rows import gather

__all__ = [
    "Contestant",
    "RuleScore",
    "accuracy",
    "compare",
    "continuations",
    "gather",
    "line_up",
    "mean_interval",
    "race",
    "sample_quality",
    "score_rule",
    "speed_table",
    "wilson_interval",
]
