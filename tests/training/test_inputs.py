"""What a run reads: the user's file, its own saved state, and its noise."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from helpers import PROSE, TINY

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.common.shipped import DRAFTERS
from dlm_helpers.drafter.files import load_drafter
from dlm_helpers.training.loop import Ranks
from dlm_helpers.training.trainer import ModelTrainer


def assert_same_weights(first, second):
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_trains_the_same_model(book, tmp_path, encoding):
    (saved := tmp_path / "saved.txt").write_bytes(PROSE.replace("\n", "\r\n").encode(encoding))
    clean, other = (dlm.train(file, steps=1, out=tmp_path / file.stem, **TINY) for file in (book, saved))
    assert clean.tokenizer.to_json() == other.tokenizer.to_json()
    assert_same_weights(clean, other)


@pytest.mark.parametrize("text", ["", "0123456789"])
def test_too_short_a_file_is_refused_before_anything_is_written(tmp_path, text):
    (file := tmp_path / "short.txt").write_text(text)
    with pytest.raises(ValueError, match="at least 1000"):
        dlm.train(file, steps=1, out=tmp_path / "run", **TINY)
    assert not (tmp_path / "run").exists()


def test_a_path_reaches_a_folder_of_text_that_is_named_like_a_recipe(book, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "programs").mkdir()
    shutil.copy(book, folder)
    assert dlm.train("./programs", steps=1, out="mine", **TINY).task is None
    assert dlm.training.defaults.recipe_for("programs", {}) == dlm.RECIPES["programs"]


def test_training_again_over_a_run_gives_the_same_model(book, tmp_path):
    first, second = (dlm.train(book, steps=3, out=tmp_path, overwrite=True, **TINY) for _ in range(2))
    assert_same_weights(first, second)
    assert first.training["positions"] == second.training["positions"]


def test_each_rank_and_step_draws_its_own_noise(book, monkeypatch):
    def recording(network, batch, generator):
        draws.append(torch.rand((), generator=generator).item())
        return network(batch.x0).mean()

    shape = {name: TINY[name] for name in ("size", "context", "vocab_size", "batch_size")}
    trainer, draws = ModelTrainer(dlm.Recipe(file=str(book), steps=2, accumulate=2, **shape), torch.device("cpu")), []
    trainer.loss = recording
    monkeypatch.setattr(Ranks, "all_reduce", lambda *_: None)
    for step in range(2):
        for ranks in (Ranks(), Ranks(0, 2), Ranks(1, 2)):
            trainer.ranks, trainer.state.progress.steps = ranks, step
            trainer.compute_gradient()
    assert draws[:2] == draws[2:4] and draws[4:6] == draws[6:] and len(set(draws)) == 4


def test_a_saved_state_that_is_cut_short_is_named_and_not_started_afresh(book, run_folders, tmp_path):
    state = shutil.copytree(run_folders["joint"], tmp_path / "run") / "resume.safetensors"
    state.write_bytes(state.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"resume\.safetensors is damaged"):
        dlm.train(book, steps=40, out=state.parent, **TINY)


def test_a_drafter_with_a_missing_tensor_or_cut_short_is_named(tmp_path):
    folder = shutil.copytree(DRAFTERS / "smollm2-135m-instruct", tmp_path / "drafter")
    target = SimpleNamespace(**json.loads((folder / "drafter.json").read_text())["target"])
    target.whole_fingerprint = lambda: target.whole
    weights = safetensors.torch.load((path := folder / "drafter.safetensors").read_bytes())
    del weights["bias"]
    safetensors.torch.save_file(weights, path)
    with pytest.raises(ValueError, match="lacks the tensor bias"):
        load_drafter(folder, target)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"drafter\.safetensors is damaged"):
        load_drafter(folder, target)


@pytest.mark.parametrize("kind", ["sedd", "uniform", "mdlm-editor", "joint-editor"])
def test_a_score_model_or_an_editor_scores_every_byte_of_a_long_text(run_folders, kind):
    model, text = dlm.load(run_folders[kind], "cpu"), PROSE[:250] + "中文" * 4
    model.network.final_norm.zero_()  # now a uniform predictor
    bits = len(model.tokenizer.encode(text)) * math.log2(model.tokenizer.end_id + 1)
    assert model.bits_per_byte(text, draws=256) == pytest.approx(bits / len(text.encode()), rel=0.05)


@pytest.mark.parametrize(("objective", "bound"), [("ar", False), ("mdlm", True)])
def test_the_command_says_at_most_only_of_a_bound(book, tmp_path, capsys, objective, bound):
    sizes = "--steps 1 --size nano --context 32 --batch-size 4 --vocab-size 330".split()
    assert main(["train", str(book), "--objective", objective, "--out", str(tmp_path), *sizes]) == 0
    assert ("Held out: at most" in capsys.readouterr().out) == bound
