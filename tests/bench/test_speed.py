import csv
import json
import time
from collections import Counter

import pytest
import torch
from dlm_helpers.bench.costs import by_batch, by_length, trace
from dlm_helpers.bench.drafting import DRAFTED, PLAIN
from dlm_helpers.bench.parts import describe_part
from dlm_helpers.bench.peers import TRANSFORMERS
from dlm_helpers.bench.races import our_entry, workload
from dlm_helpers.bench.resources import bench_limits, peak_of_entry
from dlm_helpers.bench.results import open_results, read_results, result_path, write_results
from helpers import random_network
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dlm_helpers.bench import costs, resources
from dlm_helpers.common.devices import peak_megabytes
from dlm_helpers.common.shipped import FIGURES
from dlm_helpers.measure.lineup import SPECULATIVE, TWIN
from dlm_helpers.measure.memory import peak_alone
from dlm_helpers.model import Model
from dlm_helpers.transformer import Runner, Transformer, TransformerConfig

CPU = {"device": "cpu", "processor": "Intel(R) Xeon(R) CPU @ 2.20GHz", "threads": 2, "torch": "2.13.0"}


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_passes_arithmetic_is_what_pytorch_counts(tokens):
    network = random_network(input_only=2)
    one_pass = costs.passes_of(Runner(network), [tokens])[tokens]
    with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        one_pass()
    assert counter.get_total_flops() == costs.pass_flops(network.config, tokens)


def test_the_sizes_are_named_for_their_parameters():
    with torch.device("meta"):
        networks = [Transformer(TransformerConfig(**shape), seed=None) for shape in costs.SHAPES.values()]
    named = [float(name[:-1]) * {"M": 1e6, "B": 1e9}[name[-1]] for name in costs.SHAPES]
    assert [sum(each.numel() for each in network.parameters()) for network in networks] == pytest.approx(
        named, rel=0.12
    )


def test_a_trace_has_every_pass_and_the_tokens_that_it_read():
    (prompt,), options = workload("programs", "test", 1)
    twin = our_entry("programs", TWIN, "cpu", False)
    passes, seconds = trace(twin, prompt, **options)
    given = len(twin.model.tokenizer.encode_prompt(prompt, reply=True))
    assert [tokens for tokens, _ in passes] == [given] + [1] * (twin(prompt).passes - 1)
    assert seconds > sum(each for _, each in passes)


def test_scaling_counts_each_rows_tokens_and_passes():
    alone, together = by_batch("cpu", sizes=(1, 2), least=2).values()
    assert all(
        together[label]["tokens_per_pass"] == pytest.approx(row["tokens_per_pass"], rel=0.1)
        for label, row in alone.items()
    )
    assert [row["tokens_per_pass"] for row in by_length("cpu", lengths=[32])["32"].values()] == [1, 2, 8, 32]


def test_memory_of_a_peer_that_cannot_run_is_none_and_our_own_failure_is_an_error():
    request = {"compile": False, "device": "cpu", "prompts": [], "options": {}}
    assert peak_alone(peak_of_entry, False, name="sudoku", label=TRANSFORMERS, **request) is None
    with pytest.raises(ChildProcessError, match="cannot use the speculative decoder"):
        peak_alone(peak_of_entry, False, name="sudoku", label=SPECULATIVE, **request)


def test_a_result_file_is_named_for_its_hardware_and_keeps_its_other_parts(tmp_path):
    path = result_path(tmp_path, CPU)
    assert path.name == "bench-intel-xeon-cpu-2-20ghz-2-threads.json" and result_path(path, CPU) == path
    assert result_path(tmp_path, CPU | {"device": "NVIDIA H100 80GB/HBM3"}).name == "bench-nvidia-h100-80gb-hbm3.json"
    write_results(path, open_results(path, CPU) | {"parts": {"costs": 1}})
    assert open_results(path, CPU)["parts"] == {"costs": 1}
    with pytest.raises(FileExistsError, match=r"torch 2\.13\.0, not 2\.14"):
        open_results(path, CPU | {"torch": "2.14"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_result_file_is_read_however_it_was_saved(tmp_path, encoding):
    results = {"format": 1, "hardware": CPU, "parts": {"modèle on café.csv": {"prompts": 5}}}
    (path := tmp_path / "mine.json").write_text(json.dumps(results, ensure_ascii=False), encoding=encoding)
    added_to = open_results(path, CPU)
    added_to["parts"]["startup"] = {"seconds": 2.5}
    write_results(path, added_to)
    assert read_results(path)["parts"] == {"modèle on café.csv": {"prompts": 5}, "startup": {"seconds": 2.5}}


def test_a_file_of_a_later_format_is_refused(tmp_path):
    write_results(path := tmp_path / "mine.json", {"format": 2, "hardware": CPU, "parts": {"calls": "anything"}})
    with pytest.raises(ValueError, match="has format 2"):
        read_results(path)


def leaves(value):
    return [leaf for each in value.values() for leaf in leaves(each)] if isinstance(value, dict) else [value]


def test_parts_in_earlier_layouts_are_described_and_added_to_and_lose_nothing(tmp_path):
    one = [1.0, 1.0, 1.0]
    tuned = {"flash_attention": True, "lookup": 4}
    ratios = dict.fromkeys(["accuracy", "accuracy_over_twin", "tokens_per_pass", "speedup", "default_over_it"], one)
    calls = {"prompts": 5, "default": TWIN, "ngram_settings": {"draft_length": 4, "shortest_own": 2}}
    calls["llama_cpp"] = {"version": "0.3", "instruction_sets": ["AVX"], "Q8_0": tuned, "Q4_0": tuned}
    calls["rows"] = {TWIN: ratios | {"median_seconds": 0.5}}
    row = {"speedup": one, "tokens_per_second": 10.0, "by_kind": {"all": one, "chat": one}, "identical": 37}
    greedy = {"repeated": 0.1, "rows": {PLAIN: row, DRAFTED: row | {"tokens_per_second": 15.0}}}
    pretrained = {"model": "m", "prompts": 40, "max_new_tokens": 64, "greedy": greedy, "sampled": greedy}
    pretrained |= {"lookup_ceiling": 1.27, "llama_cpp": {"version": "0.2"}}
    earlier = {"calls": calls, "pretrained": pretrained}
    write_results(path := tmp_path / "mine.json", {"format": 1, "hardware": CPU, "parts": earlier})

    results = open_results(path, CPU)
    results["parts"]["startup"] = {"seconds": 2.5}
    write_results(path, results)
    assert read_results(path) == results
    assert not Counter(map(repr, leaves(earlier))) - Counter(map(repr, leaves(results["parts"])))
    assert "lookups of 4 by 2-grams" in describe_part("calls", results["parts"]["calls"])
    text = describe_part("pretrained", results["parts"]["pretrained"])
    assert "`m` in fp32" in text and "1.50x cached AR" in text


def test_every_part_of_every_committed_result_is_described():
    paths = [path for path in FIGURES.glob("*.json") if not path.name[0].isdigit()]
    texts = [describe_part(*part) for path in paths for part in read_results(path)["parts"].items()]
    assert len(texts) > len(paths) > 10 and all(texts)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"format": 1, "hard', '{"format": "1", "hardware": {}, "parts": {}}']
)
def test_another_file_is_refused_by_name(tmp_path, text):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(ValueError, match=r"mine\.json is not a result file"):
        open_results(path, CPU)


def test_the_limits_are_measured_in_new_processes(monkeypatch):
    monkeypatch.setattr(resources, "load", lambda *_: pytest.fail("it ran in this process"))
    began = time.perf_counter()
    report = bench_limits("cpu", {"prompts": [3]})
    (cost,) = report["costs"]
    assert 0 < cost["seconds"] < (time.perf_counter() - began) / 2  # starting up is not counted
    assert bool(cost["peak_megabytes"]) == bool(peak_megabytes())
    cost |= {"seconds": 1.5, "peak_megabytes": 1234.0}
    cells = describe_part("limits", report).splitlines()[-1].strip("| ").split("|")
    assert [cell.strip() for cell in cells] == ["3 prompts to `generate`", "1.5", "500.00", "1,234"]


def test_a_limit_runs_as_many_prompts_and_rows_as_it_reports(monkeypatch):
    seen = []
    generate, train = Model.generate, resources.train

    def counted_generate(model, prompts, **options):
        seen.append(len(outputs := generate(model, prompts, **options)))
        return outputs

    def counted_train(path, **options):
        with path.open(encoding="utf-8", newline="") as file:
            seen.append(len({row["prompt"] for row in csv.DictReader(file)}))
        seen.append(train(path, **options, size="nano").training["steps"])

    monkeypatch.setattr(Model, "generate", counted_generate)
    monkeypatch.setattr(resources, "train", counted_train)
    resources.cost_of_limit("prompts", 3, "cpu")
    resources.cost_of_limit("rows", 1100, "cpu")  # more than the 1,000 examples that it repeats
    assert seen == [3, 1100, 1]
