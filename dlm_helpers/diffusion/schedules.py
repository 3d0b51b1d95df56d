"""Noise schedules. A schedule is a function a(t): the chance that a token is still clean, from a(0) = 1 to a(1) = 0."""

from collections.abc import Callable

import torch
from torch import Tensor

Schedule = Callable[[Tensor], Tensor]


def linear(t: Tensor) -> Tensor:
    return 1 - t


def cosine(t: Tensor) -> Tensor:
    return torch.cos(torch.pi / 2 * t)


SCHEDULES: dict[str, Schedule] = {"linear": linear, "cosine": cosine}


def require_schedule(schedule: Schedule) -> None:
    """Raise unless `schedule` falls from a(0) = 1 to a(1) = 0. One that stops short gives a loss that is no ELBO."""
    t = torch.linspace(0, 1, 101, dtype=torch.float64)
    try:
        kept, _ = value_and_slope(schedule, t)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"a schedule must map a tensor of times to a(t) by torch's operations ({error})") from error
    if not (kept.shape == t.shape and abs(kept[0] - 1) < 1e-6 and abs(kept[-1]) < 1e-6 and (kept.diff() <= 0).all()):
        raise ValueError("a schedule must fall all the way from a(0) = 1 to a(1) = 0")


def value_and_slope(schedule: Schedule, t: Tensor) -> tuple[Tensor, Tensor]:
    """Return a(t) and its derivative a'(t), by autograd."""
    with torch.inference_mode(False), torch.enable_grad():
        t = t.clone().requires_grad_()
        clean = schedule(t)
        (slope,) = torch.autograd.grad(clean.sum(), t)
    return clean.detach(), slope


def mask_rate_and_weight(schedule: Schedule, t: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mask rate 1 - a(t), and the ELBO's weight -a'(t) / (1 - a(t))."""
    clean, slope = value_and_slope(schedule, t)
    return 1 - clean, -slope / (1 - clean).clamp_min(1e-12)


def stratified_times(count: int, generator: torch.Generator) -> Tensor:
    """Draw `count` times, each uniform on [0, 1), that together cover the interval evenly."""
    offset = torch.rand((), generator=generator, dtype=torch.float64)
    return (offset + torch.arange(count, dtype=torch.float64) / count) % 1


def times_for_draws(rows: int, draws: int, generator: torch.Generator) -> Tensor:
    """Draw uniform times (draws, rows), such that each row has one in each of `draws` equal strata."""
    return (torch.arange(draws)[:, None] + stratified_times(rows, generator)) / draws
