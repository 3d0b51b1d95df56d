"""The benchmarks on public prompts, schemas and edits, with tiny random models."""

import ast
import json

import pytest
from dlm_helpers.bench.editing import LINES, NEW_NAME, edits
from dlm_helpers.bench.public_prompts import spread
from dlm_helpers.bench.schemas import bench_schemas, coverage, describe_schemas, is_valid

import dlm_helpers as dlm


def test_a_sample_is_spread_over_the_whole_set():
    assert spread(list(range(10)), 5) == [0, 2, 4, 6, 8]
    assert spread(list(range(3)), 5) == [0, 1, 2]


def test_each_edit_names_a_variable_of_a_long_function():
    chosen = list(edits())
    assert chosen
    for edit in chosen:
        assigned = {node.id for node in ast.walk(ast.parse(edit.source)) if isinstance(node, ast.Name)}
        assert edit.name in assigned and NEW_NAME not in assigned
        assert len(edit.source.splitlines()) in LINES


def test_coverage_counts_what_was_accepted_refused_and_valid(tiny):
    good = [{"type": "integer", "minimum": 3, "maximum": 7}, {"enum": ["a", None]}]
    bad = {"type": "array", "uniqueItems": True}
    report, accepted = coverage(dlm.load(tiny("llama")[0], "cpu"), [*good, bad])
    assert accepted == good and report["refused"] == {"uniqueItems": 1}
    assert (report["finished"], report["valid"]) == (2, 2)
    assert "Of 3 schemas, 66.7%" in describe_schemas(report | {"model": "tiny", "raced": 0, "rows": {}})
    assert not is_valid(good[0], json.dumps(8))


def test_a_folder_with_no_schemas_is_refused_before_any_download(tmp_path):
    with pytest.raises(ValueError, match="a folder of JSON Schemas"):
        bench_schemas("cpu", folder=tmp_path)
