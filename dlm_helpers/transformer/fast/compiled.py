"""The tuned path on a CPU: a step compiled ahead of time by AOTInductor, for any length, and kept on disk.

The weights are constants of a build, packed for its matrix kernels. Their hash is part of its name, so retrained
weights can never meet a stale build.
"""

import hashlib
import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backbone import Transformer
from ..session import BatchSession, Runner
from ..steps import StaticStep

Build = Callable[[list[Tensor]], list[Tensor]]
# Inputs to trace with, each with the dimensions that may later have any size. Tracing would fix one of size 1.
Examples = list[tuple[Tensor, list[int]]]


@cache
def fingerprint(device: torch.device) -> str:
    """Return what a build depends on besides its network: the backbone's source, PyTorch and the processor."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return repr((hashlib.sha256(source).hexdigest(), torch.__version__, sys.platform, features, str(device), card))


def compiler_settings(device: torch.device) -> dict[str, Any]:
    """Choose Inductor's own matrix kernels where they beat the BLAS, which packs the weights again in every call."""
    from torch._inductor import config, cpp_builder

    if device.type != "cpu" or platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return {}
    settings = {"freezing": True, "max_autotune": True, "max_autotune_gemm_backends": "CPP"}
    if not cpp_builder.is_gcc():
        return settings
    # Without this flag, GCC keeps those kernels' accumulators in memory, and they run at a third of the speed.
    # Only `march` reaches the command line, and older versions of PyTorch lack it.
    return settings | {"cpp.march": "native -fno-tree-loop-distribute-patterns"} if hasattr(config.cpp, "march") else {}


def compile_to(path: Path, step: nn.Module, examples: Examples) -> None:
    from torch._inductor import aoti_compile_and_package

    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.inference_mode(False), torch.no_grad(), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        inputs = tuple(tensor.clone() for tensor, _ in examples)
        shapes = torch.export.ShapesCollection()
        for tensor, (_, free) in zip(inputs, examples, strict=True):
            shapes[tensor] = dict.fromkeys(free, torch.export.Dim.DYNAMIC)
        with warnings.catch_warnings(action="ignore"):  # PyTorch's own deprecation notices
            program = torch.export.export(step, inputs, dynamic_shapes=shapes)  # type: ignore[arg-type]
            settings = compiler_settings(inputs[0].device)
            target = str(Path(scratch, path.name))
            os.replace(aoti_compile_and_package(program, package_path=target, inductor_configs=settings), path)


def load_build(path: Path, device: torch.device) -> Build:
    # The loader behind `aoti_load_package`, which would import all of Inductor and flatten the inputs on every call.
    index = -1 if device.index is None else device.index
    build: Build = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, index).run
    return build


def step_examples(step: StaticStep, many_rows: bool, many_tokens: bool) -> Examples:
    rows = 3 if many_rows else 1
    length = 64 if many_tokens else 1
    device = step.encodings.device
    plan = torch.zeros(3, rows, length, dtype=torch.long, device=device)
    return [
        (plan, [dimension for dimension in (1, 2) if plan.shape[dimension] > 1]),
        (torch.arange(step.slots - 5, device=device), [0]),
        (torch.arange(-length // 2, 0, device=device), [0] if many_tokens else []),
        *((buffer, [0] if many_rows else []) for buffer in step.new_buffers(rows)),
    ]


def whole_pass_examples(xt: Tensor, t: Tensor | None = None) -> Examples:
    return [(xt.new_zeros(3, 64), [0, 1]), *([] if t is None else [(t.new_full((3,), 0.5), [0])])]


class CompiledRunner(Runner):
    """Builds each step when it is first needed. If a build fails, as with no compiler, it warns and runs eager.

    Builds are kept in `folder`, or else in PyTorch's cache. Later changes to the weights do not reach a build.
    """

    reads_trees = False

    def __init__(self, network: Transformer, block_size: int | None = None, folder: Path | None = None) -> None:
        super().__init__(network, block_size)
        self.folder = folder or Path(torch.hub.get_dir()).parent / "dlm_builds"
        self.builds: dict[str, Build] = {}
        self.static_step = cache(partial(StaticStep, network))
        self.failed = False

    def open(self, rows: int, length: int) -> Callable[..., Tensor]:
        if self.failed:
            return super().open(rows, length)
        step = self.static_step(self.slots(length))

        def run_step(plan: Tensor, *rest: Tensor) -> Tensor:
            many_tokens = rows > 1 or plan.shape[2] > 1
            kind = "a batch" if rows > 1 else "several tokens" if many_tokens else "one token"
            examples = partial(step_examples, step, rows > 1, many_tokens)
            return self.run(f"{kind}, with {step.slots} cache slots", step, examples, [plan, *rest])

        return BatchSession(run_step, step.new_buffers(rows, zeroed=length if rows > 1 else 0), self.block_size or 1)

    def denoise(self, xt: Tensor, t: Tensor | None = None, **state: Tensor) -> Tensor:
        if state:  # only a pass without state is compiled
            return super().denoise(xt, t, **state)
        inputs = self.on_device(xt, t)
        kind = "a whole canvas" if t is None else "a whole canvas and its noise level"
        return self.run(kind, self.whole_pass, partial(whole_pass_examples, *inputs), inputs)

    def run(self, kind: str, step: nn.Module, examples: Callable[[], Examples], inputs: list[Tensor]) -> Tensor:
        if kind not in self.builds and not self.failed:
            try:
                self.builds[kind] = self.build(kind, step, examples)
            except Exception as error:  # compilers fail in many ways
                self.failed = True
                reason = str(error).strip().partition("\n")[0][:200]
                warnings.warn(
                    f"cannot compile, so running eager. Is a C++ compiler installed? ({reason})", stacklevel=2
                )
        return step.forward(*inputs) if self.failed else self.builds[kind](inputs)[0]

    @cached_property
    def weights_hash(self) -> str:
        digest = hashlib.sha256()
        for weight in self.network.parameters():
            digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy().data)
        return digest.hexdigest()

    def build(self, kind: str, step: nn.Module, examples: Callable[[], Examples]) -> Build:
        network = self.network
        device = self.network.embedding.device
        name = kind, network.config, self.block_size, self.weights_hash, torch.get_num_threads(), fingerprint(device)
        path = self.folder / f"{hashlib.sha256(repr(name).encode()).hexdigest()[:24]}.pt2"
        if path.exists():
            with suppress(RuntimeError):  # a damaged build is made again
                return load_build(path, device)
        print(f"Compiling a pass of {kind}; later runs reuse it.", file=sys.stderr)
        compile_to(path, step, examples())
        return load_build(path, device)
