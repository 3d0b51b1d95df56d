import pytest

from dlm_helpers.cli import main
from dlm_helpers.cli.jupyter import find_notebooks


@pytest.mark.parametrize("number", [path.name[:2] for path in find_notebooks([])])
def test_a_notebook_runs_at_the_quick_preset(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["run", number, "--preset", "quick", "--out", "out"]) == 0
    assert list(tmp_path.glob(f"out/*/{number}_*.png"))
