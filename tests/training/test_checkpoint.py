import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from dlm_helpers.bench.objectives import stored_objectives
from dlm_helpers.bench.races import RACES
from dlm_helpers.bench.results import stored_results
from published import skipped_without_downloads

import dlm_helpers as dlm
from dlm_helpers.common.shipped import CHECKPOINTS
from dlm_helpers.measure.comparison import is_weaker
from dlm_helpers.training.checkpoint import load_checkpoint, save_checkpoint, total_positions
from dlm_helpers.training.recipes import stages_of

FILES = ["config.json", "model.safetensors", "tokenizer.json", "ngrams.safetensors"]


@pytest.fixture
def folder(run_folders, tmp_path):
    return shutil.copytree(run_folders["joint"], tmp_path / "programs")


def test_a_checkpoint_round_trips_and_holds_no_path(folder, tmp_path, book):
    first = load_checkpoint(folder)
    save_checkpoint(first, tmp_path / "again")
    shutil.copy(folder / "resume.safetensors", tmp_path / "again")
    second = load_checkpoint(tmp_path / "again")
    torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)
    apart = {"weights": {}, "tokenizer": None, "prompts": None}
    assert first.ngrams and replace(first, **apart) == replace(second, **apart)
    assert book.parent.name not in (folder / "config.json").read_text()


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_short_or_missing_is_named(tmp_path, name):
    folder = shutil.copytree(CHECKPOINTS / "programs", tmp_path / "programs")
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        dlm.load(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        dlm.load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config.update(format=2), "format 2.*upgrade"),
        (lambda config: config.pop("recipe"), "lacks the key 'recipe'"),
        (lambda config: config["network"].pop("rope_theta"), "lacks the key 'rope_theta'"),
        (lambda config: config["recipe"].pop("objective"), "lacks the key 'objective'"),
        (lambda config: config["network"].update(mlp_width=8), "layers.0.down is"),
    ],
)
def test_a_bad_configuration_is_named(folder, change, cause):
    change(config := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        dlm.load(folder)


def test_a_missing_tensor_is_named(folder):
    weights = load_checkpoint(folder).weights
    del weights["layers.1.qkv"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks the tensor layers\.1\.qkv"):
        dlm.load(folder)


def test_a_bare_shipped_name_means_the_shipped_model_and_a_path_means_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert dlm.load("programs").task is not None
    assert dlm.load("./programs").task is None and dlm.load(Path("programs")).task is None
    with pytest.raises(FileNotFoundError, match=r"neither a folder nor a shipped checkpoint.*python-ar"):
        dlm.load("progams")


SHIPPED = sorted(folder.name for folder in CHECKPOINTS.iterdir())


def shipped(name):
    with skipped_without_downloads():
        return load_checkpoint(CHECKPOINTS / name)


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_checkpoint_is_its_recipes_finished_run(name):
    checkpoint = shipped(name)
    assert checkpoint.recipe == dlm.RECIPES[stages_of(name)[-1]].as_stored() and checkpoint.training["finished"]


def test_sudoku_has_no_twin_and_so_is_in_no_published_race():
    assert shipped("sudoku").config != shipped("sudoku-ar").config and "sudoku" not in RACES
    assert is_weaker(shipped("sudoku-ar").training, shipped("sudoku").training)  # so `compare` gives no verdict
    assert not any("sudoku" in results["parts"] for results in stored_results().values())


@pytest.mark.parametrize("name", [name for name in SHIPPED if not name.endswith("-ar") and name != "sudoku"])
def test_each_twin_is_fair(name):
    model, twin = shipped(name), shipped(f"{name.partition('-')[0]}-ar")
    assert (model.config, model.tokenizer.to_json()) == (twin.config, twin.tokenizer.to_json())
    assert model.base == twin.base
    if name != "calls-converted":  # the twin's last stage adds requests to decline
        assert model.training["data"] == twin.training["data"]
    if name == "python-mdlm":  # the twin had less compute, but beats the AR runs that had this recipe's
        curves = [run["curve"] for run in stored_objectives()["runs"] if run["name"] == "AR"]
        assert twin.training["curve"][-1]["bits_per_byte"] < min(bits for curve in curves for _, bits in curve)
    else:
        assert total_positions(twin.training) >= total_positions(model.training)


def test_a_format_1_checkpoint_opens_and_writes_what_it_did():
    """Never regenerate this folder: every later version must open it."""
    model = dlm.load(Path(__file__).with_name("format1"), "cpu")
    assert model.bits_per_byte("the cat sees a dog.") == pytest.approx(1.43896, rel=1e-4)
    assert model.generate("the cat", 12, decoder="diffusion").text.startswith(" dog.")
    assert (model.recipe.objective, model.training["steps"]) == ("joint", 150) and model.decoder("ngram").table
