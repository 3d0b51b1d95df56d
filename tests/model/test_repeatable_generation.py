"""What a call writes depends on its prompt and seed, and on neither its budget nor any other call."""

import pytest
import torch
from helpers import KINDS

import dlm_helpers as dlm


@pytest.mark.parametrize("kind", KINDS)
def test_every_decoder_follows_its_seed_and_spares_the_global_generator(models, kind):
    model, state = models[kind], torch.get_rng_state()
    for name in model.decoders:
        decoder = model.decoder(name, **{"steps": 4} if hasattr(model.decoder(name), "steps") else {})
        first, again, other = (model.generate("a", 12, decoder=decoder, temperature=1, seed=s) for s in (7, 7, 8))
        assert first.tokens == again.tokens != other.tokens, name
        assert torch.equal(state, torch.get_rng_state()), name


@pytest.mark.parametrize(
    ("kind", "decoder"),
    [("joint", dlm.Overlapped(threshold=0)), ("mdlm", dlm.Diffusion(approximate_cache=3))],
    ids=repr,
)
def test_streams_that_carry_drafts_or_stale_keys_disturb_nothing(models, kind, decoder):
    def stream(prompt):
        return models[kind].stream(prompt, 12, decoder=decoder, temperature=1, seed=3)

    first, second = list(stream("the cat")), list(stream(""))
    abandoned = stream("a dog")
    next(abandoned)
    assert list(zip(stream("the cat"), stream(""), strict=False)) == list(zip(first, second, strict=False))
    assert first != second and list(stream("the cat")) == first


@pytest.mark.parametrize("decoder", ["autoregressive", "ngram", "speculative", "overlapped", "diffusion", "editing"])
def test_a_trained_models_short_answer_is_the_same_at_every_budget(programs, decoder):
    example = min(programs.task.examples(20), key=lambda each: len(each.prompt + each.answer))
    length = len(programs.tokenizer.encode(example.answer))
    room = programs.recipe.context - len(programs.encode_prompt(example.prompt))
    assert length < 64 < room
    for budget in (length + 1, 64, room):
        out = programs.generate(example.prompt, budget, decoder=decoder)
        assert (out.text, out.finish_reason) == (example.answer, "stop")
