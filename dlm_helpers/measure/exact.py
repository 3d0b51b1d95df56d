"""The error that an unmasking rule adds to a perfect denoiser, computed exactly by enumerating every text."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..decoding.checks import require_count
from ..decoding.rules import Rule, extras_of, picks_of
from ..diffusion import ExactModel

KEEPS_STATE = (
    "this rule keeps state between passes, asks where its window starts, or has random numbers of its own, so it "
    "cannot be scored by enumeration"
)


@dataclass(frozen=True)
class RuleScore:
    kl_bits: float  # KL(truth || sampler), for a whole text
    passes: float  # the mean number that it takes to write a true text
    valid: float  # the chance that a sample is a text of the language
    exact: bool  # False if the rule drew random numbers: `kl_bits` is then an estimate, too high on average


def picks_in_block(rule: Rule, logits: Tensor, masked: Tensor, generator: torch.Generator) -> Tensor:
    """Ask a rule as the decoder does: the block begins at the first mask, which is revealed if no other is."""
    B, L = masked.shape
    block = torch.arange(B)[:, None], (masked.int().argmax(1, keepdim=True) + torch.arange(L)) % L
    picked = picks_of(rule, logits[block], masked[block], 1 - masked.float().mean(1), generator) & masked[block]
    picked[:, 0] |= ~picked.any(1)
    return torch.zeros_like(masked).index_put_(block, picked) & masked


def asked_twice(rule: Rule, logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
    """Ask a rule twice, with the same random numbers. One that keeps state shows it by answering differently."""
    with torch.random.fork_rng(devices=[]):
        first = picks_of(rule, logits, masked, progress, torch.Generator().set_state(generator.get_state()))
    if not torch.equal(first & masked, (picked := picks_of(rule, logits, masked, progress, generator)) & masked):
        raise ValueError(KEEPS_STATE)
    return picked


def chance_of_writing(
    texts: Tensor, model: ExactModel, rule: Rule, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the probability (N,) that sampling by `rule` writes each of `texts` (N, L), and its passes (N,)."""
    xt = torch.full_like(texts, model.mask_id)
    log_chance, passes = torch.zeros(2, len(texts), dtype=torch.float64)
    while (xt == model.mask_id).any():
        drafts, draft_of = xt.unique(dim=0, return_inverse=True)  # texts that look alike so far share a decision
        log_p = model.denoise(drafts)
        masked = drafts == model.mask_id
        picked = picks_in_block(rule, log_p, masked, generator)
        log_chance += log_p[draft_of[:, None], torch.arange(model.context), texts].where(picked[draft_of], 0.0).sum(1)
        passes += masked.any(1)[draft_of]
        xt = torch.where(picked[draft_of], texts, xt)
    return log_chance.exp(), passes


def score_rule(rule: Rule, model: ExactModel, draws: int = 16, seed: int = 0) -> RuleScore:
    """Score sampling at temperature 1, in one block. A random rule is averaged over `draws` runs.

    The rule must keep no state between calls, since its rows here are distinct drafts, which differ from pass to pass.
    It must take any random numbers from its generator. A rule that is seen to do otherwise is refused.
    """
    require_count("draws", draws)
    if not isinstance(model, ExactModel):
        raise ValueError(f"expected an exact model, such as a Language or a MarkovChain, not {type(model).__name__}")
    if getattr(rule, "keeps_state", False) or extras_of(rule):
        raise ValueError(KEEPS_STATE)
    rule = partial(asked_twice, rule)
    language = model.language()
    generator = torch.Generator().manual_seed(seed)
    untouched = torch.cat([generator.get_state(), torch.get_rng_state()])
    runs = [chance_of_writing(language.texts, model, rule, generator)]
    exact = torch.equal(untouched, torch.cat([generator.get_state(), torch.get_rng_state()]))
    runs += [chance_of_writing(language.texts, model, rule, generator) for _ in range(0 if exact else draws - 1)]
    q, passes = (torch.stack(part).mean(0) for part in zip(*runs, strict=True))
    p = language.probabilities
    return RuleScore(float(p @ (p / q).log()) / math.log(2), float(p @ passes), float(q.sum()), exact)
