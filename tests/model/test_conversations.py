"""Prefix caching, and the stream that only appends."""

import shutil
from functools import partial

import pytest
import tokenizers
import torch
import transformers
from helpers import Scripted, sure_of

import dlm_helpers as dlm
from dlm_helpers.measure import race
from dlm_helpers.model import prefixes
from dlm_helpers.transformer import GraphRunner

DRAFTER = {"answer_tokens": 8, "code_windows": 0, "width": 64, "shortlist": 50, "steps": 2, "progress": False}


def user(text):
    return {"role": "user", "content": text}


def chat_of(text):
    return [user(text), {"role": "assistant", "content": "the river"}, user("and then")]


@pytest.fixture(scope="module")
def sources(tiny, tmp_path_factory):
    base, folder = tiny("llama")[0], tmp_path_factory.mktemp("chats")
    pairs = [{"prompt": f"the cat {n}", "answer": f"a dog {n}"} for n in range(80)]
    dlm.train(pairs, pretrained=base, lora=2, steps=2, out=folder / "shifted", progress=False, device="cpu")
    dlm.train_drafter(base, ["the cat", "a dog sees"], out=folder / "drafter", device="cpu", **DRAFTER)
    return {"plain": (base, None), "shifted": (folder / "shifted", None), "drafted": (base, folder / "drafter")}


@pytest.fixture
def chat(sources):
    return dlm.load(sources["plain"][0], "cpu")


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("kind", ["plain", "shifted", "drafted"])
def test_a_later_turn_reuses_the_earlier_ones_and_changes_nothing(sources, kind, dtype):
    model = dlm.load(sources[kind][0], "cpu", dtype=dtype, drafter=sources[kind][1])
    for decoder in (name for name in model.decoders if model.decoder(name).lossless):
        ask = partial(model.generate, max_new_tokens=6, decoder=decoder, logprobs=True)
        model.forget()
        first = ask([user("the cat sees")])
        warm, again = ask(chat_of("the cat sees")), ask(chat_of("the cat sees"))
        model.forget()
        cold = ask(chat_of("the cat sees"))
        assert first.cached_tokens == cold.cached_tokens == 0 and warm.cached_tokens >= first.prompt_tokens - 1
        assert again.cached_tokens == again.prompt_tokens - 1 == len(model.encode_prompt(chat_of("the cat sees"))) - 1
        assert warm.tokens == again.tokens == cold.tokens
        for out in (warm, again):
            assert out.logprobs == (cold.logprobs if dtype == "int8" else pytest.approx(cold.logprobs, abs=1e-4))


def test_reused_tokens_are_not_read_again_and_an_answers_own_are_kept(chat):
    read = []
    chat.network.layers[0].register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    ids = chat.encode_prompt([user("the cat")])
    out = chat.generate([user("the cat")], 5)
    unread = out.finish_reason == "length"  # no pass follows the last token
    assert out.tokens and chat._prefixes.prefixes[0].tokens == ids + out.tokens[: len(out.tokens) - unread]
    read.clear()
    out = chat.generate(chat_of("the cat"), 1)
    assert read == [out.prompt_tokens - out.cached_tokens] and out.cached_tokens >= len(ids)


def test_the_drafters_states_are_kept_too(sources):
    model = dlm.load(sources["drafted"][0], "cpu", dtype="int8", drafter=sources["drafted"][1])
    states = []
    for earlier in ([], [[user("the cat sees")]]):
        model.forget()
        outputs = [model.generate(prompt, 1, decoder="speculative") for prompt in (*earlier, chat_of("the cat sees"))]
        states.append(model._prefixes.prefixes[0].saved["states"][: outputs[-1].prompt_tokens])
    assert outputs[-1].cached_tokens > 5 and states[0].abs().sum(1).all() and torch.equal(*states)
    model.generate(chat_of("a dog"), 2, decoder="autoregressive")  # which keeps no states
    assert model.generate(chat_of("a dog"), 2).cached_tokens < len(model.encode_prompt([user("a dog")]))


def test_other_chats_come_between_and_none_sees_anothers_tokens(chat, monkeypatch):
    system = [{"role": "system", "content": "the stone finds a river"}]
    chats = [system + chat_of(text) for text in ("a cat carries the dog", "quickly over the stone", "café and then")]
    alone = []
    for each in chats:
        chat.forget()
        alone.append(chat.generate(each, 6).tokens)
    for most in (1, 8):
        monkeypatch.setattr(prefixes, "MOST_TEXTS", most)
        outputs = [chat.generate(each, 6) for each in chats * 2]
        assert [out.tokens for out in outputs] == alone * 2 and len(chat._prefixes.prefixes) == min(most, 3)
        assert all((out.cached_tokens == out.prompt_tokens - 1) == (most == 8) for out in outputs[3:])
    batch = chat.generate(chats, 6)
    assert [out.tokens for out in batch] == alone and 0 < batch[0].cached_tokens == batch[2].cached_tokens


def test_the_cache_keeps_within_its_bytes(chat, monkeypatch):
    chat.generate(chat_of("the cat"), 2)
    monkeypatch.setattr(prefixes, "MOST_BYTES", limit := 2.5 * chat._prefixes.prefixes[0].size)
    for text in ("a dog", "the stone", "a river", "café"):
        chat.generate(chat_of(text), 2)
    assert limit / 2 < sum(prefix.size for prefix in chat._prefixes.prefixes) <= limit
    chat.generate(chat_of("a dog carries the stone " * 12), 2)  # too large to keep, so it evicts nothing
    out = chat.generate(chat_of("café"), 2)
    assert out.cached_tokens == out.prompt_tokens - 1


@pytest.mark.parametrize("change", [lambda weight: weight[0].mul_(-1), lambda weight: weight.data.mul_(-1)])
def test_changed_weights_meet_no_old_keys(chat, change):
    assert [chat.generate(chat_of("the cat"), 2).cached_tokens > 0 for _ in range(2)] == [False, True]
    change(chat.network.layers[0].qkv)
    assert chat.generate(chat_of("the cat"), 2).cached_tokens == 0


def test_an_open_stream_does_not_bring_back_what_was_forgotten(chat):
    next(stream := chat.stream(chat_of("the cat"), 8))
    chat.forget()
    stream.close()
    assert chat.generate(chat_of("the cat"), 2).cached_tokens == 0


def test_a_race_reuses_only_the_templates_opening(chat):
    chat.generate(chat_of("the cat"), 2)
    results = race({"a": chat.generate, "b": chat.generate}, [chat_of("the cat")] * 2, max_new_tokens=2)
    assert {out.cached_tokens for outputs in results.values() for out in outputs} == {len(chat.tokenizer.opening)}
    assert chat.generate(chat_of("the cat"), 2).cached_tokens > len(chat.tokenizer.opening) > 0


def test_the_steps_that_a_gpu_captures_reuse_a_prefix(chat):
    cold = chat.generate(chat_of("the cat"), 6)
    chat.runner = GraphRunner(chat.network, capture=lambda step: step)
    chat.generate(chat_of("a dog"), 6)
    warm = chat.generate(chat_of("the cat"), 6)
    assert warm.tokens == cold.tokens and warm.cached_tokens == warm.prompt_tokens - 1


def test_an_abandoned_stream_and_an_interleaved_one_disturb_nothing(chat):
    expected = chat.generate(chat_of("the cat"), 8).text
    chat.forget()
    first, second = (chat.stream(chat_of("the cat"), 8, append=True) for _ in range(2))
    begun = next(first) + next(first)
    next(second)
    second.close()
    with pytest.raises(ValueError, match="not reached its end"):
        _ = second.generation
    assert chat.generate(chat_of("the cat"), 8).text == begun + "".join(first) == expected


@pytest.mark.parametrize("kind", ["joint", "mdlm", "uniform", "joint-editor"])
def test_appended_pieces_join_to_the_text_of_every_decoder(models, kind):
    for decoder in models[kind].decoders:
        options = {"decoder": decoder, "temperature": 1.5, "seed": 1, "stop": [" the", "é a"]}
        if decoder in ("tree", "lookup"):
            options["decoder"] = models[kind].decoder(decoder, token_cost=0.01)
        out = models[kind].generate("the cat ", 20, **options)
        stream = models[kind].stream("the cat ", 20, append=True, **options)
        pieces, progress = zip(*((piece, stream.progress) for piece in stream), strict=True)
        assert "".join(pieces) == out.text == stream.generation.text and len(pieces) == out.passes
        assert list(progress) == sorted(progress) and progress[-1] == 1


def test_half_a_character_and_half_a_stop_string_are_held_back(run_folders):
    model = dlm.load(run_folders["ar"], "cpu")
    script = model.tokenizer.encode("a ☃ b<x c<y d")
    model.runner = Scripted(lambda _, at, __: sure_of(script[at - 1], vocab_size=model.tokenizer.vocab_size))
    pieces = list(model.stream("", len(script), stop="<y", append=True))
    assert "".join(pieces) == "a ☃ b<x c" and "☃" in pieces and "<x" in pieces


def test_a_run_of_sentencepiece_bytes_is_held_back_until_it_ends(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama")[0], tmp_path / "model")
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"x{n}" for n in range(61))]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True))
    bpe.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    model = dlm.load(folder, "cpu")
    script, given = [3 + byte for byte in "😀😀".encode()], len(model.encode_prompt([user("a")]))
    model.runner = Scripted(lambda _, at, __: sure_of(script[at - given], vocab_size=320))
    for budget in (6, 8):
        assert "".join(model.stream([user("a")], budget, append=True)) == model.generate([user("a")], budget).text != ""


def test_top_logprobs_are_the_models_own_under_every_draft(models):
    model = models["joint"]
    outputs = [
        model.generate("the cat", 8, decoder=name, logprobs=True, top_logprobs=3) for name in ("tree", "speculative")
    ]
    ids = model.encode_prompt("the cat")
    log_p = model.network(torch.tensor([ids + outputs[0].tokens]))[0, len(ids) - 1 : -1].log_softmax(-1)
    expected = [dict(zip(each.topk(3).indices.tolist(), each.topk(3).values.tolist(), strict=True)) for each in log_p]
    for out in outputs:
        assert out.top_logprobs == [pytest.approx(each, abs=1e-4) for each in expected]
