import numpy as np
import pytest
import torch
from helpers import random_network, random_tokens
from hypothesis import given
from hypothesis import strategies as st

import dlm_helpers as dlm
from dlm_helpers.transformer import Runner
from dlm_helpers.transformer.fast.int8 import operators, runner
from dlm_helpers.transformer.fast.int8.runner import Int8Runner
from dlm_helpers.transformer.fast.int8.weights import quantize, rotate_stream

SHAPES = {
    "grouped": {"width": 96, "heads": 6, "kv_heads": 2},
    "ungrouped": {"width": 128, "heads": 2, "kv_heads": 2, "mlp_width": 192},
    "biased": {"width": 40, "heads": 2, "kv_heads": 1, "qkv_bias": True, "untied": True, "input_only": 1},
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
TEXT = random_tokens(700).tolist()


def network_of(shape):
    network = random_network(scale=2.0, context=800, **shape)
    for layer in network.layers if shape.get("qkv_bias") else ():
        layer.qkv_bias.copy_(torch.linspace(-1, 1, len(layer.qkv_bias)))
    return network


def assert_near(rounded, exact):
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.04


@given(st.integers(1, 200))
def test_the_rotation_keeps_lengths_and_undoes_itself(width):
    rotation = rotate_stream(torch.eye(width))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width), atol=1e-5, rtol=0)
    torch.testing.assert_close(rotation, rotation.T)
    assert rotation.abs().max() <= 1.001 * (2 / width) ** 0.5


def test_each_output_has_a_scale_of_its_own():
    integers, scales = quantize(torch.tensor([[1.27, -0.5], [0.0, 0.0], [100.0, -254.0]]))
    assert integers.T.tolist() == [[127, -50], [0, 0], [50, -127]]
    assert scales.tolist() == pytest.approx([0.01, 0, 2])


@every_shape
@pytest.mark.parametrize("block_size", [None, 4])
def test_passes_are_near_those_in_fp32(shape, block_size):
    network = network_of(shape)
    sessions = [kind(network, block_size).open(2, 80) for kind in (Int8Runner, Runner)]
    for request in (([TEXT[:9], TEXT[5:41]], [0, 0], 0, 3), ([TEXT[:6], TEXT[9:13]], [8, 36], 4, 4)):
        assert_near(*(session(*request) for session in sessions))


@pytest.mark.parametrize(("block_size", "shifted"), [(None, False), (None, True), (4, False)])
def test_a_whole_canvas_is_near_that_in_fp32(block_size, shifted):
    network = network_of({"shifted": shifted})
    xt = torch.tensor([TEXT[:12], TEXT[:8] + [-1] * 4])
    assert_near(*(kind(network, block_size).denoise(xt)[xt >= 0] for kind in (Int8Runner, Runner)))


@every_shape
@pytest.mark.parametrize(("threads", "length"), [(1, 20), (4, 600)])
def test_a_token_has_the_same_logits_alone_in_a_batch_and_before_a_draft(shape, threads, length):
    torch.set_num_threads(threads)
    try:
        model = Int8Runner(network_of(shape))
    finally:
        torch.set_num_threads(1)
    alone = model.open(1, length)
    one_by_one = torch.cat([alone([[token]], [at])[0] for at, token in enumerate(TEXT[:length])])
    drafted = model.open(1, length + 7)([TEXT[: length + 7]], [0], keep=17)[0, :10]
    batch = model.open(3, 700)([TEXT[:3], TEXT[:length], TEXT[9:]], [0, 0, 0])[1]
    assert torch.equal(drafted, one_by_one[-10:]) and torch.equal(batch, one_by_one[-1:])


def test_stored_weights_and_a_restored_cache_give_the_very_same_logits(tmp_path):
    network = network_of({})
    runner.save_quantized(network, tmp_path)
    plain, stored = Int8Runner(network), Int8Runner(network, folder=tmp_path)
    (earlier := stored.open(1, 30))([TEXT[:12]], [0])
    saved = earlier.save(10)
    for rows in ([TEXT[:15]], [TEXT[:15], TEXT[:10] + TEXT[:9]]):
        (later := stored.open(len(rows), 30)).restore(TEXT[:10], saved)
        warm = later([row[10:] for row in rows], [10] * len(rows))
        assert torch.equal(warm, plain.open(len(rows), 30)(rows, [0] * len(rows)))


def test_the_kernels_in_use_do_not_saturate_at_full_scale():
    assert operators.full_scale_product(unsigned_weights=True) == pytest.approx(1)
    assert operators.full_scale_product(operators.signed_weights_saturate()) == pytest.approx(1)


def test_the_path_for_processors_without_vnni_is_near_fp32(monkeypatch):
    monkeypatch.setattr(operators, "signed_weights_saturate", lambda: True)
    network = network_of({})
    assert_near(*(kind(network).open(1, 30)([TEXT[:20]], [0], keep=20) for kind in (Int8Runner, Runner)))


@pytest.mark.parametrize("name", ["programs", "python"])
def test_every_verified_decoder_writes_the_int8_ar_text(name):
    model = dlm.load(name, dtype="int8")
    prompts = model.example_prompts(3) if model.task else ["def main(", "import os\n", "class A"]
    plain = [model.generate(prompt, 60, decoder="autoregressive").tokens for prompt in prompts]
    for decoder in ("ngram", "speculative", "overlapped"):
        assert [out.tokens for out in model.generate(prompts, 60, decoder=decoder)] == plain
    assert model.dtype == torch.int8 and list(model.stream(prompts[0], 20))[-1] == model.generate(prompts[0], 20).text


@pytest.mark.parametrize("family", ["llama3", "qwen2", "Dream", "llada"])
def test_published_families_are_near_fp32(tiny, family):
    rounded, exact = (dlm.load(tiny(family)[0], "cpu", dtype=dtype) for dtype in ("int8", "float32"))
    xt = random_tokens(2, 30, below=300)
    ours, theirs = rounded._runner.denoise(xt), exact._runner.denoise(xt)
    assert np.median((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)) < 0.08
    assert len(rounded.generate("the cat", 6).drafts) > 0


def test_what_int8_cannot_run_is_refused(tiny):
    for source, options in ((tiny("bert")[0], {}), ("sudoku", {}), ("programs", {"compile": True})):
        with pytest.raises(ValueError, match="dtype='int8'"):
            dlm.load(source, dtype="int8", **options)
