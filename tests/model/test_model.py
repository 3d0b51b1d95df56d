import itertools
import math
import warnings

import pytest
import torch
from helpers import KINDS, PROSE, TINY, run_python

import dlm_helpers as dlm
from dlm_helpers.common.devices import resolve_dtype
from dlm_helpers.decoding import ancestral, entropy_bound, top_margin
from dlm_helpers.measure import accuracy, continuations
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.transformer import GraphRunner

ABLE = [
    ("ar", "autoregressive"),
    ("ar", "ngram"),
    ("mdlm", "diffusion"),
    ("joint", "diffusion"),
    ("joint", "speculative"),
    ("block", "diffusion"),
    ("sedd", "tweedie"),
    ("sedd", "diffusion"),
    ("uniform", "euler"),
    ("mdlm", "remasking"),
    ("mdlm-editor", "editing"),
    ("joint-editor", "editing"),
]
ACCELERATORS = [
    name for name, there in (("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available())) if there
]


@pytest.mark.parametrize(("objective", "decoder"), ABLE)
def test_streams_end_in_generates_text_and_disturb_nothing(models, objective, decoder):
    model, options = models[objective], {"max_new_tokens": 12, "decoder": decoder, "temperature": 1, "seed": 3}
    expected = [model.generate(prompt, **options) for prompt in ("the cat", "")]
    abandoned = model.stream("a dog", **options)
    next(abandoned)
    items = list(itertools.zip_longest(model.stream("the cat", **options), model.stream("", **options)))
    for out, drafts in zip(expected, zip(*items, strict=True), strict=True):
        assert drafts[out.passes - 1] == out.text and set(drafts[out.passes :]) <= {None}
    assert not torch.is_inference_mode_enabled()
    assert model.generate("the cat", **options).tokens == expected[0].tokens


def test_a_list_of_prompts_gives_a_list(models):
    model = models["joint"]
    assert [out.text for out in model.generate(["", "中文 🙂"], 6)] == [
        model.generate(p, 6).text for p in ("", "中文 🙂")
    ]
    assert model.generate([]) == []


def test_the_seed_alone_decides_the_text(models, run_folders):
    code = "import sys, dlm_helpers as dlm; model = dlm.load(sys.argv[1], 'cpu'); "
    code += "print(model.generate('a', 20, temperature=1, seed=7).tokens)"
    state = torch.get_rng_state()
    same, other, fresh, fresher = (
        models["joint"].generate("a", 20, temperature=1, seed=s).tokens for s in (7, 8, None, None)
    )
    assert run_python(code, run_folders["joint"]).stdout.strip() == str(same) and same != other and fresh != fresher
    assert torch.equal(state, torch.get_rng_state())


def test_the_default_budget_fits_the_context_and_nothing_is_truncated(models):
    out = models["ar"].generate("the cat")
    assert (1 + len(models["ar"].tokenizer.encode("the cat")) + len(out.tokens), out.finish_reason) == (48, "length")
    with pytest.raises(ValueError, match="exceed the context of 48"):
        models["ar"].stream(PROSE)


@pytest.mark.parametrize(
    ("objective", "options", "cause"),
    [
        ("ar", {"decoder": "diffusion"}, "needs a denoiser of masks.*trained with 'mdlm'"),
        ("mdlm", {"decoder": dlm.Speculative()}, "cannot use the Speculative decoder"),
        ("joint", {"decoder": "tweedie"}, "trained with 'sedd'"),
        ("mdlm", {"decoder": dlm.Editing()}, "wrong_tokens above 0"),
        ("uniform", {"decoder": dlm.Diffusion()}, "needs a denoiser of masks. It has: tweedie"),
        ("block", {"decoder": dlm.Diffusion(block_size=8)}, "trained with blocks of 4"),
        ("block", {"decoder": dlm.Diffusion(approximate_cache=4)}, "approximate_cache is for"),
        ("joint", {"sliding_window": 16}, "True or False"),
        ("joint", {"effort": "max"}, "effort must be one of"),
        ("joint", {"decoder": "beam"}, "decoder must be one of"),
        ("joint", {"decoder": dlm.Diffusion}, "decoder object"),
        ("joint", {"max_new_tokens": 0}, "max_new_tokens"),
        ("joint", {"max_new_tokens": 2.5}, "max_new_tokens"),
        ("joint", {"temperature": -1}, "temperature"),
        ("joint", {"temperature": math.nan}, "temperature"),
        ("joint", {"top_p": 0}, "top_p"),
        ("joint", {"seed": "one"}, "seed"),
        ("joint", {"prompt": None}, "must be a string"),
    ],
)
def test_a_bad_argument_is_named(models, objective, options, cause):
    with pytest.raises(ValueError, match=cause):
        models[objective].generate(**options)


def test_a_decoders_settings_can_be_changed(models):
    assert models["mdlm"].generate("a", 12, decoder=dlm.Diffusion(block_size=4, threshold=0)).passes == 3
    assert models["joint"].generate("a", 16, decoder=models["joint"].decoder("diffusion", threshold=0)).passes == 2
    with pytest.raises(ValueError, match="no setting 'beams'"):
        models["joint"].decoder("ngram", beams=2)


@pytest.mark.parametrize("objective", ["ar", "mdlm", "joint", "block"])
@pytest.mark.parametrize("text", ["é", PROSE[:700] + "中文"], ids=["one character", "several windows"])
def test_bits_per_byte_scores_every_token_and_counts_every_byte(run_folders, objective, text):
    model = dlm.load(run_folders[objective], "cpu")
    model.network.final_norm.zero_()  # now a uniform predictor
    bits = len(model.tokenizer.encode(text)) * math.log2(model.tokenizer.end_id + 1)
    assert model.bits_per_byte(text) == pytest.approx(bits / len(text.encode()), rel=1e-5)
    with pytest.raises(ValueError, match="empty"):
        model.bits_per_byte("")


def test_bits_per_byte_is_the_chain_rule(models):
    model, text = models["joint"], "the cat sees a café"
    ids = model.tokenizer.encode_prompt(text)
    nats = -sum(
        float(model.network(torch.tensor([ids[:at]]))[0, -1].log_softmax(-1)[ids[at]]) for at in range(1, len(ids))
    )
    assert model.bits_per_byte(text) == pytest.approx(nats / math.log(2) / 20, rel=1e-4)


def test_the_shipped_model_writes_right_programs_in_few_passes(programs):
    examples = programs.task.examples(60, "validation", seed=5)
    outputs = programs.generate([example.prompt for example in examples])
    assert accuracy(programs.task, examples, [out.text for out in outputs])[0] >= 0.9
    assert sum(len(out.tokens) for out in outputs) > 10 * sum(out.passes for out in outputs)


@pytest.mark.parametrize("name", ["programs", "python"])
def test_shipped_models_draft_their_own_ar_text(name):
    model = dlm.load(name, "cpu")
    pairs = [] if model.task else continuations(stdlib_corpus().validation, model.tokenizer, 8)
    prompts = [prompt for prompt, _ in pairs] or model.example_prompts(8)
    ar, *drafted = (
        model.generate(prompts, 64, decoder=decoder) for decoder in ("autoregressive", "speculative", "ngram")
    )
    for outputs in drafted:
        assert [out.text for out in outputs] == [out.text for out in ar]
        assert sum(out.passes for out in outputs) < sum(out.passes for out in ar)


def test_a_task_model_warns_only_outside_its_language(programs):
    with warnings.catch_warnings(action="error"):
        programs.generate(programs.example_prompts(3))
    with pytest.warns(dlm.UnfamiliarPromptWarning, match="example_prompts") as caught:
        programs.generate("Write a poem.", 8, unfamiliar="warn")
    assert caught[0].filename == __file__


def test_the_package_trains_and_benchmarks_without_jupyter(tmp_path):
    code = """
import sys
absent = "IPython ipykernel jupyterlab nbformat papermill datasets matplotlib transformers"
sys.modules.update(dict.fromkeys(absent.split()))
from dlm_helpers.cli import main
assert main(["train", "programs", "--steps", "1", "--size", "nano"]) == 0
assert main(["bench", "programs", "--eager", "--prompts", "5"]) == 0
"""
    assert "transformers is not installed" in run_python(code, cwd=tmp_path).stdout


def assert_half_precision_is_close(half, full):
    assert half.bits_per_byte(PROSE[:500]) == pytest.approx(full.bits_per_byte(PROSE[:500]), rel=0.02)
    for decoder, prompts in itertools.product(half.decoders, (["a"], ["", "the cat"])):
        outputs = half.generate(prompts, 6, decoder=decoder, temperature=1, seed=0)
        assert all(out.finish_reason and half.tokenizer.mask_id not in out.tokens for out in outputs)


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
def test_half_precision_scores_and_decodes_like_full(run_folders, models, programs, dtype):
    for kind in KINDS:
        assert_half_precision_is_close(dlm.load(run_folders[kind], "cpu", dtype=dtype), models[kind])
    half, examples = dlm.load("programs", "cpu", dtype=dtype), programs.task.examples(4)
    assert half.network.embedding.element_size() == 2
    assert [half.generate(each.prompt).text for each in examples] == [each.answer for each in examples]


def test_the_default_precision_is_what_the_card_has_units_for(monkeypatch):
    cards = {(6, 1): torch.float32, (7, 5): torch.float16, (8, 0): torch.bfloat16, (9, 0): torch.bfloat16}
    for capability, dtype in cards.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, capability=capability: capability)
        assert resolve_dtype(None, torch.device("cuda")) == dtype
    assert resolve_dtype(None, torch.device("cpu")) == torch.float32
    with pytest.raises(ValueError, match="dtype must be one of float32, float16, bfloat16, int8, not 'int4'"):
        dlm.load("programs", dtype="int4")


@pytest.mark.parametrize("kind", KINDS)
def test_the_steps_that_a_gpu_captures_decode_like_eager_ones(run_folders, models, monkeypatch, kind):
    monkeypatch.setattr(
        "dlm_helpers.model.runners.CompiledRunner",
        lambda network, block_size, folder: GraphRunner(network, block_size, capture=lambda step: step),
    )
    static = dlm.load(run_folders[kind], "cpu", compile=True)
    for decoder, prompts in itertools.product(static.decoders, (["a"], ["", "the cat"])):
        ours, theirs = (
            each.generate(prompts, 12, decoder=decoder, temperature=1, seed=0) for each in (static, models[kind])
        )
        assert [out.tokens for out in ours] == [out.tokens for out in theirs]


def assert_graphs_equal_eager(graphed, eager):
    for decoder, prompts in itertools.product(eager.decoders, (["a"], ["", "the cat"], ["a dog sees"])):
        options = {"max_new_tokens": 12, "decoder": decoder, "temperature": 1, "seed": 0}
        expected = [out.text for out in eager.generate(prompts, **options)]
        assert [out.text for out in graphed.generate(prompts, **options)] == expected
        with graphed.network.layers[0].register_forward_hook(lambda *_: pytest.fail("a pass ran eager")):
            assert [out.text for out in graphed.generate(prompts, **options)] == expected
        streams = zip(
            *(model.stream(text, **options) for model in (graphed, eager) for text in ("a", "the")), strict=False
        )
        assert all(drafts[:2] == drafts[2:] for drafts in streams) and graphed.compiled


@pytest.mark.parametrize(
    "device", ACCELERATORS or [pytest.param(None, marks=pytest.mark.skip("no CUDA or MPS device"))]
)
@pytest.mark.parametrize("kind", KINDS)
def test_an_accelerator_trains_and_decodes_like_the_cpu(book, tmp_path, device, kind):
    model = dlm.train(book, steps=40, out=tmp_path, **KINDS[kind], **TINY | {"device": device})
    on_cpu = dlm.load(tmp_path, "cpu")
    assert model.bits_per_byte(PROSE[:500]) == pytest.approx(on_cpu.bits_per_byte(PROSE[:500]), rel=1e-3)
    for decoder, prompts in itertools.product(model.decoders, (["a"], ["", "the cat"])):
        ours, theirs = (each.generate(prompts, 12, decoder=decoder, temperature=1, seed=0) for each in (model, on_cpu))
        assert [out.tokens for out in ours] == [out.tokens for out in theirs]
    if device == "cuda":
        assert_graphs_equal_eager(dlm.load(tmp_path, device, compile=True, dtype="float32"), model)
        assert_half_precision_is_close(dlm.load(tmp_path, device, compile=True), on_cpu)
    if model.recipe.objective in ("mdlm", "sedd"):
        assert model.infill("the cat", " stone", 4).tokens == on_cpu.infill("the cat", " stone", 4).tokens
    if "editing" in model.decoders:
        assert model.revise("the", " cat░ cat").tokens == on_cpu.revise("the", " cat░ cat").tokens
    if "diffusion" in model.decoders and model.recipe.noise == "absorbing":
        decoders = [dlm.Diffusion(rule=rule) for rule in (ancestral(4), top_margin(2), entropy_bound(3.0))]
        for decoder in decoders + [dlm.Diffusion(approximate_cache=3)] * (kind == "mdlm"):
            options = {"decoder": decoder, "temperature": 1, "seed": 0, "sliding_window": True}
            ours, theirs = (each.generate(["", "the cat"], 50, **options) for each in (model, on_cpu))
            assert [out.tokens[:8] for out in ours] == [out.tokens[:8] for out in theirs]
