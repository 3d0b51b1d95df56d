"""This project's own benchmarks. Their modules are in `figures/bench/`, beside the results that they make."""

from .common.shipped import FIGURES

__path__ = [str(FIGURES / "bench")]
