"""Choosing a device, and describing the machine beside a result."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

Device = str | torch.device | None
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def resolve_device(device: Device) -> torch.device:
    """Return `device`, or by default CUDA if there is one and else the CPU. Raise if it is not available."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'mps', not {device!r}")
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}[chosen.type]
    if (chosen.index or 0) >= count:
        raise ValueError(f"device {str(chosen)!r} is not available to this PyTorch ({torch.__version__})")
    return chosen


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the device has bf16 units. Without them, bf16 is emulated and several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def training_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_fast_bf16(device) else torch.float32


def resolve_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return the dtype to decode in: by default a half precision that the GPU has units for, or else fp32."""
    if dtype is None:
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        return torch.bfloat16 if capability >= (8, 0) else torch.float16 if capability >= (7, 0) else torch.float32
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, int8, not {dtype!r}")
    return DTYPES[name]


def wants_int8(dtype: str | torch.dtype | None) -> bool:
    return dtype in ("int8", torch.int8)


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def proc_lines(name: str) -> list[str]:
    """Return the lines of a file under /proc, or none on a system that has no /proc."""
    path = Path("/proc", name)
    return path.read_text().splitlines() if path.exists() else []


def processor_name() -> str:
    names = [line.partition(":")[2].strip() for line in proc_lines("cpuinfo") if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def processor_flags() -> set[str]:
    """Return the processor's instruction sets, which only Linux reports."""
    return {flag for line in proc_lines("cpuinfo") if line.startswith(("flags", "Features")) for flag in line.split()}


def peak_megabytes() -> float | None:
    """Return this process's peak resident memory, or None outside Linux."""
    peaks = [line.split()[1] for line in proc_lines("self/status") if "VmHWM" in line]
    return int(peaks[0]) * 1024 / 1e6 if peaks else None


def synchronize(device: torch.device) -> None:
    """Wait for the device's queued work, so that it can be timed."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def hardware(device: torch.device) -> dict[str, Any]:
    """Return the description of this machine that is stored with a result."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": processor_name(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
