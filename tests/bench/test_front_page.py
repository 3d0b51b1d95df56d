"""The front page's races, end to end at a tiny size, from the measurement to their row in the README."""

import runpy
import sys

import pytest
from dlm_helpers.bench.parts import PARTS, describe_part
from dlm_helpers.bench.peers import TRANSFORMERS
from dlm_helpers.bench.races import RACES
from dlm_helpers.bench.results import read_results, write_results
from published import skipped_without_downloads

from dlm_helpers.bench import drafting, jobs
from dlm_helpers.common import shipped
from dlm_helpers.common.printing import format_interval
from dlm_helpers.measure.lineup import DIFFUSION, LABELS, NGRAM, OVERLAPPED, OWN_AR, SPECULATIVE, TWIN

CPU = {"device": "cpu", "processor": "a processor", "threads": 1}


@pytest.fixture(autouse=True)
def without_peers(monkeypatch):
    for name in ("llama_cpp", "onnxruntime_genai"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def sections(tmp_path, monkeypatch):
    """The documents' sections, from the result files in `tmp_path` alone."""
    report = shipped.FIGURES / "report.py"
    monkeypatch.setattr("dlm_helpers.bench.results.FIGURES", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shipped, "FIGURES", tmp_path)
        return runpy.run_path(str(report))["sections"]


@pytest.fixture
def publish(tmp_path, sections):
    """Measures a part, and returns its stored report and the cells of the front page's only row."""

    def run(part, count):
        with skipped_without_downloads():
            report = PARTS[part].run("cpu", count=count)
        write_results(path := tmp_path / f"{part}.json", {"format": 1, "hardware": CPU, "parts": {part: report}})
        stored = read_results(path)["parts"][part]
        texts = sections()
        assert describe_part(part, stored) and texts[part].endswith("Measured on a processor, 1 thread.")
        lines = {line.split("|")[1].strip(): line for line in texts[part].splitlines() if line.startswith("|")}
        for label, raced in stored.get("greedy", stored)["rows"].items():
            if label not in (drafting.PLAIN, drafting.TRANSFORMERS):  # the chat table leaves these two out
                assert format_interval(raced["speedup"], ".2f", "x") in lines[label]
        headings, _, row = ([cell.strip() for cell in line.split("|")] for line in texts["real_models"].splitlines())
        return stored, dict(zip(headings, row, strict=True))

    return run


def test_a_section_whose_result_file_is_absent_is_left_out(sections):
    assert {name for name, text in sections().items() if text} == {"checkpoints", "drafter"}


def test_the_tiny_models_have_a_mean_only_over_every_task(sections, tmp_path):
    def mean_cells(speeds):
        parts = {"scaling": read_results(shipped.FIGURES / name)["parts"]["scaling"]}
        for task, speed in speeds.items():
            row = {"speedup": [speed] * 3, "rounds": [1.0], "accuracy": [1.0] * 3}
            rows = {"rows": dict.fromkeys([TWIN, NGRAM, SPECULATIVE, OVERLAPPED, DIFFUSION], row)}
            parts[task] = {"prompts": 5, "modes": {"eager": rows, "compiled": rows}}
        write_results(tmp_path / name, {"format": 1, "hardware": CPU, "parts": parts})
        lines = [line for line in sections()["tiny_speeds"].splitlines() if "Geometric mean" in line]
        return [word for line in lines for word in line.split() if word.endswith("x")]

    name = "bench-intel-xeon-processor-2-60ghz-2-threads.json"
    wins = {task: 8.0 for task in RACES if task not in ("story", "python")}
    assert mean_cells(wins) == []
    assert mean_cells(wins | {"story": 1 / 8, "python": 1 / 8}) == ["2.0x"] * 4


def test_calls(publish, monkeypatch):
    monkeypatch.setattr(jobs, "NGRAM_GRID", jobs.NGRAM_GRID[-2:])
    report, cells = publish("calls", 2)
    rows = report["rows"]
    verified = [TWIN, NGRAM, jobs.NGRAM_TREE, jobs.VERIFIED, jobs.TOKEN_BY_TOKEN]
    assert list(rows) == [*verified, jobs.UNVERIFIED, *jobs.CONVERTED]
    assert [rows[label]["same_as_twin"] for label in verified] == [2] * 5
    assert rows[jobs.VERIFIED]["tokens_per_pass"][0] > rows[NGRAM]["tokens_per_pass"][0] > 1
    assert [each["requests"] for each in report["declined"].values()] == [2, 2, 2]
    assert "llama_cpp is not installed" in report["absent"] and "onnxruntime_genai is not" in report["absent"]
    assert (cells["AR"], cells["llama.cpp Q4_0"]) == (f"{rows[jobs.VERIFIED]['speedup'][0]:.1f}x", "not run")
    assert cells["Answers"].startswith("same as AR's")


def test_pretrained(publish, monkeypatch):
    monkeypatch.setattr(drafting, "NEW_TOKENS", 6)
    report, cells = publish("pretrained", 1)
    greedy, sampled = report["greedy"]["rows"], report["sampled"]["rows"]
    assert list(sampled) == [*drafting.DECODERS, drafting.TOKEN_BY_TOKEN] and list(greedy) == [*sampled, TRANSFORMERS]
    assert [greedy[label]["same_as_ar"] for label in sampled] == [3] * 4
    assert greedy[drafting.DRAFTED]["tokens_per_pass"] > greedy[drafting.PLAIN]["tokens_per_pass"]
    assert list(report["over_lookup"]["by_kind"]) == ["all", "MT-Bench", "HumanEval", "GSM8K"]
    assert (cells["Speed over"], cells["llama.cpp Q8_0"]) == ("SmolLM2-135M, drafted", "not run")


def test_large_lead(sections, monkeypatch, tmp_path):
    monkeypatch.setattr(drafting, "NEW_TOKENS", 6)
    monkeypatch.setattr(drafting, "LARGE_MODEL", drafting.CHAT_MODEL)
    with skipped_without_downloads():
        report = PARTS["large_lead"].run("cpu", count=1)
    write_results(tmp_path / "large_lead.json", {"format": 1, "hardware": CPU, "parts": {"large_lead": report}})
    drafted, lookup = (report["rows"][label] for label in (drafting.DRAFTED, drafting.LOOKUP))
    lead = report["over_lookup"]["by_kind"]["all"]
    assert drafted["same"] == 3
    assert lead[0] == pytest.approx(drafted["tokens_per_second"] / lookup["tokens_per_second"])
    assert f"On 3 prompts, the drafter's greedy speed over lookup's is {lead[0]:.2f}x" in sections()["large_lead"]


def test_job(publish, monkeypatch, tmp_path, tiny):
    with skipped_without_downloads():
        pairs = [pair for pair in jobs.topv2_pairs() if len(pair["prompt"] + pair["answer"]) < 70][:200]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "topv2_pairs", lambda: pairs)
    few_steps = {"pretrained": str(tiny("llama")[0]), "minutes": None, "steps": 3}
    monkeypatch.setattr(jobs, "JOB_MODEL", jobs.JOB_MODEL | few_steps)
    monkeypatch.setattr(jobs, "JOB_DRAFTER", {"steps": 2, "width": 64, "layers": 1})
    report, cells = publish("job", 5)
    assert {name: run["steps"] for name, run in report["training"].items()} == {"model": 3, "drafter": 2}
    ours = report["rows"][LABELS["tree"]]
    assert report["prompts"] == 5 and ours["drafter"] and ours["accuracy"] == report["rows"][OWN_AR]["accuracy"]
    assert cells["AR"] == f"{ours['speedup'][0]:.1f}x"
