"""Noise, objectives, likelihoods and exact denoisers. This folder needs only torch and einops, and works alone."""

from .batch import Batch, as_network
from .blocks import block_attention, block_bound, block_loss
from .exact import ExactModel, Language, MarkovChain, shuffles
from .joint import joint_attention, joint_loss
from .objectives import add_masks, ar_loss, ar_nll, certainty_forcing, editing_loss, mdlm_bound, mdlm_loss
from .processes import NoiseProcess, absorbing_noise, d3pm_bound, mixed_noise, uniform_noise
from .refinement import self_conditioned, uniform_bound, uniform_loss
from .schedules import cosine, linear
from .sedd import ScoreModel, ScoreNoise, score_entropy, sedd_bound, sedd_loss

__all__ = [
    "Batch",
    "ExactModel",
    "Language",
    "MarkovChain",
    "NoiseProcess",
    "ScoreModel",
    "ScoreNoise",
    "absorbing_noise",
    "add_masks",
    "ar_loss",
    "ar_nll",
    "as_network",
    "block_attention",
    "block_bound",
    "block_loss",
    "certainty_forcing",
    "cosine",
    "d3pm_bound",
    "editing_loss",
    "joint_attention",
    "joint_loss",
    "linear",
    "mdlm_bound",
    "mdlm_loss",
    "mixed_noise",
    "score_entropy",
    "sedd_bound",
    "sedd_loss",
    "self_conditioned",
    "shuffles",
    "uniform_bound",
    "uniform_loss",
    "uniform_noise",
]
