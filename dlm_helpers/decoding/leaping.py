"""SEDD's samplers. Every position takes its own jump at each step, as if the others stood still."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Ability, Decoder, Effort, Settings, Traits
from .checks import require_count
from .denoising import candidates_for
from .loop import require_mask
from .protocols import Scorer
from .readers import canvas_of, empty_state, padded, take
from .record import Row
from .sampling import Sampler

METHODS = ("tweedie", "euler")


def jump_weights(scores: Tensor, xt: Tensor, kept: float, absorbing: bool, method: str) -> tuple[Tensor, Tensor]:
    """Return the weights of jumping to each token (..., V) and of staying (...), in one reverse step.

    Over the step, the noise keeps a token with probability `kept`. `scores` is (..., V), and `xt` is (...).
    The weights sum to 1, unless a negative one was clipped.
    """
    V = scores.shape[-1]
    inflow = (xt >= V).double()[..., None] if absorbing else 1 / V  # the chance that a redrawn token becomes xt
    if method == "tweedie" and not absorbing:
        scores = scores - (1 - kept) * scores.mean(-1, keepdim=True)  # undo the step's own mixing
    jumps = (1 - kept) / kept * inflow * scores
    jumps = jumps.masked_fill(torch.arange(V, device=xt.device) == xt[..., None], 0.0)
    return jumps.clamp_min(0), (1 - jumps.sum(-1)).clamp_min(0)


def clean_logits(log_s: Tensor, xt: Tensor, t: float) -> Tensor:
    """Return the logits of the Tweedie step that removes all the remaining uniform noise."""
    xt = xt.to(log_s.device)
    jumps, stay = jump_weights(log_s.double().exp(), xt, 1 - t, False, "tweedie")
    return jumps.scatter(-1, xt[..., None], stay[..., None]).log()


@dataclass(frozen=True, kw_only=True)
class TauLeaping(Decoder):
    """Takes `steps` passes over the whole text, evenly spaced in the noise level. The last removes all the noise.

    Temperature and top-p shape where a token jumps to, and in the last step also whether it does.
    A constraint is for uniform noise, and acts on that last step alone.
    """

    steps: int = 64
    method: str = "tweedie"
    needs = frozenset({Ability.SCORES})
    keeps_constraints = True
    keeps_first_tokens = True

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")

    def effort_settings(self, effort: Effort) -> Settings:
        return {"steps": effort.steps}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [{"steps": steps} for steps in (8, 16, 32, 64)]

    def passes(self, model: Scorer, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        mask_id = require_mask(sampler)
        width = max(row.budget for row in rows)
        if model.absorbing and any(row.constraint for row in rows):
            raise ValueError("with absorbing noise, it is decoder='diffusion' that keeps to a regex or schema")
        firsts = [len(row.prompt) for row in rows]
        given = torch.tensor([row.block([], width, mask_id) for row in rows])
        noise = (sampler.noise(len(rows), width, 0) * model.vocab_size).long()
        xt = given if model.absorbing else given.where(given != mask_id, noise)
        state = empty_state(model, padded([canvas_of(row, [], mask_id) for row in rows]))
        for left in range(self.steps, 0, -1):
            t = model.most_noise * left / self.steps
            s = model.most_noise * (left - 1) / self.steps
            canvases = [canvas_of(row, draft, mask_id) for row, draft in zip(rows, xt.tolist(), strict=True)]
            log_s = take(model.log_scores(padded(canvases), t, **state), rows, firsts, width)
            log_s = log_s.cpu() if log_s.is_mps else log_s
            if s or model.absorbing:
                stepped = self.step(log_s, xt, t, s, model.absorbing, sampler, left)
            else:
                stepped = torch.tensor(candidates_for(clean_logits(log_s, xt, t), rows, given.tolist(), sampler).draw())
            xt = stepped.cpu().where(given == mask_id, given)
            for row, draft in zip(rows, xt.tolist(), strict=True):
                row.advance([] if s else draft, pending=draft)
            yield

    def step(
        self, log_s: Tensor, xt: Tensor, t: float, s: float, absorbing: bool, sampler: Sampler, label: int
    ) -> Tensor:
        xt = xt.to(log_s.device)
        method = self.method if s else "tweedie"
        jumps, stay = jump_weights(log_s.double().exp(), xt, (1 - t) / (1 - s), absorbing, method)
        chance = jumps.sum(-1) / (jumps.sum(-1) + stay) if s else xt.eq(require_mask(sampler)).double()
        moves = sampler.noise(len(xt), xt.shape[1], label).to(xt.device) < chance
        return torch.where(moves, sampler.sample(log_s if absorbing else jumps.clamp_min(1e-300).log()), xt)
