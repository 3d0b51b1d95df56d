"""Where a notebook's run writes, and what the committed files show to a reader with no kernel."""

import json
import re
import shutil
import time

import matplotlib
import nbformat
import pytest
import torch
from nbclient.exceptions import DeadKernelError
from PIL import Image

import dlm_helpers as dlm
from dlm_helpers import notebook
from dlm_helpers.cli import jupyter, main
from dlm_helpers.cli.jupyter import defaults_of, find_notebooks
from dlm_helpers.common.shipped import FIGURES
from dlm_helpers.display import Animation
from dlm_helpers.notebook import NotebookRun, attempt

every_notebook = pytest.mark.parametrize("path", find_notebooks([]), ids=lambda path: path.stem)


@pytest.fixture
def caller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with matplotlib.rc_context():
        yield tmp_path


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def kinds_in(cell):
    return [kind for output in cell.outputs for kind in output.get("data", {})]


def test_runs_that_begin_in_the_same_second_get_separate_folders(caller, monkeypatch):
    targets = []
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    monkeypatch.setattr(jupyter, "execute", lambda _, target, parameters: targets.append(target))
    assert [main(["run", "00"]) for _ in range(2)] == [0, 0] and targets[0].parent != targets[1].parent
    first, second = (NotebookRun("00", "quick", "cpu", 0, None) for _ in range(2))
    assert first.folder != second.folder


def test_a_quick_run_saves_in_its_own_folder_and_records_its_preset(caller):
    run, frame = NotebookRun("99", "quick", "cpu", 0, None), Image.new("RGB", (4, 4))
    run.save("race", Animation.of([frame], 50, frame, "A race"), [1])
    assert sorted(caller.rglob("*.*")) == [caller / run.folder / f"99_race.{kind}" for kind in ("gif", "json", "png")]
    assert json.loads((run.folder / "99_race.json").read_text())["preset"] == "quick"


def test_a_quick_run_uses_the_shipped_checkpoint_and_a_full_one_trains_in_its_own_folder(caller, programs, monkeypatch):
    monkeypatch.setattr(notebook, "train", lambda name, out, **_: out)
    quick, full = (NotebookRun("99", preset, "cpu", 0, preset).model("programs") for preset in ("quick", "full"))
    assert isinstance(quick, dlm.Model) and torch.equal(quick.network.embedding, programs.network.embedding)
    assert full.resolve() == caller.resolve() / "full" / "programs"


def test_a_full_run_takes_a_checkpoints_stages_in_turn(caller, monkeypatch):
    runs = []
    monkeypatch.setattr(notebook, "train", lambda name, start, out, **_: runs.append((name, start, out)))
    run = NotebookRun("99", "full", "cpu", 0, "full")
    last = run.folder_of("calls-ar")
    first, second = run.folder / "calls-ar", run.folder / "calls-stage2-ar"
    assert runs == [("calls-ar", None, first), ("calls-stage2-ar", first, second), ("calls-stage3-ar", second, last)]


def test_a_run_is_refused_the_committed_figures_as_its_folder(caller, monkeypatch, capsys):
    monkeypatch.setattr(jupyter, "execute", lambda *_: pytest.fail("the notebook ran"))
    assert main(["run", "00", "--preset", "quick", "--out", str(FIGURES)]) == 2
    assert "would overwrite" in capsys.readouterr().err


def test_an_exercise_may_be_blank_or_right_but_not_wrong(capsys):
    def blank():
        raise NotImplementedError

    def check(answer):
        assert answer() == 2

    attempt(check, blank)
    attempt(check, lambda: 2)
    with pytest.raises(AssertionError):
        attempt(check, lambda: 3)
    assert capsys.readouterr().out == "Not solved yet.\nCorrect.\n"


@every_notebook
def test_committed_figures_come_from_the_default_preset(path):
    pictures = [file for file in FIGURES.glob(f"{path.name[:2]}_*") if file.suffix != ".json"]
    assert {json.loads(file.with_suffix(".json").read_bytes())["preset"] for file in pictures} == {"default"}
    assert defaults_of(path)["preset"] == "default"
    assert all(file.with_suffix(".png").exists() for file in pictures)


@every_notebook
def test_each_animation_is_followed_by_a_still(path):
    cells = code_cells(path)
    for at in (at for at, cell in enumerate(cells) if "image/gif" in kinds_in(cell)):
        twins = [cell for cell in cells[at : at + 2] if re.search(r"filmstrip\(|\.still\b", cell.source)]
        assert any("image/png" in kinds_in(cell) for cell in twins), cells[at].source


@every_notebook
def test_no_committed_output_needs_a_script_and_none_is_an_objects_address(path):
    for data in (output.get("data", {}) for cell in code_cells(path) for output in cell.outputs):
        assert not re.search(r"<(script|style|canvas|object|embed)\b", data.get("text/html", ""))
        assert data.keys() != {"text/plain"} or not re.match(r"<Figure|<.* (object|at 0x)", data["text/plain"])


def test_an_edited_run_is_never_replaced_and_a_dead_kernel_stops_only_its_own_notebook(tmp_path, monkeypatch):
    def execute(notebook, target, parameters):
        shutil.copyfile(notebook, target)
        if notebook.name.startswith("00"):
            raise DeadKernelError("Kernel died")

    monkeypatch.setattr(jupyter, "execute", execute)
    command = ["run", "00", "01", "--out", str(tmp_path)]
    assert main(command) == main(command) == 1
    (second,) = tmp_path.glob("01*.ipynb")
    second.write_text(
        edited := second.read_text(encoding="utf-8").replace("import torch", "import mine"), encoding="utf-8"
    )
    assert main(command) == 2 and second.read_text(encoding="utf-8") == edited
