"""What a drafter's training sees, for tests to compare its decoding with."""

import torch

from dlm_helpers.drafter.distillation import stacked, trace_batch
from dlm_helpers.drafter.lookup import Respeller
from dlm_helpers.drafter.loss import predict
from dlm_helpers.drafter.runner import TappedSession


def traces_of(model, prompt, length):
    config = model.drafter.config
    session = TappedSession(model.network, config.taps, 1, len(prompt) + length)
    return stacked(trace_batch(session, model.tokenizer, [prompt], length, config.block_size), multiple=1)


def scored_in_training(drafter, tokenizer, traces, anchors):
    """(anchors, K, V): each token's probability at each position of the block after each anchor."""
    predictions = predict(drafter, traces, torch.tensor([anchors]), Respeller(tokenizer))
    tokens = torch.arange(len(drafter.embedding)).expand(1, predictions.guesses.shape[1], -1)
    size = drafter.config.block_size
    return predictions.probability_of(tokens, drafter.shortlist)[0, : len(anchors) * size].unflatten(0, (-1, size))
