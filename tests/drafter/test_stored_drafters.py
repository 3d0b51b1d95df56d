"""A drafter's file, and starting from one."""

import json
import shutil

import pytest
import torch
from drafting import scored_in_training, traces_of
from published import edit_json
from safetensors.torch import load_file, save_file

import dlm_helpers as dlm
from dlm_helpers.common.files import read_tensors, write_tensors
from dlm_helpers.drafter import training

PROMPTS = ["a", "the cat sees", "the river carries a stone over the dog", "under"]
SMALL = {"answer_tokens": 24, "code_windows": 0, "width": 64, "shortlist": 100, "block_size": 3}
SMALL |= {"progress": False, "device": "cpu", "chat": True}


@pytest.fixture(scope="module", autouse=True)
def in_fp32():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dlm_helpers.common.devices.has_fast_bf16", lambda device: False)
        yield


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    older = {"sequential": False, "pointer": False, "arena_hard": False}
    return folder, dlm.train_drafter(tiny("llama")[0], PROMPTS, out=folder, steps=40, **older, **SMALL)


def trained_weights(folder):
    tensors = load_file(folder / "resume.safetensors")
    return {name.removeprefix("network/"): each for name, each in tensors.items() if name.startswith("network/")}


def chances_of(model):
    prompt = model.encode_prompt([{"role": "user", "content": PROMPTS[2]}])
    anchors = list(range(len(prompt), len(prompt) + 6))
    return scored_in_training(model.drafter, model.tokenizer, traces_of(model, prompt, 12), anchors)[:, 0]


def test_a_stored_matrix_is_within_half_a_step_of_the_trained_one(plain):
    folder, model = plain
    trained = trained_weights(folder)["from_states"]
    assert load_file(folder / "drafter.safetensors")["from_states"].dtype == torch.int8
    assert ((model.drafter.from_states - trained).abs() <= trained.abs().amax(1, keepdim=True) / 253).all()


def test_format_1_opens_and_its_run_continues(plain, tiny, tmp_path):
    folder = shutil.copytree(plain[0], tmp_path / "old")
    weights = {
        name: each.half() if each.is_floating_point() else each for name, each in trained_weights(folder).items()
    }
    save_file(weights, folder / "drafter.safetensors")
    network = json.loads((folder / "drafter.json").read_text())["network"]
    del network["sequential"], network["pointer"]
    edit_json(folder / "drafter.json", format=1, network=network)
    loaded = dlm.load(tiny("llama")[0], "cpu", drafter=folder).drafter.state_dict()
    assert loaded.keys() == weights.keys() and all(torch.equal(loaded[name], weights[name]) for name in weights)

    tensors, metadata = read_tensors(folder / "resume.safetensors")
    header = json.loads(metadata["run"])
    for name in ("sequential", "pointer", "arena_hard", "states", "minutes"):
        del header["identity"][name]
    header["progress"]["steps"] = 38
    write_tensors(folder / "resume.safetensors", tensors, {"run": json.dumps(header)})
    assert not dlm.train_drafter(tiny("llama")[0], PROMPTS, out=folder, steps=40, **SMALL).drafter.sequential


def test_a_run_begins_where_its_start_ended_and_records_it(plain, tiny, tmp_path):
    settings = {"start": plain[0], "out": tmp_path, "steps": 1, "learning_rate": 1e-9, "pointer": False}
    model = dlm.train_drafter(tiny("llama")[0], PROMPTS, **SMALL | settings)
    assert model.drafter.sequential
    torch.testing.assert_close(chances_of(model), chances_of(plain[1]), atol=0.01, rtol=0)
    assert json.loads((tmp_path / "drafter.json").read_text())["start"]["recipe"]["steps"] == 40
    with pytest.raises(ValueError, match="different run: the start's hash"):
        dlm.train_drafter(tiny("llama")[0], PROMPTS, **SMALL | settings | {"start": None})


def test_a_start_carries_over_to_the_same_model_with_its_features_shuffled(plain, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "RIDGE", 1e-4)
    other = shutil.copytree(tiny("llama")[0], tmp_path / "shuffled")
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    for shard in other.glob("*.safetensors"):
        weights = load_file(shard)
        for name, weight in weights.items():
            weights[name] = weight[order] if "o_proj" in name or "down_proj" in name else weight[..., order]
        save_file(weights, shard)
    begun = {"start": plain[0], "start_model": tiny("llama")[0], "pointer": False}
    model = dlm.train_drafter(other, PROMPTS, out=tmp_path / "run", steps=1, learning_rate=1e-9, **begun, **SMALL)
    assert not torch.allclose(model.drafter.to_token, plain[1].drafter.to_token, atol=0.01)
    assert (chances_of(model) - chances_of(plain[1])).abs().sum(-1).mean() < 0.1


def test_least_squares_equals_torchs():
    inputs, outputs = torch.randn(2, 50, 6, generator=torch.Generator().manual_seed(0))
    padded = torch.cat([inputs, (training.RIDGE * 50) ** 0.5 * torch.eye(6)]), torch.cat([outputs, torch.zeros(6, 6)])
    torch.testing.assert_close(training.least_squares(inputs, outputs), torch.linalg.lstsq(*padded).solution.T)


def test_a_start_that_does_not_fit_is_refused_before_any_work(plain, tiny, tmp_path):
    other = shutil.copytree(tiny("qwen2")[0], tmp_path / "other")
    for path in other.glob("tokenizer*.json"):
        path.write_bytes(path.read_bytes().replace(b"<|mask|>", b"<|hole|>"))
    for source, settings, error, message in [
        (tiny("llama")[0], {"start": tmp_path}, FileNotFoundError, "neither a drafter's folder nor a shipped drafter"),
        (
            tiny("llama")[0],
            {"start": plain[0], "width": 128},
            ValueError,
            "the start has width=64 and layers=2, not 128",
        ),
        (other, {"start": plain[0]}, ValueError, "for another model: give .* as start_model"),
        (other, {"start": plain[0], "start_model": tiny("llama")[0]}, ValueError, "whose tokens are not"),
    ]:
        with pytest.raises(error, match=message):
            dlm.train_drafter(source, PROMPTS, out=tmp_path / "run", **SMALL | settings)
    assert not (tmp_path / "run").exists()
