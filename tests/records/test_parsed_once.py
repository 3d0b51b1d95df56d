"""Each call parses a user's file once, in bounded memory, and keeps nothing of it for the next."""

import shutil
import tracemalloc

import pytest
from helpers import TINY

import dlm_helpers as dlm
from dlm_helpers.records import splits, tables
from dlm_helpers.records.splits import SplitData, read_as_trained

QUICK = {"prompts": 5, "batch_sizes": (), "memory": False, "decoders": ["diffusion"], "device": "cpu"}


def write_pairs(path, header="prompt,answer", factor=2):
    path.write_text(header + "\n" + "".join(f"Scale {n}.,{factor * n}\n" for n in range(200)))
    return path


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DLM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def parses(monkeypatch):
    """The paths of the CSV files that have been parsed."""
    paths = []

    def counted(path, *arguments):
        paths.append(path)
        return tables.csv_rows(path, *arguments)

    monkeypatch.setitem(tables.READERS, ".csv", counted)
    return paths


@pytest.fixture
def spools(monkeypatch):
    """The files that have held records, all of which go to the disk."""
    files, make = [], splits.SpooledTemporaryFile

    def recorded(size, **options):
        files.append(make(1, **options))
        return files[-1]

    monkeypatch.setattr(splits, "SpooledTemporaryFile", recorded)
    return files


@pytest.mark.parametrize("published", [False, True])
def test_train_twins_and_compare_each_parse_once_and_leave_no_records(published, tiny, parses, spools, tmp_path):
    file = write_pairs(tmp_path / "pairs.csv")
    settings = {"pretrained": tiny("llama")[0], "lora": 2, "progress": False, "device": "cpu"} if published else TINY
    dlm.train_twins(file, steps=1, out=tmp_path / "run", **settings)
    assert parses == [file]
    for name in ("run", "run-ar"):  # a shared model's n-grams are counted again from the data
        (tmp_path / name / "resume.safetensors").unlink()
    shutil.rmtree(tmp_path / "cache" / "tokens")
    dlm.compare(tmp_path / "run", file, **QUICK | {"decoders": ["ngram", "diffusion"]})
    assert parses == [file] * 2
    assert len(spools) == 2 and all(each.closed for each in spools)


def test_train_parses_once_and_sees_a_file_that_changed_between_calls(parses, tmp_path):
    def loss(network, batch, generator, examples):
        seen.extend(examples)
        return dlm.diffusion.ar_loss(network, batch)

    data = dlm.Data(tmp_path / "pairs.csv")
    for calls, factor in enumerate((2, 3), 1):
        write_pairs(data.source, factor=factor)
        seen = []
        dlm.train(data, objective="ar", loss=loss, steps=1, out=tmp_path / str(factor), **TINY)
        assert len(parses) == calls
        assert seen and all(int(each.answer) == factor * int(each.prompt[6:-1]) for each in seen)


@pytest.mark.parametrize("factor", [2, 3])
def test_remembered_columns_cost_no_second_parse_of_the_runs_data_or_of_other_data(factor, parses, tmp_path):
    file = write_pairs(tmp_path / "pairs.csv", "q,a")
    named = {"prompt": "q", "answer": "a"}
    record = {"sha256": SplitData(dlm.Data(file, **named), 0.1).sha256, "reader": 3, "named_columns": named}
    assert read_as_trained(dlm.Data(write_pairs(file, "q,a", factor)), 0.1, record).pairs == 200
    assert len(parses) == 2


def test_records_are_deleted_after_a_bad_row_and_after_a_failed_run(spools, tmp_path):
    file = write_pairs(tmp_path / "pairs.csv")
    with pytest.raises(ZeroDivisionError) as failed:
        dlm.train(file, loss=lambda *_: 1 / 0, steps=1, out=tmp_path / "run", **TINY)
    file.write_text(file.read_text() + "a,b,c\n")
    with pytest.raises(ValueError, match="3 cells") as refused:
        dlm.train(file, steps=1, out=tmp_path / "other", **TINY)
    assert failed.tb and refused.tb  # a notebook keeps these, and with them every local variable
    assert [each.closed for each in spools] == [True, True]


def test_large_data_is_not_held_in_memory(spools, tmp_path):
    (file := tmp_path / "large.txt").write_text("some words " * 2_000_000)
    tracemalloc.start()
    try:
        divided = SplitData(dlm.Data(file), 0.1)
        characters = sum(len(text) for _, (text, _) in divided)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert characters == 22_000_000 and peak < characters / 3
    assert all(first == second for first, second in zip(divided, divided, strict=True))


def test_data_is_read_where_the_cache_cannot_be_written(spools, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert len(list(SplitData(dlm.Data(write_pairs(tmp_path / "pairs.csv")), 0.1))) == 200
