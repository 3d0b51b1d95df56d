"""What a writer may replace, and what it leaves behind."""

import json
import os
import shutil
import stat

import numpy as np
import pytest
from helpers import TINY

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.common.files import SCRATCH, write_tensors
from dlm_helpers.training.state import read_run

DRAFTER = {"steps": 1, "answer_tokens": 4, "code_windows": 0, "width": 64, "progress": False}
FOREIGN = {
    "a model": {"config.json": '{"model_type": "bert"}', "model.safetensors": "weights"},
    "weights alone": {"model.safetensors": "weights"},
    "a tokenizer": {"tokenizer.json": "{}"},
    "a saved state": {"resume.safetensors": "theirs"},
    "a drafter": {"drafter.json": "{}"},
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("held", FOREIGN)
def test_no_writer_replaces_another_programs_files_or_advises_it(book, tiny, tmp_path, held, overwrite):
    (theirs := tmp_path / "run-ar").mkdir()
    for name, text in FOREIGN[held].items():
        (theirs / name).write_text(text)
    before = contents(tmp_path)
    for write in (
        lambda: dlm.train(book, steps=1, out=theirs, overwrite=overwrite, **TINY),
        lambda: dlm.train_twins(book, steps=1, out=tmp_path / "run", overwrite=overwrite, **TINY),
        lambda: dlm.train_drafter(tiny("llama")[0], ["a"], out=theirs, overwrite=overwrite, **DRAFTER),
    ):
        with pytest.raises(FileExistsError, match="no run of this package wrote") as raised:
            write()
        assert "overwrite" not in str(raised.value).replace(str(tmp_path), "") and contents(tmp_path) == before


def test_a_model_and_a_drafter_never_share_a_folder(book, tiny, run_folders, tmp_path):
    dlm.train_drafter(tiny("llama")[0], ["a"], out=tmp_path / "drafter", **DRAFTER)
    with pytest.raises(FileExistsError, match="holds a drafter"):
        dlm.train(book, steps=1, out=tmp_path / "drafter", overwrite=True, **TINY)
    with pytest.raises(FileExistsError, match="holds a model"):
        dlm.train_drafter(tiny("llama")[0], ["a"], out=run_folders["ar"], overwrite=True, **DRAFTER)


def test_a_notebook_that_no_run_wrote_is_not_replaced(tmp_path, capsys):
    (tmp_path / "00_tour.ipynb").write_text("my notes")
    assert main(["run", "00", "--out", str(tmp_path)]) == 2 and "never replaced" in capsys.readouterr().err


def test_every_flag_takes_only_a_boolean(book, models, run_folders, tmp_path):
    calls = {
        lambda **flag: dlm.train(book, out=tmp_path, **flag): "overwrite progress compile shifted learned_positions",
        lambda **flag: dlm.train(book, out=tmp_path, shifted=True, **flag): "in_order",
        lambda **flag: dlm.train_twins(book, out=tmp_path, **flag): "overwrite progress",
        lambda **flag: dlm.train_drafter("owner/model", **flag): "overwrite progress",
        lambda **flag: dlm.load("programs", **flag): "compile",
        lambda **flag: dlm.compare(run_folders["ar"], book, **flag): "memory compile",
        models["ar"].generate: "chat sliding_window progress",
        dlm.Editing: "cache causal_first",
        dlm.Remasking: "by_confidence",
    }
    for call, names in calls.items():
        for name, value in ((name, value) for name in names.split() for value in ("no", 0)):
            with pytest.raises(ValueError, match=f"{name} must be True or False"):
                call(**{name: value})


def test_numpys_numbers_are_numbers(book, tmp_path):
    numbers = {"steps": np.int64(2), "learning_rate": np.float32(0.5), "seed": np.int32(1), "shifted": np.False_}
    model = dlm.train(book, out=tmp_path, **numbers, **TINY)
    decoder = dlm.Diffusion(block_size=np.int64(4), threshold=np.float32(0.5))
    ours = model.generate(
        "a", np.int64(6), temperature=np.float32(0.5), top_p=np.float32(1), seed=np.int64(3), decoder=decoder
    )
    assert (
        ours.tokens
        == model.generate("a", 6, temperature=0.5, seed=3, decoder=dlm.Diffusion(block_size=4, threshold=0.5)).tokens
    )


@pytest.mark.skipif(os.name != "posix", reason="there is no umask")
def test_every_file_follows_the_umask(book, tiny, tmp_path):
    before = os.umask(0o027)
    try:
        dlm.train(book, steps=1, out=tmp_path / "run", **TINY)
        dlm.load(tiny("llama")[0]).save_pretrained(tmp_path / "export")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in contents(tmp_path) if path.name != ".lock"} == {0o640}


def test_what_a_killed_save_left_is_removed_by_the_next_run(book, tmp_path):
    (scratch := tmp_path / SCRATCH.format("resume.safetensors")).mkdir()
    (scratch / ".tmpAb12Cd").write_text("half")
    dlm.train(book, steps=1, out=tmp_path, **TINY)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_twins_quote_the_users_own_minutes(book, tmp_path):
    dlm.train_twins(book, minutes=0.002, out=tmp_path / "run", **TINY)
    with pytest.raises(ValueError, match=r"minutes was 0\.002 and is now 0\.004"):
        dlm.train_twins(book, minutes=0.004, out=tmp_path / "run", **TINY)


def test_a_tilde_that_the_shell_left_is_expanded(book, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copy(book, tmp_path)
    assert main(["train", "~/book.txt", "--out=~/r", "--steps=1", "--size=nano", "--context=32"]) == 0
    assert main(["bench", "programs", "--eager", "--prompts=5", "--out=~/b"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "book.txt", "r"]


def test_a_run_that_the_first_reader_began_continues_on_the_data_as_it_was_read(tmp_path):
    def talk(n):
        turns = [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "no", "weight": 0}]
        return json.dumps({"system": "s", "messages": turns})

    (data := tmp_path / "data").mkdir()
    (data / "train.jsonl").write_text("\n".join(map(talk, range(150))))
    (data / "test.jsonl").write_text("\n".join(map(talk, range(150, 200))))
    as_then = [{"prompt": f"{n}?", "answer": "no"} for n in (*range(150, 200), *range(150))]
    first = dlm.train(as_then, steps=2, out=tmp_path / "run", **TINY)
    tensors, header = read_run(tmp_path / "run" / "resume.safetensors")
    del header["identity"]["reader"]
    write_tensors(tmp_path / "run" / "resume.safetensors", tensors, {"run": json.dumps(header)})
    assert dlm.train(data, steps=2, out=tmp_path / "run", **TINY).training["curve"] == first.training["curve"]
