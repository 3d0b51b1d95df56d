"""Int8 weights are made once, and a cache that is wrong or unusable costs only time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
from helpers import run_python
from safetensors.torch import load_file, save_file

import dlm_helpers as dlm
from dlm_helpers.common import cache
from dlm_helpers.model import quantized
from dlm_helpers.pretrained.hub import Weights
from dlm_helpers.transformer.fast.int8 import runner

ASK = """
import sys, dlm_helpers as dlm
print(dlm.load(sys.argv[1], dtype="int8").generate("the cat", 6, logprobs=True).logprobs)
"""


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("DLM_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(tiny("llama")[0], tmp_path / "model")


@pytest.fixture
def builds(monkeypatch):
    made, build = [], runner.quantized
    monkeypatch.setattr(runner, "quantized", lambda network: made.append(1) or build(network))
    return made


def answer(folder):
    return dlm.load(folder, dtype="int8").generate("the cat", 6, logprobs=True).logprobs


def entries(folder):
    return [path.parent for path in (folder.parent / "cache").rglob(runner.GRAPH)]


def tune(folder, name="model.layers.0.mlp.down_proj.weight"):
    (path,) = (path for path in folder.glob("*.safetensors") if name in load_file(path))
    weights = {key: each.clone() for key, each in load_file(path).items()}
    weights[name][-1] *= -3
    save_file(weights, path)


def test_a_second_start_neither_quantizes_nor_reads_the_floats_until_they_are_needed(folder, builds, monkeypatch):
    expected, floats, names, read = answer(folder), dlm.load(folder, "cpu").network, [], Weights.read
    monkeypatch.setattr(Weights, "read", lambda self, name, shape: names.append(name) or read(self, name, shape))
    model = dlm.load(folder, dtype="int8")
    assert model.generate("the cat", 6, logprobs=True).logprobs == expected and len(builds) == 1
    assert "parameters" in repr(model) and not any("layers.0." in name for name in names)
    assert torch.equal(model.network.layers[0].qkv, floats.layers[0].qkv)


def test_other_weights_another_runtime_and_another_processor_each_miss(folder, builds, monkeypatch):
    before, old = answer(folder), dlm.load(folder, dtype="int8")
    tune(folder)
    assert answer(folder) != before and len(builds) == 2
    with pytest.raises(ValueError, match="changed on disk"):
        _ = old.network
    monkeypatch.setattr(onnxruntime, "__version__", "99")
    answer(folder)
    monkeypatch.setattr(quantized, "processor_flags", lambda: {"sse2"})
    answer(folder)
    assert len(builds) == len(entries(folder)) == 4


@pytest.mark.parametrize("damage", ["wrong bytes", "missing", "no checksums"])
@pytest.mark.parametrize("name", ["matrix0", "tokenizer.json"])
def test_a_damaged_entry_is_made_again(folder, damage, name):
    expected = answer(folder)
    (path,) = (folder.parent / "cache").rglob(name)
    content = path.read_bytes()
    if damage == "wrong bytes":
        path.write_bytes(content[::-1])
    else:
        (path if damage == "missing" else path.with_name(cache.CHECKSUMS)).unlink()
    assert answer(folder) == expected and path.read_bytes() == content and cache.is_whole(path.parent)


def test_a_cache_that_cannot_be_written_or_is_full_still_gives_the_same_answer(folder, monkeypatch):
    expected = answer(folder)
    (blocked := folder.parent / "a file").touch()
    monkeypatch.setenv("DLM_CACHE", str(blocked))
    assert answer(folder) == expected

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("DLM_CACHE", str(small := folder.parent / "small"))
    monkeypatch.setattr(quantized, "write_tensors", full)
    assert answer(folder) == expected and not list(small.rglob("matrix*"))


def test_two_processes_start_at_once(folder):
    with ThreadPoolExecutor() as pool:
        printed = set(pool.map(lambda _: run_python(ASK, folder).stdout, range(2)))
    assert printed == {f"{answer(folder)}\n"} and len(entries(folder)) == 1


def test_the_least_recently_used_entry_is_evicted(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)

    def entry(key):
        return cache.cached_folder(key, lambda new: (new / "file").write_bytes(bytes(1000)))

    first, second = entry(1), entry(2)
    cache.os.utime(second, (0, 0))
    assert entry(3).is_dir() and first.is_dir() and not second.exists()


def test_a_retrained_run_misses(book, tmp_path, builds):
    texts = []
    for seed in (0, 0, 1):
        dlm.train(book, objective="ar", size="nano", steps=2, seed=seed, out=tmp_path, overwrite=True, progress=False)
        texts.append(answer(tmp_path))
    assert texts[0] == texts[1] != texts[2] and len(builds) == 2
