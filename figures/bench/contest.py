"""The race of every part: the outside peers join our entries, and each entry is measured against the first.

`dlm_helpers.measure.race` does the timing in between.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.intervals import Interval, ratio_interval
from dlm_helpers.measure.race import Entry, speed_table
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation

from .llama_cpp import LLAMA_CPP, describe_llama_cpp, llama_cpp_entries
from .peers import GENAI, TRANSFORMERS, describe_genai, genai_entries, transformers_entries
from .tables import sentences

Answers = Sequence[Generation]  # one entry's, in the order of the prompts
Measure = Callable[[Answers, Answers], Settings]  # from an entry's answers and the baseline's


class Peer(NamedTuple):
    """Names an outside engine that runs an AR model's own weights."""

    label: str
    extra: str  # of this package, which installs it
    entries: Callable[[Model, Path, Sequence[Any], Settings], tuple[dict[str, Entry], Settings]]

    def missing(self, error: ImportError) -> str:
        return f"{self.label}: {error.name} is not installed (pip install '.[{self.extra}]' adds it)"


PEERS = {
    "transformers": Peer(TRANSFORMERS, "pretrained", transformers_entries),
    "llama_cpp": Peer(LLAMA_CPP, "peers", llama_cpp_entries),
    "genai": Peer(GENAI, "peers", genai_entries),
}


@contextmanager
def outside_peers(
    names: Sequence[str], model: Model, tuning: Sequence[Any], options: Settings
) -> Iterator[tuple[dict[str, Entry], Settings]]:
    """Yield the named peers' entries for `model`, tuned on the prompts `tuning`, and what to report of them.

    The report has each peer's version and settings under its name, and under "absent" those that are not installed.
    The peers' copies of the weights last until the block ends.
    """
    entries: dict[str, Entry] = {}
    report: Settings = {}
    absent = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in names:
            try:
                own, report[name] = PEERS[name].entries(model, Path(folder), tuning, options)
                entries |= own
            except ImportError as error:
                absent.append(PEERS[name].missing(error))
        yield entries, report | ({"absent": "; ".join(absent)} if absent else {})


def describe_peers(report: Settings) -> str:
    """Say how each peer in a report of `outside_peers` was set up, and which were left out."""
    return sentences(
        describe_llama_cpp(report["llama_cpp"]) if "llama_cpp" in report else "",
        describe_genai(report["genai"]) if "genai" in report else "",
        f"Left out: {report['absent']}." if "absent" in report else "",
    )


def race_rows(results: Mapping[str, Answers], measure: Measure) -> dict[str, Settings]:
    """Return each entry's speeds over the first entry, with the part's own `measure` added to them."""
    baseline = next(iter(results))
    speeds = speed_table(results, baseline)
    return {label: speeds[label] | measure(answers, results[baseline]) for label, answers in results.items()}


def tokens_per_pass(answers: Answers) -> Interval:
    return ratio_interval([len(out.tokens) for out in answers], [out.passes for out in answers])


def paired_speedup(answers: Answers, baseline: Answers) -> Interval:
    """Return the baseline's total time over an entry's, with an interval from the differences prompt by prompt."""
    return ratio_interval([out.seconds for out in baseline], [out.seconds for out in answers])


def count_same(answers: Answers, baseline: Answers) -> int:
    """Count the answers whose tokens are exactly the baseline's."""
    return sum(out.tokens == plain.tokens for out, plain in zip(answers, baseline, strict=True))


def seconds_after_first_pass(answers: Answers) -> float:
    """Return the answers' total time, without the passes that read their prompts."""
    return sum(out.seconds - out.drafts[0].seconds for out in answers)
