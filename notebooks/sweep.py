"""A sweep to copy: notebook 05 under two rules and three seeds, by papermill, gathered into one figure.

python notebooks/sweep.py [--preset quick] [--seeds 3] [--out runs/sweep]
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import papermill
import torch
from torch import Tensor

from dlm_helpers.decoding import Rule, highest, top_probability
from dlm_helpers.display import use_style
from dlm_helpers.measure import gather, mean_interval

RULES = ("most_confident", "spread_out")


def most_confident(count: int) -> Rule:
    return top_probability(count)


def spread_out(count: int) -> Rule:
    """Reveal `count` masks that are evenly spaced."""

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        stride = (masked.sum(1, keepdim=True) // count).clamp_min(1)
        return highest((masked.cumsum(1) - 1) % stride == 0, masked, count)

    return rule


def run_notebooks(preset: str, seeds: int, out: Path) -> None:
    for name, seed in itertools.product(RULES, range(seeds)):
        (folder := out / f"{name}-{seed}").mkdir(parents=True, exist_ok=True)
        parameters = {"preset": preset, "seed": seed, "output_dir": str(folder), "rule": f"{__file__}:{name}"}
        parameters["settings"] = [8, 4] if preset == "quick" else [16, 8, 4, 2, 1]
        papermill.execute_notebook(
            Path(__file__).with_name("05_parallel_sampling.ipynb"), folder / "05.ipynb", parameters
        )


def plot(out: Path) -> None:
    by_point: dict[tuple[str, int, str], list[float]] = {}
    for row in gather(out):
        if row.get("setting") is not None:
            by_point.setdefault((row["rule"].rpartition(":")[2], row["setting"], row["metric"]), []).append(
                row["value"]
            )
    use_style()
    figure, axes = plt.subplots()
    for name in RULES:
        settings = sorted({setting for rule, setting, _ in by_point if rule == name})
        passes, bits = (
            torch.tensor(
                [mean_interval(by_point[name, setting, metric]) for setting in settings], dtype=torch.float64
            ).T
            for metric in ("passes", "judge_bits_per_byte")
        )
        axes.errorbar(passes[0], bits[0], [bits[0] - bits[1], bits[2] - bits[0]], fmt="o-", capsize=3, label=name)
        for setting, interval in zip(settings, bits.T.tolist(), strict=True):
            print("{}({}): {:.2f} ({:.2f} to {:.2f}) bits per byte".format(name, setting, *interval))
    axes.set(xlabel="passes for 32 tokens", ylabel="judge's bits per byte", title="95% intervals over seeds")
    axes.legend()
    figure.savefig(out / "sweep.png")
    print(f"Saved {out / 'sweep.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=("quick", "default"), default="default")
    parser.add_argument("--seeds", type=int, choices=range(2, 101), default=3, metavar="N")
    parser.add_argument("--out", type=Path, default=Path("runs", "sweep"))
    arguments = parser.parse_args()
    run_notebooks(arguments.preset, arguments.seeds, arguments.out)
    plot(arguments.out)
