"""Peak memory, with each decoder alone in a new process."""

from collections.abc import Callable
from typing import Any

import torch

from ..common.devices import peak_megabytes, resolve_device
from ..common.processes import call_in_child
from ..decoding.base import Settings
from ..model.loading import load
from .lineup import Contestant
from .race import Entry


def peak_after(entry: Entry, device: str | None, prompts: list[Any], options: Settings) -> float | None:
    """Answer the prompts, and return the peak megabytes of PyTorch on a GPU, or else of the process if known."""
    for prompt in prompts:
        entry(prompt, seed=0, **options)
    if (chosen := resolve_device(device)).type == "cuda":
        return torch.cuda.max_memory_allocated(chosen) / 1e6
    return peak_megabytes()


def peak_of_decoder(
    loading: Settings, name: str, settings: Settings, prompts: list[Any], options: Settings
) -> float | None:
    """Load a model with the arguments `loading`, and return the peak megabytes of one of its decoders."""
    entry = Contestant.of(load(**loading), name).with_settings(**settings)
    return peak_after(entry, loading["device"], prompts, options)


def peak_alone(measure: Callable[..., float | None], compiled: bool, **arguments: Any) -> float | None:
    """Call `measure` in a new process. If `compiled`, an earlier process builds, so that building is not measured."""
    if compiled:
        call_in_child(measure, **arguments)
    return call_in_child(measure, **arguments)
