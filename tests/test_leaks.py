"""Nothing of a user's leaves the machine, or goes into the files that they are told to share."""

import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import dlm_helpers as dlm
from dlm_helpers.common.hub import is_hub_name

PAIRS = [
    {"prompt": f"status {n} {row}", "answer": f"Record {4800 + n} is overdue."} for n in range(40) for row in "abc"
]
QUIET = {"progress": False, "device": "cpu"}


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_onnx_runtimes_telemetry_is_off_before_it_is_imported_unless_the_user_chose(given, expected):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    code = "import os, sys, dlm_helpers; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [expected, "False"]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    dlm.train(PAIRS, pretrained=tiny("llama")[0], objective="ar", lora=2, steps=1, out=folder, **QUIET)
    return folder


def test_a_shared_run_has_no_ngrams_and_no_path_and_compare_counts_them_again(run, tiny, tmp_path, monkeypatch):
    table = dlm.load(run, "cpu").traits.ngrams
    shared = shutil.copytree(run, tmp_path / "shared", ignore=shutil.ignore_patterns("resume.*", ".*"))
    assert table and sorted(os.listdir(shared)) == ["config.json", "model.safetensors"]
    assert str(tiny("llama")[0].parent) not in (shared / "config.json").read_text()
    model = dlm.load(shared, "cpu")
    assert not model.traits.ngrams
    assert dlm.measure.evaluation.Evaluation([model], PAIRS, None, 5, 0).ngrams(model) == table

    monkeypatch.setenv("DLM_CACHE", str(tmp_path / "another machine's"))
    with pytest.raises(FileNotFoundError, match="give base="):
        dlm.load(shared, "cpu")
    dlm.load(shared, "cpu", base=tiny("llama")[0])
    assert dlm.load(shared, "cpu").recipe.lora == 2


def test_a_finished_drafter_keeps_no_prompt_and_is_not_trained_again(tiny, tmp_path, monkeypatch):
    settings = {"steps": 2, "width": 64, "code_windows": 0, "answer_tokens": 4, "out": tmp_path, **QUIET}
    dlm.train_drafter(tiny("llama")[0], ["a secret"], **settings)
    assert {name for name in os.listdir(tmp_path) if name[0] != "."} == {
        "drafter.json",
        "drafter.safetensors",
        "resume.safetensors",
    }
    monkeypatch.setattr("dlm_helpers.drafter.training.DrafterTrainer", None)
    assert dlm.train_drafter(tiny("llama")[0], ["a secret"], **settings).drafter


def test_a_drafter_knows_its_model_by_all_the_weights(tiny, tmp_path):
    from safetensors.torch import save_file

    settings = {"steps": 1, "width": 64, "code_windows": 0, "answer_tokens": 4, **QUIET}
    dlm.train_drafter(tiny("llama")[0], ["a"], out=tmp_path / "drafter", **settings)
    other = shutil.copytree(tiny("llama")[0], tmp_path / "other")
    for shard in other.glob("*.safetensors"):
        save_file({name: each + ("q_proj" in name) for name, each in load_file(shard).items()}, shard)
    with pytest.raises(ValueError, match="whose weights are not those of"):
        dlm.load(other, "cpu", drafter=tmp_path / "drafter")


@pytest.mark.parametrize("path", ["data/patients.csv", "runs/book", "clinic/patients.jsonl.gz", "Models/mine"])
def test_a_missing_path_is_not_sent_to_the_hub(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("a request was made"))
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: pytest.fail("a request was made"))
    for use in (dlm.load, lambda name: dlm.train(name, steps=1, **QUIET)):
        with pytest.raises(FileNotFoundError, match="neither a f"):
            use(path)


def test_a_version_in_a_hub_name_is_no_file_suffix():
    assert all(map(is_hub_name, ["Qwen/Qwen2.5-0.5B", "mistralai/Mistral-7B-v0.1", "openai/gsm8k"]))
