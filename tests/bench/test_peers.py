import sys
import weakref

import gguf
import pytest
import torch
from dlm_helpers.bench.contest import describe_peers, outside_peers
from dlm_helpers.bench.llama_cpp import LlamaCppEntry, export_gguf, quantized_files, require_native
from dlm_helpers.bench.peers import TRANSFORMERS, transformers_entry
from dlm_helpers.bench.races import RACES, peer_names
from published import downloaded

import dlm_helpers as dlm
from dlm_helpers.measure.race import seconds_to_first_text
from dlm_helpers.training.recipes import CHAT_MODEL
from dlm_helpers.transformer.config import rotate, rotation


def assert_writes_the_twins_text(entry, twin):
    for prompt, budget in zip(twin.example_prompts(3), (144, 144, 7), strict=True):
        ours, theirs = twin.generate(prompt, budget), entry(prompt, max_new_tokens=budget, seed=0)
        assert (ours.text, ours.passes, ours.finish_reason) == (theirs.text, theirs.passes, theirs.finish_reason)
        assert 0 < seconds_to_first_text(theirs) < theirs.seconds


@pytest.mark.parametrize("name", ["programs-ar", "arithmetic-ar"])
def test_transformers_writes_the_twins_own_text(name):
    twin = dlm.load(name, "cpu")
    assert_writes_the_twins_text(transformers_entry(twin), twin)


def test_llama_cpp_writes_the_twins_own_text_and_caches_only_the_opening(tmp_path):
    pytest.importorskip("llama_cpp")
    twin, prompt, read = downloaded(CHAT_MODEL), "Count from 1 to 9: 1, 2, 3, 4, 5, 6, 7, 8, 9. Repeat that.", []
    path = quantized_files(twin, tmp_path)["Q8_0"]
    ours, theirs = twin.generate(prompt, 12, decoder="autoregressive"), LlamaCppEntry(twin, path)(prompt, 12)
    assert (ours.text, ours.passes, ours.finish_reason) == (theirs.text, theirs.passes, theirs.finish_reason)

    entry = LlamaCppEntry(twin, path, lookup=4)
    first, run_pass = entry(prompt, 12), entry.run_pass
    entry.run_pass = lambda tokens: read.append(len(tokens)) or run_pass(tokens)
    assert entry(prompt, 12).text == first.text == ours.text and first.passes < ours.passes
    assert read[0] == len(twin.encode_prompt(prompt)) - len(twin.tokenizer.opening)


def test_a_llama_cpp_model_is_freed_with_its_entry(tmp_path):
    pytest.importorskip("llama_cpp")
    twin = downloaded(CHAT_MODEL)
    entry = LlamaCppEntry(twin, quantized_files(twin, tmp_path)["Q4_0"], lookup=4)
    assert entry("Hello", 3).passes
    llama = weakref.ref(entry.llama)
    del entry
    assert llama() is None


def test_a_build_that_lacks_the_processors_instructions_is_refused():
    require_native(["SSE3", "AVX", "AVX2"], {"sse3", "avx", "avx2", "bmi2"})
    with pytest.raises(ValueError, match="lacks AVX2, AVX512_VNNI"):
        require_native(["SSE3", "AVX"], {"avx", "avx2", "avx512_vnni"})


def test_exported_queries_turn_in_neighbouring_pairs_as_ours_do_in_halves(tmp_path):
    twin = dlm.load("programs-ar", "cpu")
    export_gguf(twin, tmp_path / "twin.gguf")
    stored = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(tmp_path / "twin.gguf").tensors}
    config, x = twin.network.config, twin.network.embedding[5]
    cos, sin = (part.flatten() for part in rotation(torch.tensor([[3]]), config))
    ours = rotate((twin.network.layers[1].qkv[: config.width] @ x).view(config.heads, -1), cos, sin)
    half = config.head_width // 2
    pairs = torch.view_as_complex((stored["blk.1.attn_q.weight"] @ x).view(config.heads, half, 2))
    theirs = pairs * torch.complex(cos[half:], sin[half:])
    torch.testing.assert_close(torch.cat([theirs.real, theirs.imag], 1), ours)


def test_transformers_races_every_shipped_twin_that_it_can_run():
    for twin in (dlm.load(f"{name}-ar", "cpu") for name in RACES):
        if peer_names(twin):
            transformers_entry(twin)
        else:
            with pytest.raises(ValueError, match="Llama has no learned positions"):
                transformers_entry(twin)


def test_a_peer_that_is_not_installed_is_left_out_and_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with outside_peers(["llama_cpp", "transformers"], dlm.load("programs-ar", "cpu"), [], {}) as (entries, report):
        assert list(entries) == [TRANSFORMERS]
    assert describe_peers(report) == "Left out: llama.cpp: llama_cpp is not installed (pip install '.[peers]' adds it)."
