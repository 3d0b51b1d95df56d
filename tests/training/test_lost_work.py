"""A failure loses nothing that was finished, and one long row costs only itself."""

import os

import pytest
import torch
from helpers import TINY
from safetensors import SafetensorError

import dlm_helpers as dlm
from dlm_helpers.diffusion import Batch
from dlm_helpers.training import loop
from dlm_helpers.training.data import in_pieces


def test_overwriting_keeps_the_finished_model_until_its_successor_is_saved(book, tmp_path, monkeypatch):
    first = dlm.train(book, steps=2, out=tmp_path, **TINY)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "descend", lambda *_: 1 / 0)
        dlm.train(book, steps=3, out=tmp_path, overwrite=True, **TINY)
    assert torch.equal(dlm.train(book, steps=2, out=tmp_path, **TINY).network.embedding, first.network.embedding)
    assert dlm.train(book, steps=3, out=tmp_path, overwrite=True, **TINY).training["steps"] == 3


def test_a_long_row_is_a_piece_of_its_own_and_the_others_lose_their_padding():
    lengths = torch.tensor([20] * 15 + [1800])
    x0 = torch.arange(16 * 1800).view(16, 1800)
    batch = Batch(x0, torch.arange(1800) < lengths[:, None], 0, 1)
    pieces = in_pieces(batch)
    assert [tuple(piece.x0.shape) for piece in pieces] == [(15, 20), (1, 1800)]
    assert torch.equal(torch.cat([piece.x0[piece.scored] for piece in pieces]), x0[batch.scored])


def test_an_export_cleans_up_after_a_killed_one_and_works_in_the_current_folder(tiny, tmp_path, monkeypatch):
    model = dlm.load(tiny("llama")[0], "cpu")
    for name in ("out", ".out.dlm-partial"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "out")

    def full(*_, **__):
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr("transformers.PreTrainedModel.save_pretrained", full)
        model.save_pretrained(".")
    model.save_pretrained(".")
    assert (
        os.listdir(tmp_path) == ["out"]
        and dlm.load(".", "cpu").generate("a", 3).tokens == model.generate("a", 3).tokens
    )


def test_a_cached_model_loads_with_no_request(tiny, monkeypatch):
    config = str(tiny("llama")[0] / "config.json")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: config)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("a request was made"))
    assert dlm.load("owner/model", "cpu").recipe.pretrained == "owner/model"
