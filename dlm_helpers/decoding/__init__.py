"""Decoders over token ids. This folder needs only torch, and works when copied alone."""

from .base import Ability, Decoder
from .branching import DraftTree, PromptLookup
from .causal import Autoregressive, Drafted, NgramDrafting, Overlapped, Speculative
from .constraints import Constraint
from .denoising import Diffusion
from .editing import Editing, Remasking
from .leaping import TauLeaping
from .loop import decode
from .protocols import as_denoiser
from .refining import Refining
from .rules import (
    Rule,
    ancestral,
    confidence_threshold,
    confident_prefix,
    entropy_bound,
    highest,
    left_to_right,
    lowest_entropy,
    random_order,
    soft_threshold,
    top_margin,
    top_probability,
)
from .sampling import Sampler
from .speculation import verify_greedy, verify_sampled
from .window import SlidingWindow

__all__ = [
    "Ability",
    "Autoregressive",
    "Constraint",
    "Decoder",
    "Diffusion",
    "DraftTree",
    "Drafted",
    "Editing",
    "NgramDrafting",
    "Overlapped",
    "PromptLookup",
    "Refining",
    "Remasking",
    "Rule",
    "Sampler",
    "SlidingWindow",
    "Speculative",
    "TauLeaping",
    "ancestral",
    "as_denoiser",
    "confidence_threshold",
    "confident_prefix",
    "decode",
    "entropy_bound",
    "highest",
    "left_to_right",
    "lowest_entropy",
    "random_order",
    "soft_threshold",
    "top_margin",
    "top_probability",
    "verify_greedy",
    "verify_sampled",
]
