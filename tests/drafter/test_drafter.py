import copy
import shutil
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from dlm_helpers.bench.public_prompts import public_prompts
from drafting import scored_in_training, traces_of
from hypothesis import given
from hypothesis import strategies as st
from published import edit_json, skipped_without_downloads
from safetensors.torch import load_file

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.decoding.protocols import DraftPlan
from dlm_helpers.drafter import distillation
from dlm_helpers.drafter.distillation import labels_after, trace_text
from dlm_helpers.drafter.lookup import LONGEST_MATCH, look_up
from dlm_helpers.drafter.prompts import generated_prompts, held_out_requests, mixed_prompts
from dlm_helpers.drafter.runner import RowDrafter, WithDrafter
from dlm_helpers.training import loop

PROMPTS = ["a", "the cat sees", "the river carries a stone over the dog", "under"]
SMALL = {"answer_tokens": 24, "code_windows": 0, "width": 64, "layers": 2, "shortlist": 100, "block_size": 3}
SMALL |= {"progress": False, "device": "cpu"}
TREE = dlm.DraftTree(token_cost=0.01)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    with pytest.MonkeyPatch.context() as patch:  # a random model's text in bf16 is not its text in fp32
        patch.setattr("dlm_helpers.common.devices.has_fast_bf16", lambda device: False)
        return folder, dlm.train_drafter(tiny("qwen2")[0], PROMPTS, out=folder, steps=120, **SMALL)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_the_lookup_copies_from_the_latest_longest_match(text):
    copied = look_up("".join(map(chr, text)), 4)
    sizes = range(1, LONGEST_MATCH + 1)
    matches = [(size, at) for size in sizes for at in range(size, len(text)) if text[at - size : at] == text[-size:]]
    size, at = max(matches, default=(0, 0))
    assert (copied.matched, copied.tokens) == (size, (text[at:] * 4)[:4] if size else [-1] * 4)


def test_it_learns_to_save_passes_and_never_changes_the_text(run):
    _, model = run
    prompts = [*PROMPTS, "naïve café", ""]
    plain = [model.generate(prompt, 24, decoder="autoregressive") for prompt in prompts]
    for decoder in (None, "speculative", dlm.Speculative(draft_length=2), dlm.Drafted(threshold=0.5), TREE):
        assert [out.tokens for out in model.generate(prompts, 24, decoder=decoder)] == [out.tokens for out in plain]
    batch = model.generate(prompts, 24, decoder="speculative")
    alone = [model.generate(prompt, 24, decoder="speculative") for prompt in prompts]
    assert [(out.tokens, out.passes) for out in batch] == [(out.tokens, out.passes) for out in alone]
    assert sum(out.passes for out in alone[:4]) < 0.5 * sum(out.passes for out in plain[:4])
    assert [len(model.generate(PROMPTS[1], budget).tokens) for budget in (1, 2, 5)] == [1, 2, 5]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_after_a_side_branch_the_drafter_reads_the_states_of_the_text_that_won(run, tiny, dtype, monkeypatch):
    model = dlm.load(tiny("qwen2")[0], "cpu", drafter=run[0], dtype=dtype)
    asked = []
    denoise = RowDrafter.denoise

    def recorded(row, answer, size):
        text = [*row.prompt, *answer]
        asked.append((text, row.states[: len(text) - 1].clone()))
        return denoise(row, answer, size)

    monkeypatch.setattr(RowDrafter, "denoise", recorded)
    monkeypatch.setattr(
        "dlm_helpers.decoding.costs.CostModel.min_prob_for_pass", lambda *_: 2.0
    )  # only verified text is read
    side_branches = 0
    for seed in range(6):
        first = len(asked)
        answer = partial(model.generate, PROMPTS[1], 24, temperature=0.9, seed=seed)
        out = answer(decoder=TREE)
        assert out.tokens == answer(decoder="autoregressive").tokens
        final = [len(model.encode_prompt(PROMPTS[1])) + draft.settled for draft in out.drafts]
        side_branches += sum(len(text) not in final for text, _ in asked[first:])
    assert side_branches
    for text, states in asked:
        session = model.runner.open_drafting([text], 200)
        session([text[:-1]], [0])
        torch.testing.assert_close(states, model.drafter.scaled(session.session.states[0]), atol=0.05, rtol=0)


@pytest.mark.parametrize("decoder", ["speculative", TREE])
def test_a_schema_and_a_penalty_hold_under_the_drafter(run, decoder):
    options = {"schema": {"type": "array", "prefixItems": [{"const": "the cat"}, {"enum": ["a dog", "a river"]}]}}
    options |= {"max_new_tokens": 30, "repetition_penalty": 1.2}
    with warnings.catch_warnings(action="ignore"):
        ours, plain = (run[1].generate(PROMPTS, decoder=name, **options) for name in (decoder, "autoregressive"))
    assert [out.tokens for out in ours] == [out.tokens for out in plain]


@pytest.mark.parametrize("decoder", ["speculative", TREE])
def test_passes_are_those_of_the_big_model_and_streams_do_not_disturb_each_other(run, decoder):
    _, model = run
    calls = []
    with model.network.layers[0].register_forward_hook(lambda *_: calls.append(1)):
        out = model.generate(PROMPTS[1], 24, decoder=decoder)
    assert out.passes == len(calls)
    stream = partial(model.stream, max_new_tokens=24, decoder=decoder)
    first, second = zip(*zip(stream(PROMPTS[1]), stream(PROMPTS[2]), strict=False), strict=True)
    assert list(first) == list(stream(PROMPTS[1]))[: len(second)]


def test_sampling_keeps_the_models_distribution(run):
    _, model = run
    plain, drafted = (
        Counter(
            tuple(out.tokens) for out in model.generate([PROMPTS[1]] * 600, 3, temperature=0.3, seed=1, decoder=name)
        )
        for name in ("autoregressive", "speculative")
    )
    for text, count in plain.most_common(4):
        assert abs(drafted[text] - count) < 4 * (2 * count) ** 0.5


@pytest.mark.parametrize("sequential", [True, False])
@pytest.mark.parametrize("pointer", [True, False])
def test_the_cached_drafter_forecasts_what_training_scores(run, sequential, pointer):
    _, model = run
    drafter, prompt = copy.deepcopy(model.drafter), model.tokenizer.encode("the cat sees the cat")
    assert drafter.sequential.down.any()
    drafter.config = replace(drafter.config, sequential=sequential, pointer=pointer)
    drafter.sequential = drafter.sequential if sequential else None
    drafter.pointer = drafter.pointer if pointer else None
    traces = traces_of(model, prompt, 12)
    text, anchors = [prompt[0], *traces.following[0].tolist()], [len(prompt) + at for at in (0, 1, 4)]
    whole = scored_in_training(drafter, model.tokenizer, traces, anchors)
    runner = WithDrafter(model._runner, None, drafter, model.tokenizer, model.network)
    session = runner.open_drafting([prompt], 40)
    session.rows[0].remember(0, traces.states[0].float())
    for at, anchor in enumerate(anchors):
        answer, later = text[len(prompt) : anchor + 2], tuple(text[anchor + 2 :])
        forecast = session.forecast(0, answer, DraftPlan(children=4, min_prob_for_pass=2.0))
        for k in (2, 0, 1):
            offered = forecast(later[:k])
            assert list(offered.values()) == pytest.approx(whole[at, k, list(offered)].tolist(), abs=1e-4)
            assert int(whole[at, k].argmax()) in offered
        assert not forecast(later[:3])


def test_onnx_runtime_forecasts_what_pytorch_does(run, tiny):
    prompt = run[1].encode_prompt(PROMPTS[2])
    answer = run[1].generate(PROMPTS[2], 12).tokens
    states = traces_of(run[1], prompt, 12).states[0].float()
    forecasts = []
    for dtype in ("float32", "int8"):
        runner = dlm.load(tiny("qwen2")[0], "cpu", drafter=run[0], dtype=dtype).runner
        session = runner.open_drafting([prompt], 60)
        session.rows[0].remember(0, states[: len(prompt) + 1])
        forecast = session.forecast(0, answer[:2], DraftPlan(children=4))
        forecasts.append([forecast(tuple(answer[2:end])) for end in range(2, 10)])  # three of the drafter's passes
    assert type(runner.backend).__name__ == "OnnxDrafter"
    for exact, rounded in zip(*forecasts, strict=True):
        best = max(exact, key=exact.get)
        assert rounded[best] == pytest.approx(exact[best], abs=0.08)


def test_labels_on_real_text_stop_where_it_leaves_the_greedy_path(run):
    _, model = run
    prompt = model.tokenizer.encode("the cat sees")
    greedy = model.generate("the cat sees", 5, chat=False).tokens
    text = [*prompt, *greedy[:2], greedy[2] + 1, 7, 8, 9]
    traces = trace_text(model.network, model.tokenizer, [1], [text], 4)
    likeliest, chances = labels_after(traces, torch.tensor([[len(prompt) - 1]]), 4)
    assert likeliest[0, 0, :2, 0].tolist() == greedy[1:3]
    assert chances[0, 0].sum(-1).tolist() == pytest.approx([1, 1, 0, 0])


def test_an_interrupted_run_continues_to_the_same_weights(tiny, tmp_path, monkeypatch):
    def train(name, prompts=PROMPTS):
        dlm.train_drafter(tiny("llama")[0], prompts, out=tmp_path / name, steps=6, **SMALL)
        return (tmp_path / name / "drafter.safetensors").read_bytes()

    def interrupting(state, *rest):
        if state.progress.steps == 3:
            raise KeyboardInterrupt
        return descend(state, *rest)

    descend = loop.descend
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "descend", interrupting)
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        train("broken")
    assert train("broken") == train("whole")
    with pytest.raises(ValueError, match="different run: the prompts' hash"):
        train("whole", PROMPTS[:2])


def test_a_drafter_opens_only_with_its_own_model(run, tiny, tmp_path):
    folder, model = run
    again = dlm.load(tiny("qwen2")[0], "cpu", drafter=folder)
    assert again.generate("a", 24, decoder=TREE).passes == model.generate("a", 24, decoder=TREE).passes
    with pytest.raises(ValueError, match="whose weights are not those of"):
        dlm.load(tiny("llama")[0], drafter=folder)
    with pytest.raises(ValueError, match="holds a drafter"):
        dlm.load(folder)
    edit_json(shutil.copytree(folder, tmp_path / "newer") / "drafter.json", format=99)
    with pytest.raises(ValueError, match="format 99"):
        dlm.load(tiny("qwen2")[0], drafter=tmp_path / "newer")


@pytest.mark.parametrize(
    ("family", "prompts", "settings", "message"),
    [
        ("llada", PROMPTS, {}, "not a causal model"),
        ("llama", ["a", "cat " * 300], {}, "prompt 1 has"),
        ("llama", PROMPTS, {"answers": 2}, "4 prompts, but answers=2"),
        ("llama", PROMPTS, {"hours": 2}, "no setting 'hours'"),
        ("llama", PROMPTS, {"minutes": 2, "steps": 5}, "steps or minutes, not both"),
        ("llama", PROMPTS, {"data": PROMPTS}, "prompts or data, not both"),
        ("llama", [], {}, "at least one"),
        ("llama", PROMPTS, {"steps": 0}, "steps must be"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_work(tiny, tmp_path, family, prompts, settings, message):
    with pytest.raises(ValueError, match=message):
        dlm.train_drafter(tiny(family)[0], prompts, out=tmp_path / "run", **SMALL | settings)
    assert not (tmp_path / "run").exists()


def test_the_command_trains_on_a_file_of_prompts_and_on_code(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(distillation, "stdlib_corpus", lambda: type("Corpus", (), {"train": ["x = 1\n" * 200]}))
    (tmp_path / "prompts.txt").write_bytes("a cat\r\n\r\na dog\r\n".encode("utf-16"))
    sizes = "--steps 2 --width 64 --code-windows 2 --answer-tokens 8".split()
    files = ["--prompts", str(tmp_path / "prompts.txt"), "--out", str(tmp_path / "run")]
    assert main(["drafter", str(tiny("llama")[0]), *sizes, *files]) == 0
    assert "with a drafter" in capsys.readouterr().out
    assert '"prompts": 2' in (tmp_path / "run" / "drafter.json").read_text()


def test_no_test_request_is_trained_on():
    held_out = [request for each in held_out_requests().values() for request in each]
    training = generated_prompts(distillation.DrafterRecipe.answers)

    def phrases(texts):
        return {tuple(words[at : at + 5]) for words in map(str.split, texts) for at in range(len(words) - 4)}

    assert not phrases(held_out) & phrases(training) and "<" not in "".join(training)


def test_no_prompt_of_the_public_race_is_trained_on():
    with skipped_without_downloads():
        training = mixed_prompts(10_000)
        tests = [prompt for each in public_prompts(2000).values() for prompt in each]
    assert len(training) == len(set(training)) == 10_000 and len(tests) == 80 + 164 + 1319
    assert not {" ".join(text.lower().split()) for text in tests} & {
        " ".join(text.lower().split()) for text in training
    }


def test_the_model_answers_in_int8_as_it_does_for_each_prompt_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "CACHE_BYTES", 20_000)  # so that a file takes several batches
    monkeypatch.setattr(distillation.DistillationData, "clear", lambda self: None)
    dlm.train_drafter(tiny("llama")[0], PROMPTS, out=tmp_path, steps=1, int8=True, **SMALL)
    model = dlm.load(tiny("llama")[0], "cpu", dtype="int8")
    prompts = sorted(PROMPTS, key=lambda prompt: len(model.encode_prompt(prompt)))
    likeliest = load_file(tmp_path / "lessons" / "answers-0.safetensors")["likeliest"][..., 0]
    for prompt, row in zip(prompts, likeliest, strict=True):
        assert row[row >= 0].tolist()[:8] == model.generate(prompt, 8, decoder="autoregressive").tokens
