"""Stop strings, top-k, the penalty and log-probabilities: against `transformers`, and under every verified decoder."""

from collections import Counter

import pytest
import torch
from helpers import Scripted, sure_of
from published import END

import dlm_helpers as dlm
from dlm_helpers.decoding import Sampler
from dlm_helpers.decoding.loop import run_passes
from dlm_helpers.decoding.record import Row

VERIFIED = ["ngram", "lookup", "speculative", "overlapped", "tree"]
PROMPTS = ["def main(", "import os\nimport ", "    return self."]


@pytest.fixture(scope="module")
def python():
    return dlm.load("python", "cpu")


def test_the_penalty_and_the_log_probabilities_are_those_of_transformers(tiny):
    folder, theirs = tiny("llama")
    model = dlm.load(folder, "cpu")
    given = torch.tensor([model.tokenizer.encode("the cat sees the cat")])
    options = {"max_new_tokens": 30, "repetition_penalty": 1.5}
    expected = theirs.generate(
        given, suppress_tokens=list(range(310, 320)), output_logits=True, return_dict_in_generate=True, **options
    )
    tokens = [token for token in expected.sequences[0, given.shape[1] :].tolist() if token != END]
    scores = theirs.compute_transition_scores(expected.sequences, expected.logits, normalize_logits=True)[0]
    assert tokens != model.generate("the cat sees the cat", 30, chat=False).tokens
    for decoder in model.decoders:
        out = model.generate("the cat sees the cat", chat=False, decoder=decoder, logprobs=True, **options)
        assert out.tokens == tokens and out.logprobs == pytest.approx(scores[: len(tokens)].tolist(), abs=1e-3)


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (5, 0.6), (2, 1.0), (50, 1.0)])
def test_top_k_comes_before_top_p_and_keeps_ties_as_in_transformers(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = torch.tensor([[3.0, 1.0, 2.0, 2.0, 0.5, -1.0, 0.9]])
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits / 0.5)).softmax(-1)
    torch.testing.assert_close(Sampler(0.5, top_p, top_k=top_k).probabilities(logits).float(), expected)


@pytest.mark.parametrize("decoder", VERIFIED)
@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.3}, {"repetition_penalty": 0.7}, {"stop": ["elf.", "\n\n", "):\n "]}]
)
def test_a_verified_decoder_gives_what_the_ar_mode_does(python, decoder, options):
    plain, drafted = (
        python.generate(PROMPTS, 40, decoder=name, logprobs=True, **options) for name in ("autoregressive", decoder)
    )
    for ours, theirs in zip(drafted, plain, strict=True):
        assert (ours.text, ours.tokens, ours.finish_reason) == (theirs.text, theirs.tokens, theirs.finish_reason)
        assert len(ours.logprobs) == len(ours.tokens) and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.mark.parametrize("decoder", ["speculative", "overlapped", "tree"])
def test_sampling_under_the_controls_keeps_the_ar_distribution(python, decoder):
    options = {"temperature": 1, "top_k": 2, "repetition_penalty": 2.0, "seed": 0}
    plain, drafted = (
        Counter(out.text for out in python.generate(["x = [1, 1,"] * 400, 4, decoder=name, **options))
        for name in ("autoregressive", decoder)
    )
    assert all(abs(plain[text] - drafted[text]) < 4 * (plain[text] + drafted[text]) ** 0.5 for text in plain | drafted)


@pytest.mark.parametrize("decoder", ["speculative", "overlapped", "diffusion"])
def test_top_k_of_one_is_greedy_in_as_many_passes(python, decoder):
    cut, greedy = (
        python.generate(PROMPTS[0], 30, decoder=decoder, **each) for each in ({"temperature": 1, "top_k": 1}, {})
    )
    assert (cut.tokens, cut.passes) == (greedy.tokens, greedy.passes)


@pytest.mark.parametrize("decoder", ["autoregressive", *VERIFIED, "diffusion"])
def test_any_piece_of_an_answer_stops_it_and_is_never_streamed(programs, decoder):
    (prompt,) = programs.example_prompts(1)
    whole = programs.generate(prompt, decoder=decoder)
    for start in range(1, len(whole.text) - 5, 17):
        stop = whole.text[start : start + 5]
        out = programs.generate(prompt, decoder=decoder, stop=stop)
        assert (out.text, out.finish_reason) == (whole.text.partition(stop)[0], "stop")
        assert stop in programs.tokenizer.decode(out.tokens) and stop not in programs.tokenizer.decode(out.tokens[:-1])
        frames = list(programs.stream(prompt, decoder=decoder, stop=[stop, "never"]))
        assert frames[-1] == out.text and all(out.text.startswith(frame) for frame in frames)


@pytest.mark.parametrize(
    ("budget", "tokens", "reason"), [(2, [2, 3], "length"), (3, [2, 3, 4], "stop"), (6, [2, 3, 4], "stop")]
)
def test_of_a_stop_and_the_budget_in_one_pass_the_earlier_wins(budget, tokens, reason):
    row = Row([1, 2, 3, 4, 5, 6, 1], budget, None, holds_stop=lambda tokens: 4 in tokens)
    list(run_passes(Scripted(lambda text, at, noisy: sure_of(at % 6 + 1)), dlm.NgramDrafting(), [row], Sampler()))
    assert (row.tokens, row.finish_reason, row.passes) == (tokens, reason, 1)


def test_a_stop_in_the_prompt_does_not_count(python):
    assert python.generate("zq = 1\nx =", 8, stop="zq").tokens == python.generate("zq = 1\nx =", 8).tokens


@pytest.mark.parametrize("decoder", ["autoregressive", "diffusion"])
def test_a_stream_shows_only_whole_characters(python, decoder):
    frames = list(python.stream("x = ", 30, regex="日本語[🙂🙃]é", decoder=decoder))
    assert frames[-1][:3] == "日本語" and len(frames) > 1 and "\ufffd" not in "".join(frames)


def test_the_controls_hold_past_the_context(models):
    model = models["joint"]
    options = {"sliding_window": True, "logprobs": True, "repetition_penalty": 1.2, "seed": 0, "temperature": 1}
    out = model.generate("the", 120, decoder="autoregressive", **options)
    assert len(out.logprobs) == len(out.tokens) > 60 and max(out.logprobs) < 0
    stop = out.text[-25:-10]
    stopped = model.generate("the", 120, decoder="autoregressive", stop=stop, **options)
    assert stopped.text == out.text.partition(stop)[0] and stopped.logprobs == out.logprobs[: len(stopped.tokens)]


@pytest.mark.parametrize("decoder", [None, "ngram", "tree"])
def test_a_prediction_saves_passes_and_a_wrong_one_changes_nothing(python, decoder):
    options = {"decoder": decoder or dlm.PromptLookup(token_cost=0.02), "repetition_penalty": 1.5}
    plain = python.generate(PROMPTS[0], 60, **options)
    right, wrong = (python.generate(PROMPTS[0], 60, prediction=text, **options) for text in (plain.text, "lorem ipsum"))
    assert right.tokens == wrong.tokens == plain.tokens and right.passes < 0.6 * plain.passes


def test_an_option_of_the_ar_mode_makes_a_verified_decoder_the_default(programs):
    (prompt,) = programs.example_prompts(1)
    expected = programs.generate(prompt, decoder="autoregressive")
    assert programs.generate(prompt, logprobs=True).tokens == expected.tokens
    assert programs.generate(prompt, prediction=expected.text).passes < expected.passes / 3
    with pytest.warns(UserWarning, match="does not draft from a prediction"):
        programs.generate(prompt, prediction="x", decoder="speculative")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("joint", {"stop": ""}, "none of them empty"),
        ("joint", {"stop": [1]}, "list of strings"),
        ("joint", {"stop": "a", "regex": "a"}, "could cut a match short"),
        ("joint", {"top_k": -1}, "top_k must be"),
        ("joint", {"top_k": 0.5}, "top_k must be"),
        ("joint", {"repetition_penalty": 0}, "repetition_penalty must be"),
        ("joint", {"logprobs": 5}, "logprobs must be True or False"),
        ("joint", {"prediction": ["a"]}, "prediction must be a string"),
        ("joint", {"thinking": False}, "for a chat"),
        ("joint", {"logprobs": True, "decoder": "diffusion"}, "logprobs needs a decoder that"),
        ("joint", {"repetition_penalty": 2, "decoder": "diffusion"}, "repetition_penalty needs a decoder that"),
        ("mdlm", {"prediction": "a"}, "prediction needs an autoregressive mode"),
    ],
)
def test_a_bad_option_is_refused_before_any_pass(models, kind, options, message):
    model = models[kind]
    with model.network.layers[0].register_forward_hook(lambda *_: pytest.fail("a pass was run")):
        for call in (model.generate, model.stream, model.watch):
            with pytest.raises(ValueError, match=message):
                call("the", 8, **options)
