import importlib

import matplotlib.pyplot as plt
import pytest

from dlm_helpers.cli.jupyter import own_kernel
from dlm_helpers.common.shipped import NOTEBOOKS
from dlm_helpers.measure import gather
from dlm_helpers.notebook import NotebookRun


def test_rows_carry_their_run_and_a_cell_run_twice_counts_once(tmp_path):
    for seed in (0, 1):
        run = NotebookRun("05", "quick", "cpu", seed, str(tmp_path / f"seed-{seed}"), rule="my.py:mine")
        for value in (9, seed):
            run.record({"passes": value, "accuracy": (0.5, 0.4, 0.6)}, ["some text", seed], setting=4)
    rows = gather(tmp_path)
    assert [(row["run"], row["seed"], row["metric"], row["value"], row["high"]) for row in rows] == [
        ("seed-0", 0, "passes", 0, None),
        ("seed-0", 0, "accuracy", 0.5, 0.6),
        ("seed-1", 1, "passes", 1, None),
        ("seed-1", 1, "accuracy", 0.5, 0.6),
    ]
    assert {(row["parameter_rule"], row["setting"], row["hardware_device"]) for row in rows} == {
        ("my.py:mine", 4, "cpu")
    }
    assert len({row["data_sha256"] for row in rows}) == 2


def test_no_rows_or_a_damaged_one_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no"):
        gather(tmp_path)
    (tmp_path / "05_rows.jsonl").write_text('{"value": 1}\n\n{"val')
    with pytest.raises(ValueError, match=r"line 3 of .*05_rows"):
        gather(tmp_path)


def test_the_example_sweeps_a_rules_seeds_into_one_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(NOTEBOOKS)
    sweep = importlib.import_module("sweep")
    monkeypatch.setattr(sweep, "RULES", ("spread_out",))  # each rule takes a minute
    with own_kernel(), plt.rc_context():
        sweep.run_notebooks("quick", 2, tmp_path / "sweep")
        sweep.plot(tmp_path / "sweep")
    rows = [row for row in gather(tmp_path) if row["metric"] == "judge_bits_per_byte" and row["setting"] == 8]
    assert len({(row["rule"], row["seed"]) for row in rows}) == len({row["value"] for row in rows}) == 2
    mean = sum(row["value"] for row in rows) / 2
    assert f"spread_out(8): {mean:.2f} (" in capsys.readouterr().out
    assert (tmp_path / "sweep" / "sweep.png").stat().st_size > 10_000
