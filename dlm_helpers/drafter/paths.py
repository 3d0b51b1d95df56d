"""From a denoised block to the chance of each token after any path through it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..decoding.trees import Forecast, Path, independent
from ..transformer.kernels import linear
from .lookup import Lookup
from .network import Drafter

MOST_STEPS = 16  # of the sequential head for one tree, beyond a block's worth. Its other nodes are leaves


def likeliest(logits: Tensor, shortlist: Tensor, guesses: Sequence[int], count: int) -> list[dict[int, float]]:
    """For each row of (S + 1) logits, the `count` likeliest tokens of the shortlist, and the lookup's guess."""
    p = logits.softmax(-1)
    chances, columns = p[:, :-1].topk(min(count, len(shortlist)))
    of_guesses = p[:, -1] + (p[:, :-1] * (shortlist == shortlist.new_tensor(guesses)[:, None])).sum(-1)
    listed = zip(shortlist[columns].tolist(), chances.tolist(), guesses, of_guesses.tolist(), strict=True)
    return [
        dict(zip(tokens, own, strict=True)) | ({guess: of_guess} if guess >= 0 else {})
        for tokens, own, guess, of_guess in listed
    ]


def forecast_of(drafter: Drafter, head: Tensor, block: Tensor, lookup: Lookup, count: int, least: float) -> Forecast:
    """`block` (K, W) follows the text that `lookup` has read.

    The sequential head runs only where it is asked, and after a path whose chance is at least `least`.
    """
    if not drafter.sequential:
        logits = linear(block, head, drafter.bias)
        return independent(likeliest(logits, drafter.shortlist, lookup.guess(len(block)), count))
    steps: dict[Path, tuple[Tensor, Lookup]] = {}
    reached: dict[Path, float] = {(): 1.0}

    def step(path: Path) -> tuple[Tensor, Lookup]:
        if path not in steps:
            before, read = step(path[:-1]) if path else (torch.zeros_like(block[:1]), lookup)
            read = read.after(path[-1]) if path else read
            known = drafter.shortlist.new_tensor([[read.text[-1]], read.guess(1), [read.matched]])
            steps[path] = drafter.corrected(block[None, len(path)], before, *known), read
        return steps[path]

    def forecast(path: Path) -> dict[int, float]:
        if len(path) >= len(block) or len(steps) >= len(block) + MOST_STEPS or reached.get(path, 0) < least:
            return {}
        state, read = step(path)
        (chances,) = likeliest(linear(state, head, drafter.bias), drafter.shortlist, read.guess(1), count)
        reached.update({(*path, token): reached.get(path, 0) * chance for token, chance in chances.items()})
        return chances

    return forecast
