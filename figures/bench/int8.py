"""What the int8 path costs and what it changes, on published models, beside llama.cpp's Q8_0."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dlm_helpers.common.devices import one_thread
from dlm_helpers.common.printing import format_interval, markdown_table
from dlm_helpers.common.processes import call_in_child
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.intervals import ratio_interval
from dlm_helpers.measure.race import median_seconds
from dlm_helpers.model import Model
from dlm_helpers.model.loading import load

from .contest import LLAMA_CPP
from .llama_cpp import describe_build, llama_cpp_build, open_llama, quantized_files
from .public_prompts import mt_bench

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
WIDTHS = (1, 4, 8, 16, 32)
CACHED = 48
NEW_TOKENS = 64
TURNS = 15

Pass = Callable[[int], object]  # runs so many tokens, after CACHED others


@torch.no_grad()
def agreement(model: Model, prompts: list[str]) -> Settings:
    """With the same weights in fp32, at each token of the model's greedy answers."""
    agreed = []
    nats = []
    counts = []
    for out, prompt in zip(model.generate(prompts, NEW_TOKENS, decoder="ngram"), prompts, strict=True):
        text = model.encode_prompt(prompt) + out.tokens
        count = len(out.tokens) + 1
        answer = torch.arange(len(text)) >= len(text) - count
        exact = model.network(torch.tensor([text]), select=answer[None]).log_softmax(-1)
        rounded = model.runner.open(1, len(text))([text], [0], keep=count)[0].log_softmax(-1)
        agreed.append(int((exact.argmax(-1) == rounded.argmax(-1)).sum()))
        nats.append(float((exact.exp() * (exact - rounded)).sum()))
        counts.append(count)
    return {"tokens": sum(counts), "top_1": ratio_interval(agreed, counts), "kl": ratio_interval(nats, counts)}


def our_pass(model: Model) -> Pass:
    session = model.runner.open(1, CACHED + max(WIDTHS))
    session([list(range(CACHED))], [0])

    def run(width: int) -> object:
        with one_thread():
            return session([list(range(width))], [CACHED], keep=width)

    return run


def llama_cpp_pass(path: Path, flash_attention: bool) -> Pass:
    llama = open_llama(path, flash_attention, all_logits=True)
    llama.eval(range(CACHED))

    def run(width: int) -> object:
        llama.n_tokens = CACHED
        return llama.eval(range(width))

    return run


def pass_seconds(passes: dict[str, Pass]) -> dict[str, list[float]]:
    """Medians by width."""
    jobs = {(label, width): partial(run, width) for label, run in passes.items() for width in WIDTHS}
    seconds = median_seconds(jobs, torch.device("cpu"), TURNS)
    return {label: [seconds[label, width] for width in WIDTHS] for label in passes}


def load_seconds(name: str) -> float:
    """For a new process, with the files on disk. It leaves out `import dlm_helpers`, and counts all later imports."""
    began = time.perf_counter()
    load(name, dtype="int8")
    return time.perf_counter() - began


def bench_int8(device: str | None, count: int | None = None) -> dict[str, Any]:
    from dlm_helpers.transformer.fast.int8.operators import signed_weights_saturate

    prompts = mt_bench(count or 40)
    report: Settings = {"prompts": len(prompts), "widths": WIDTHS, "cached": CACHED, "models": {}}
    report["lacks_vnni"] = signed_weights_saturate()
    try:
        report["llama_cpp"] = llama_cpp_build()
    except ImportError as error:
        report["absent"] = f"{LLAMA_CPP}: {error.name} is not installed; pip install '.[peers]' builds it"
    for name in MODELS:
        model = load(name, device, dtype="int8")
        passes = {"ours, int8": our_pass(model)}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if "llama_cpp" in report:
                path = quantized_files(model, Path(folder))["Q8_0"]
                passes[f"{LLAMA_CPP} Q8_0"] = llama_cpp_pass(path, flash_attention=False)
                passes[f"{LLAMA_CPP} Q8_0, flash attention"] = llama_cpp_pass(path, flash_attention=True)
            seconds = pass_seconds(passes)
        report["models"][name] = agreement(model, prompts) | {
            "seconds": seconds,
            "load_seconds": call_in_child(load_seconds, name=name),
        }
    return report


def describe_int8(report: Settings) -> str:
    models = {name.partition("/")[2]: found for name, found in report["models"].items()}
    quality = [
        {
            "Model": name,
            "Tokens": f"{found['tokens']:,}",
            "Top-1 agreement with fp32": format_interval(found["top_1"], ".1%"),
            "KL from fp32, nats": format_interval(found["kl"], ".4f"),
            "Second load, s": f"{found['load_seconds']:.1f}",
        }
        for name, found in models.items()
    ]
    costs = [
        {"Milliseconds, for tokens:": f"{name}, {label}"}
        | {str(width): f"{1000 * each:.1f}" for width, each in zip(report["widths"], seconds, strict=True)}
        for name, found in models.items()
        for label, seconds in found["seconds"].items()
    ]
    peer = describe_build(report["llama_cpp"]) if "llama_cpp" in report else f"Left out: {report['absent']}"
    units = " This processor has no VNNI, so our products take their slower path." if report["lacks_vnni"] else ""
    return "\n\n".join(
        [
            f"On greedy answers to {report['prompts']} of MT-Bench's questions:",
            markdown_table(quality),
            f"One pass after {report['cached']} cached tokens, with the logits of all its tokens. {peer}.{units}",
            markdown_table(costs),
        ]
    )
