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
    """Megabytes: PyTorch's on a GPU, or else the whole process's. None where that cannot be read."""
    for prompt in prompts:
        entry(prompt, seed=0, **options)
    if (chosen := resolve_device(device)).type == "cuda":
        return torch.cuda.max_memory_allocated(chosen) / 1e6
    return peak_megabytes()


def peak_of_decoder(
    loading: Settings, name: str, settings: Settings, prompts: list[Any], options: Settings
) -> float | None:
    """Of the model that has the arguments `loading`."""
    entry = Contestant.of(load(**loading), name).with_settings(**settings)
    return peak_after(entry, loading["device"], prompts, options)


def peak_alone(measure: Callable[..., float | None], compiled: bool, **arguments: Any) -> float | None:
    """A process that has to compile counts the compiler's memory. So a first one fills the cache of builds."""
    if compiled:
        call_in_child(measure, **arguments)
    return call_in_child(measure, **arguments)
