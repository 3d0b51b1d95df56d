"""The benchmarks on public prompts, schemas and edits, with tiny random models."""

import json

import pytest
from dlm_helpers.bench.drafting import EDITS, NEW_NAME, edits
from dlm_helpers.bench.public_prompts import spread
from dlm_helpers.bench.schemas import bench_schemas, coverage, describe_schemas, is_valid

import dlm_helpers as dlm
from dlm_helpers.text import stdlib_corpus


def test_a_sample_is_spread_over_the_whole_set():
    assert spread(list(range(10)), 5) == [0, 2, 4, 6, 8]
    assert spread(list(range(3)), 5) == [0, 1, 2]


def function_of(lines):
    """It uses `len` most, and then `items`, but assigns only `rare` and `total`."""
    return "\n".join(["def f(items):", "    rare = 0", *["    total = len(items) + len(items)"] * (lines - 2)])


def test_an_edit_renames_the_most_used_variable_of_a_function_of_55_to_65_lines():
    chosen = list(edits(["\n\n".join(map(function_of, (54, 55, 65, 66))), "x = 1"]))
    assert chosen == [(function_of(55), "total"), (function_of(65), "total")]
    assert function_of(55) in chosen[0].prompt and "`total` renamed to `renamed`" in chosen[0].prompt


def test_the_standard_library_has_enough_edits_and_none_holds_its_own_answer():
    chosen = list(edits(stdlib_corpus().test))[:EDITS]
    assert len(chosen) == EDITS and not any(NEW_NAME in edit.source for edit in chosen)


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
        bench_schemas("cpu", schemas=tmp_path)
