"""Qwen3, the diffusion models that were made from causal ones, and what `load` may be told about them."""

import shutil

import pytest
import torch
import transformers
from helpers import TINY, random_tokens
from published import MASK, edit_json

import dlm_helpers as dlm
from dlm_helpers.pretrained import published

TOKENS = random_tokens(1, 24, below=300) + 4
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def their_logits(theirs, tokens, block_size):
    block = torch.arange(tokens.shape[1]) // block_size
    return theirs(tokens, attention_mask=torch.where(block[:, None] >= block, 0.0, -torch.inf)[None, None]).logits


@pytest.mark.parametrize(("options", "error"), [({}, 1e-4), ({"dtype": "int8"}, 0.1)])
def test_qwen3_has_the_logits_of_transformers_through_a_cache(tiny, options, error):
    folder, theirs = tiny("qwen3")
    session = dlm.load(folder, "cpu", **options).runner.open(2, 24)
    text = TOKENS[0].tolist()
    session([text[:10]] * 2, [0, 0])
    expected = theirs(TOKENS).logits[0, 10:]
    assert (session([text[10:]] * 2, [10, 10], keep=14)[1] - expected).std() < error * expected.std()


def test_qwen3_takes_adapters_and_goes_back_to_transformers(tiny, book, tmp_path):
    settings = {name: TINY[name] for name in ("context", "batch_size", "blocks", "progress", "device")}
    dlm.train(book, pretrained=tiny("qwen3")[0], lora=2, steps=30, out=tmp_path / "run", **settings)
    model = dlm.load(tmp_path / "run", "cpu")
    model.save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, model.network(TOKENS), **CLOSE)
    assert not torch.allclose(merged(TOKENS).logits, tiny("qwen3")[1](TOKENS).logits, **CLOSE)


@pytest.mark.parametrize("family", ["a2d-llama", "a2d-qwen2", "a2d-qwen3"])
def test_a_dllm_model_must_be_given_its_attention(tiny, family):
    folder, theirs = tiny(family)
    with pytest.raises(ValueError, match="attention='full' for an MDLM, or attention='block'"):
        dlm.load(folder, "cpu")
    model = dlm.load(folder, "cpu", attention="full")
    assert model.tokenizer.mask_id == MASK and model.default_decoder == "diffusion"
    torch.testing.assert_close(model.runner.denoise(TOKENS), their_logits(theirs, TOKENS, 24), **CLOSE)
    blocks = dlm.load(folder, "cpu", attention="block", block_size=8)
    torch.testing.assert_close(blocks.runner.denoise(TOKENS), their_logits(theirs, TOKENS, 8), **CLOSE)


def test_sdar_writes_what_its_own_sampler_would_with_the_surest_token_first(tiny):
    folder, theirs = tiny("sdar")
    model = dlm.load(folder, "cpu")
    prompt = model.tokenizer.encode("the river carries a stone")
    canvas = torch.tensor([prompt + [MASK] * (16 - len(prompt))])
    assert len(prompt) % 4
    for end in range(4, 17, 4):
        while (masked := canvas[0, :end] == MASK).any():
            logits = their_logits(theirs, canvas[:, :end], 4)[0, :, : model.tokenizer.spelled_ids]
            chances, tokens = logits.index_fill(-1, torch.tensor(MASK), -torch.inf).softmax(-1).max(-1)
            surest = (chances * masked).argmax()
            canvas[0, surest] = tokens[surest]
    out = model.generate(
        "the river carries a stone", 16 - len(prompt), chat=False, decoder=dlm.Diffusion(threshold=1.0)
    )
    assert len(out.tokens) > 4 and out.tokens == canvas[0, len(prompt) :].tolist()[: len(out.tokens)]


def test_overrides_open_a_diffusion_model_under_a_causal_name(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama")[0], tmp_path / "model")
    edit_json(folder / "config.json", architectures=["LlamaForDiffusionLM"])
    model = dlm.load(folder, "cpu", attention="full", mask_id=315, shifted=True)
    expected = their_logits(tiny("llama")[1], TOKENS, 24)
    torch.testing.assert_close(model.runner.denoise(TOKENS)[:, 1:], expected[:, :-1], **CLOSE)
    assert model.tokenizer.mask_id == 315 and model.generate("a", 6).tokens
    assert dlm.load(folder, "cpu", attention="causal").default_decoder == "autoregressive"


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"attention": "both"}, "attention must be"),
        ("llama", {"mask_id": 3}, "give attention="),
        ("llama", {"attention": "block"}, "gives no block_size"),
        ("llama", {"attention": "full", "mask_id": 320}, "the network has 320 ids"),
        ("llama", {"revision": "main"}, "of a hub model"),
        ("llada", {"block_size": 4}, "is for attention='block'"),
        ("Dream", {"attention": "block", "block_size": 4}, "shifted logits under block"),
        ("llada", {"shifted": "no"}, "True or False"),
        ("bert", {"mask_id": 3}, "is an encoder"),
        (None, {"attention": "full"}, "for a published model"),
    ],
)
def test_an_override_that_cannot_hold_is_refused(tiny, family, options, message):
    with pytest.raises(ValueError, match=message):
        dlm.load(tiny(family)[0] if family else "python", **options)


def test_every_file_comes_from_the_revision(tiny, monkeypatch):
    asked = []

    def download(name, files, revision=None):
        asked.append(revision)
        return tiny("llama")[0]

    monkeypatch.setattr(published, "download", download)
    monkeypatch.setattr("dlm_helpers.pretrained.hub.download", download)
    dlm.load("owner/model", "cpu", revision="v2")
    assert asked == ["v2"] * 3
