import itertools
import shutil

import pytest
import torch
from helpers import TINY, run_python

import dlm_helpers as dlm

needs_compiler = pytest.mark.skipif(not any(map(shutil.which, ("g++", "clang++"))), reason="no C++ compiler")
PROMPT, OPTIONS = "the cat", {"max_new_tokens": 20}
SMALL_DRAFTS = [
    dlm.Autoregressive(),
    dlm.NgramDrafting(draft_length=3),
    dlm.Diffusion(block_size=3),
    dlm.Speculative(draft_length=3),
    dlm.Overlapped(draft_length=3, threshold=0),
]


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLM_CACHE", str(folder := tmp_path_factory.mktemp("builds")))
        yield folder


def refuse_eager(*_):
    assert torch.compiler.is_compiling(), "a pass ran eager"


def assert_compiled_equals_eager(folder, decoder=None, prompt=PROMPT):
    compiled, eager = dlm.load(folder, "cpu", compile=True), dlm.load(folder, "cpu")
    compiled.network.layers[0].register_forward_hook(refuse_eager)
    for temperature in (0, 1):
        options = {"decoder": decoder, "temperature": temperature, "seed": 0, **OPTIONS}
        ours, theirs = (
            model.generate([prompt] if isinstance(prompt, str) else prompt, **options) for model in (compiled, eager)
        )
        assert [(out.tokens, out.passes) for out in ours] == [(out.tokens, out.passes) for out in theirs]
    assert compiled.compiled
    return ours[0].tokens


@needs_compiler
@pytest.mark.parametrize("decoder", SMALL_DRAFTS, ids=lambda decoder: type(decoder).__name__)
def test_every_cached_decoder_compiles(builds, run_folders, decoder):
    assert_compiled_equals_eager(run_folders["joint"], decoder)


@needs_compiler
def test_a_ragged_batch_compiles(builds, run_folders):
    for decoder, prompts in itertools.product(SMALL_DRAFTS, (["", PROMPT], ["a", "", PROMPT, "a dog sees", "a"])):
        assert_compiled_equals_eager(run_folders["joint"], decoder, prompts)


@needs_compiler
def test_the_uncached_denoiser_compiles(builds, run_folders):
    for prompts in ([PROMPT], ["", PROMPT]):
        assert_compiled_equals_eager(run_folders["uniform"], dlm.TauLeaping(steps=4), prompts)


@needs_compiler
def test_a_retrained_checkpoint_runs_its_new_weights(builds, book, run_folders, tmp_path, monkeypatch):
    shutil.copytree(run_folders["joint"], folder := tmp_path / "run")
    before = assert_compiled_equals_eager(folder, "diffusion")
    dlm.train(book, objective="joint", steps=3, seed=1, out=folder, overwrite=True, **TINY)
    monkeypatch.setattr("dlm_helpers.transformer.fast.compiled.compile_to", None)  # to ask for a new build is enough
    with pytest.warns(UserWarning, match="cannot compile"):
        after = dlm.load(folder, "cpu", compile=True).generate(
            PROMPT, decoder="diffusion", temperature=1, seed=0, **OPTIONS
        )
    assert after.tokens != before


GENERATE = """
import sys, dlm_helpers as dlm
model = dlm.load(sys.argv[1], "cpu", compile=True)
print(model.generate("the cat", 4).tokens, model.compiled)
"""


@needs_compiler
def test_another_process_reuses_the_builds_without_a_compiler(builds, run_folders, models):
    assert_compiled_equals_eager(run_folders["joint"])
    done = run_python(GENERATE, run_folders["joint"], CXX="no-such-compiler")
    assert done.stdout.strip() == f"{models['joint'].generate(PROMPT, 4).tokens} True"


def test_with_no_compiler_it_says_so_and_runs_eager(run_folders, models, tmp_path):
    caches = {"DLM_CACHE": str(tmp_path / "dlm"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = run_python(GENERATE, run_folders["ar"], CXX="no-such-compiler", **caches)
    assert done.stdout.strip() == f"{models['ar'].generate(PROMPT, 4).tokens} False"
    assert done.stderr.count("cannot compile, so running eager") == 1
