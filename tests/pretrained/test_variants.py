"""Published folders that differ from the plainest, each held against what `transformers` does with it."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from helpers import PROSE, random_tokens
from published import END, END_OF_TURN, START, TEMPLATE, edit_json

import dlm_helpers as dlm
from dlm_helpers.pretrained import hub

TOKENS = random_tokens(1, 20, below=300) + 4
ASKED = [{"role": "user", "content": "a cat?"}]


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda family: shutil.copytree(tiny(family)[0], tmp_path / family)


def whole_weights(folder):
    return {
        name: each
        for shard in folder.glob("*.safetensors")
        for name, each in safetensors.torch.load(shard.read_bytes()).items()
    }


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "is_causal=False"),
        ({"mask_token_id": 3}, "mask_token_id"),
        ({"architectures": ["LlamaForDiffusionLM"]}, "LlamaForDiffusionLM"),
    ],
)
def test_another_model_under_a_causal_familys_name_is_refused(copy_of, changes, cause):
    edit_json((folder := copy_of("llama")) / "config.json", **changes)
    with pytest.raises(ValueError, match=cause):
        dlm.load(folder)


def test_one_file_beats_a_stale_index_and_a_head_that_differs_beats_the_config(copy_of):
    weights = whole_weights(folder := copy_of("llama"))
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(dlm.load(folder, "cpu").network(TOKENS), theirs(TOKENS).logits, atol=2e-4, rtol=1e-4)


def test_the_tokenizers_end_token_ends_an_answer_too_and_then_it_is_a_chat_model(copy_of):
    folder = copy_of("qwen2")
    base = dlm.load(folder, "cpu")
    assert base.encode_prompt("a") == base.tokenizer.encode_prompt("a")
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>")
    model = dlm.load(folder, "cpu")
    assert model.encode_prompt("a") == model.encode_prompt([{"role": "user", "content": "a"}])
    assert (model.tokenizer.end_id, model.tokenizer.other_ends) == (END, {END_OF_TURN})


def test_dream_begins_a_text_with_its_start_token(tiny):
    assert dlm.load(tiny("Dream")[0], "cpu").tokenizer.encode_prompt("a")[0] == START


def test_an_encoder_that_chats_stops_at_padding(copy_of):
    folder = copy_of("bert")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(folder / "tokenizer_config.json", pad_token="<|im_end|>")
    model = dlm.load(folder, "cpu")
    model.network.model.get_output_embeddings().bias.data[END_OF_TURN] = 100
    assert model.generate(ASKED, 8).finish_reason == "stop"


def test_an_encoder_that_learns_pairs_can_end_its_answers(tiny, tmp_path):
    rows = [{"prompt": f"{n} cats", "answer": "a dog"} for n in range(200)]
    model = dlm.train(rows, pretrained=tiny("bert")[0], steps=1, out=tmp_path, progress=False)
    assert model.tokenizer.end_id not in model.network.config.never


def test_spare_rows_of_the_head_are_never_drawn(tiny):
    model = dlm.load(tiny("qwen2")[0], "cpu")
    drawn = {token for out in model.generate([ASKED] * 50, 40, temperature=100, seed=0) for token in out.tokens}
    assert model.tokenizer.vocab_size == 320 and 300 < max(drawn) < 310


def test_a_begun_answer_is_read_as_transformers_continues_it(tiny):
    messages = [*ASKED, {"role": "assistant", "content": "a dog"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tiny("llama")[0])
    expected = theirs.apply_chat_template(messages, continue_final_message=True).input_ids
    assert dlm.load(tiny("llama")[0], "cpu").encode_prompt(messages) == expected


@pytest.mark.parametrize("written", ["{{ call.function.name }}({{ call.function.arguments.n + 1 }})", None])
def test_a_tool_call_is_learned_as_the_template_writes_it_or_else_as_json(copy_of, tmp_path, capsys, written):
    folder = copy_of("llama")
    if written:
        calls = "{{ m.content }}{% for call in m.tool_calls or [] %}" + written + "{% endfor %}"
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.content }}", calls))
    answer = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"n": 1}'}}]}
    rows = [{"messages": [{"role": "user", "content": str(n)}, answer]} for n in range(200)]
    dlm.train(rows, pretrained=folder, lora=1, steps=1, out=tmp_path / "run")
    expected = "f(2)" if written else json.dumps({"name": "f", "arguments": {"n": 1}})
    assert f"It learns to write: '{expected}<|im_end|>'" in capsys.readouterr().err


@pytest.fixture
def sentencepiece_folder(copy_of):
    """With only tokenizer.model, and bytes for what it has no piece for."""
    import sentencepiece

    folder = copy_of("llama")
    for path in (*folder.glob("tokenizer*"), *folder.glob("chat_template*")):
        path.unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 310, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()), model_writer=file, **options
        )
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ messages[0].content }}:"})
    )
    return folder


def test_sentencepiece_text_is_that_of_transformers(sentencepiece_folder):
    model = dlm.load(sentencepiece_folder, "cpu")
    theirs, ours = transformers.AutoTokenizer.from_pretrained(sentencepiece_folder), model.tokenizer
    for before in ("the", "the 猫猫", "a 🙂🙂"):
        for after in (" cat", "猫 é", "\n🙂"):
            given = ours.encode(before)
            assert ours.decode_after(given, ours.encode(before + after)[len(given) :]) == after

    class Cat(dlm.Decoder):
        def passes(self, model, rows, sampler):
            rows[0].advance([*ours.encode("cat 猫"), ours.end_id])
            yield

    out = model.generate(ASKED, decoder=Cat())
    assert out.text == theirs.decode(out.tokens) == "cat 猫"
    assert model.generate("the", chat=False, decoder=Cat()).text == " cat 猫"


def test_shards_are_fetched_by_the_index_whatever_their_names(tmp_path, monkeypatch):
    (tmp_path / hub.INDEX).write_text(
        json.dumps({"weight_map": {"a": "part_1.safetensors", "b": "part_2.safetensors"}})
    )
    asked = []
    monkeypatch.setattr(hub, "download", lambda name, files, revision: asked.extend(files) or tmp_path)
    hub.download_model("owner/model", None)
    assert {"tokenizer.model", "part_1.safetensors", "part_2.safetensors"} <= set(asked)
