"""Prompts as people give them: with a last space, with an answer begun, in a Series, or by the thousand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import KINDS, TINY

import dlm_helpers as dlm
from dlm_helpers.model import runners


@pytest.mark.parametrize("name", ["python", "python-ar"])
def test_a_last_space_goes_with_the_first_new_token(name):
    model = dlm.load(name, "cpu")
    text = model.generate("if __name__ == ", 6).text
    assert "__main__" in text and f" {text}" == model.generate("if __name__ ==", 6).text
    assert list(model.stream("if __name__ == ", 6))[-1] == text


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "uniform"])
def test_under_every_decoder_the_first_token_then_has_the_space(models, kind):
    model = models[kind]
    decoders = [*model.decoders, *[dlm.Diffusion(causal_first=True)] * (kind == "joint")]
    for decoder in decoders:
        outputs = model.generate(["the ca ", "the ca"] * 10, 3, decoder=decoder, temperature=50, seed=0)
        spaced = [model.tokenizer.decode(out.tokens[:1]).startswith(" ") for out in outputs]
        assert all(spaced[::2]) and not all(spaced[1::2]), decoder
        assert all(f" {out.text}" == model.tokenizer.decode(out.tokens) for out in outputs[::2])


def test_a_last_message_from_the_assistant_is_continued(tmp_path):
    rows = [{"prompt": f"{n}?", "answer": "one two three four"} for n in range(200)]
    model = dlm.train(rows, objective="ar", steps=60, out=tmp_path, **TINY)
    for begun, rest in (("", "one two three four"), ("one two", " three four"), ("one two ", "three four")):
        assert model.generate([{"role": "user", "content": "7?"}, {"role": "assistant", "content": begun}]).text == rest


def test_arrays_series_and_frames_are_lists_of_prompts(models):
    prompts = ["the", "a cat"]
    expected = [out.text for out in models["ar"].generate(prompts, 4)]
    for given in (np.array(prompts), pd.Series(prompts, index=[5, 3]), pd.DataFrame({"p": prompts})):
        assert [out.text for out in models["ar"].generate(given, 4)] == expected


@pytest.mark.parametrize("kind", ["joint", "mdlm"])
def test_a_long_list_goes_in_batches_that_fit_and_keeps_its_order(models, monkeypatch, kind):
    model, prompts, sizes = models[kind], [" ".join(["cat"] * (n % 7 + 1)) for n in range(30)], []
    expected = [out.tokens for out in model.generate(prompts, 6)]
    monkeypatch.setitem(
        runners.MOST_BYTES, "cpu", 5 * runners.row_bytes(model.network, model.traits, model.decoder(), 14)
    )
    with model.network.layers[0].register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0]))):
        assert [out.tokens for out in model.generate(prompts, 6)] == expected
    assert 5 <= max(sizes) < 10


@pytest.mark.parametrize("decoder", [dlm.NgramDrafting, dlm.Speculative, dlm.Overlapped, dlm.Drafted])
def test_a_huge_draft_is_refused_at_once(decoder):
    with pytest.raises(ValueError, match="draft_length can be at most 4,096"):
        decoder(draft_length=100_000)


def test_an_eager_model_pickles_and_another_says_what_to_do(programs, tiny):
    for model in (programs, dlm.load(tiny("llama")[0], "cpu"), dlm.load(tiny("bert")[0], "cpu")):
        prompt = model.example_prompts(1)[0] if model.task else "a <|im_end|> cat"
        assert pickle.loads(pickle.dumps(model)).generate(prompt, 9).tokens == model.generate(prompt, 9).tokens
    with pytest.raises(pickle.PicklingError, match="in each worker"):
        pickle.dumps(dlm.load("programs", "cpu", compile=True))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "object", "additionalProperties": {"type": "integer"}}, "additionalProperties alone"),
        (
            {"type": "object", "properties": {}, "anyOf": [{"type": "null"}]},
            "'properties' is not supported beside 'anyOf'",
        ),
    ],
)
def test_a_refused_schema_names_the_real_cause(models, schema, cause):
    with pytest.raises(ValueError, match=cause):
        models["joint"].generate(schema=schema, decoder="diffusion")
