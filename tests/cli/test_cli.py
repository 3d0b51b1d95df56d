import json
import os
from pathlib import Path

import nbformat
import pytest
from dlm_helpers.bench.races import workload

import dlm_helpers as dlm
from dlm_helpers.cli import jupyter, main
from dlm_helpers.common.shipped import FIGURES, NOTEBOOKS
from dlm_helpers.notebook import NotebookRun

PARAMETERS = 'preset = "default"\noutput_dir = None\nprompt = "hello"\nshow = True\ncount = 1\nsource = None'


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Makes a notebook in one folder, with the caller in another."""
    (tmp_path / "caller").mkdir()
    monkeypatch.chdir(tmp_path / "caller")

    def make(*sources):
        cells = [nbformat.v4.new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})]
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        cells += map(nbformat.v4.new_code_cell, sources)
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "99_own.ipynb")
        return str(tmp_path / "99_own.ipynb")

    return make


def printed(path):
    return "".join(
        output.get("text", "") for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", ())
    )


def test_parameters_keep_their_types_and_the_kernel_is_this_environments(notebook, tmp_path, monkeypatch):
    (rival := tmp_path / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    (rival / "kernel.json").write_text(
        json.dumps({"argv": ["no-such-python"], "display_name": "Other", "language": "python"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    Path("notes.txt").write_text("found")
    path = notebook("print([preset, prompt, show, count, open(source).read()])")
    given = ["-p", "prompt", "2024", "-p", "show", "false", "-p", "count", "3", "-p", "source", "notes.txt"]
    assert main(["run", path, "--preset", "quick", "--out", "out", *given]) == 0
    assert printed("out/99_own.ipynb") == "['quick', '2024', False, 3, 'found']\n"
    assert os.environ["JUPYTER_PATH"] == str(tmp_path / "jupyter")


def test_a_prompt_stays_text_and_two_runs_get_separate_folders(notebook):
    path, prompt = notebook("print(prompt)"), '"""\\n{x} $HOME 🙂\n\' '
    assert [main(["run", path, "-p", "prompt", prompt]) for _ in range(2)] == [0, 0]
    assert [printed(run) for run in Path("runs").glob("*/99_own.ipynb")] == [prompt + "\n"] * 2


def test_a_failing_cell_fails_the_run_and_the_notebook_is_kept(notebook, capsys):
    assert main(["run", notebook("print('before')", "1 / 0"), "--out", "out"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err and printed("out/99_own.ipynb") == "before\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "00", "-p", "promt", "x"], "no parameter 'promt'; there are: preset"),
        (["run", "00", "-p", "seed", "one"], "seed must be of type int"),
        (["run", "42"], "no notebook '42'"),
        (["run", "00", "--preset", "quick", "--out", str(NOTEBOOKS)], "would overwrite"),
        (["run", "00", "--preset", "quick", "--publish"], "default preset"),
        (["train", "missing.txt"], "missing.txt"),
        (["train", "programs", "--steps", "0"], "steps must be"),
        (["bench", "poems"], "no benchmark 'poems'"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_written(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_notebook_never_writes_into_the_committed_figures():
    with pytest.raises(ValueError, match="committed figures"):
        NotebookRun("00", "quick", "cpu", 0, str(FIGURES))


def test_train_makes_a_checkpoint_that_loads(book, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", str(book), "--objective", "mdlm", "--steps", "2", "--size", "nano", "--context", "32"]) == 0
    assert dlm.load("runs/book-mdlm").training["steps"] == 2 and "bits/byte" in capsys.readouterr().out


def test_bench_writes_quality_beside_every_speed(tmp_path, capsys, monkeypatch):
    def shorter(name, *rest):
        prompts, options = workload(name, *rest)
        return prompts, options | ({"max_new_tokens": 8} if name == "python" else {})

    monkeypatch.setattr("dlm_helpers.bench.races.workload", shorter)
    for part in ("sudoku", "python"):
        assert main(["bench", part, "--eager", "--prompts", "5", "--out", str(tmp_path)]) == 0
    (file,) = tmp_path.glob("bench-*.json")
    parts = json.loads(file.read_text())["parts"]
    for part, quality in (("sudoku", "accuracy"), ("python", "judge_bits_per_byte")):
        rows = parts[part]["modes"]["eager"]["rows"]
        assert {"AR twin", "AR twin + n-gram drafts", "diffusion alone"} <= rows.keys()
        assert all(quality in row for row in rows.values()) and rows["AR twin"]["speedup"] == [1, 1, 1]
    assert "Tokens/pass" in capsys.readouterr().out


def test_outside_a_checkout_lab_opens_a_copy_and_keeps_edits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jupyter, "IN_CHECKOUT", False)
    tour = jupyter.lab_folder() / "notebooks" / "00_tour.ipynb"
    assert tour.is_relative_to(tmp_path.resolve()) and tour.read_bytes() == (NOTEBOOKS / tour.name).read_bytes()
    tour.write_text("edited")
    jupyter.lab_folder()
    assert tour.read_text() == "edited"
