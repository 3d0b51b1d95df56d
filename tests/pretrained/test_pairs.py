"""Turning a published model into a diffusion model on pairs, with and without adapters."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from published import END_OF_TURN

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.training import loop
from dlm_helpers.training.defaults import complete_recipe
from dlm_helpers.training.trainer import ModelTrainer

QUIET = {"progress": False, "device": "cpu"}
ANIMALS = ("cat", "dog")
PAIRS = [{"prompt": f"{n} {ANIMALS[n % 2]}", "answer": f"the {ANIMALS[n % 2]} sees a river"} for n in range(120)]


@pytest.fixture(scope="module")
def twins(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins") / "run"
    settings = {"pretrained": tiny("llama")[0], "lora": 8, "steps": 120, "batch_size": 8, "learning_rate": 0.03}
    return folder, *dlm.train_twins(PAIRS, out=folder, **settings, **QUIET)


def test_both_twins_learn_the_pairs_and_stop_at_the_templates_end_of_turn(twins):
    _, model, twin = twins
    assert twin.training["positions"] >= model.training["positions"]
    assert (model.recipe.objective, model.recipe.shifted, twin.recipe.objective, twin.recipe.lora) == (
        "joint",
        True,
        "ar",
        8,
    )
    for each in (model, twin):
        out = each.generate("57 dog")
        assert (out.text, out.finish_reason, each.tokenizer.end_id) == ("the dog sees a river", "stop", END_OF_TURN)
    assert model.generate("57 dog").passes < twin.generate("57 dog").passes


def test_only_answers_are_scored_and_prompts_go_through_the_template(tiny):
    chats = [
        {
            "messages": [
                {"role": "system", "content": "a"},
                {"role": "user", "content": f"{n}"},
                {"role": "assistant", "content": "the cat"},
            ]
        }
        for n in range(99)
    ]
    recipe, source = complete_recipe(chats, {"pretrained": tiny("llama")[0], "lora": 2, "batch_size": 1})
    batch = ModelTrainer(recipe, torch.device("cpu"), source).data.batch(0)
    own = transformers.AutoTokenizer.from_pretrained(tiny("llama")[0])
    given = own.decode(batch.x0[batch.present & ~batch.scored])
    assert given in {
        own.apply_chat_template(c["messages"][:2], tokenize=False, add_generation_prompt=True) for c in chats
    }
    assert own.decode(batch.x0[batch.scored]) == "the cat<|im_end|>"


def test_a_batch_in_pieces_has_the_gradient_of_the_whole(tiny, monkeypatch):
    def gradient():
        trainer = ModelTrainer(recipe, torch.device("cpu"), source)
        trainer.compute_gradient()
        return trainer.state.network.layers[0].down.b.grad, len(list(trainer.batch_losses(0)))

    pairs = [{"prompt": f"{n}", "answer": " cat" * (1 + n % 30)} for n in range(99)]
    recipe, source = complete_recipe(
        pairs, {"pretrained": tiny("llama")[0], "lora": 2, "objective": "ar", "batch_size": 5}
    )
    whole, one = gradient()
    monkeypatch.setattr("dlm_helpers.training.data.TOKENS_AT_ONCE", 1)
    pieced, five = gradient()
    assert (one, five) == (1, 5) and (pieced - whole).norm() < 0.03 * whole.norm()


def test_a_run_stores_only_adapters_and_finds_its_base_or_says_why_not(tiny, tmp_path):
    base, run = shutil.copytree(tiny("llama")[0], tmp_path / "base"), tmp_path / "run"
    trained = dlm.train(PAIRS, pretrained=base, lora=2, steps=3, out=run, **QUIET)
    stored = safetensors.torch.load_file(run / "model.safetensors")
    assert all(name.endswith((".a", ".b", ".mask")) for name in stored) and not (run / "tokenizer.json").exists()
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="need their base model"):
        dlm.load(run)
    assert torch.equal(dlm.load(run, "cpu", base=moved).network.embedding[-1], stored["embed.mask"].float())
    assert dlm.load(run, "cpu", base=moved).generate("1 dog").tokens == trained.generate("1 dog").tokens

    shard = next(path for path in moved.glob("*.safetensors") if b"layers.0.mlp.down" in path.read_bytes())
    tensors = safetensors.torch.load(shard.read_bytes())
    tensors["model.layers.0.mlp.down_proj.weight"][-1, -1] += 1
    safetensors.torch.save_file(tensors, shard)
    with pytest.raises(ValueError, match="trained on another base model"):
        dlm.load(run, base=moved)


@pytest.mark.parametrize(
    ("family", "objective", "lora"),
    [
        *(("qwen2", objective, 4) for objective in ("ar", "mdlm", "block", "joint")),
        ("llada", "mdlm", 4),
        ("llama", "joint", None),
        ("modernbert", "mdlm", None),
    ],
)
def test_every_objective_learns_from_pairs(tiny, tmp_path, family, objective, lora):
    settings = {"pretrained": tiny(family)[0], "objective": objective, "lora": lora, "learning_rate": 0.02}
    model = dlm.train(PAIRS, steps=40, batch_size=4, out=tmp_path, **settings, **QUIET)
    first, *_, last = model.training["curve"]
    assert last["bits_per_byte"] < 0.8 * first["bits_per_byte"]
    assert model.generate("7 dog").tokens == model.generate([{"role": "user", "content": "7 dog"}]).tokens


def test_adapters_learn_from_text_and_then_continue_it(tiny, book, tmp_path):
    model = dlm.train(book, pretrained=tiny("llama")[0], lora=2, steps=2, context=32, out=tmp_path, **QUIET)
    assert model.encode_prompt("the cat") == model.tokenizer.encode("the cat") and model.recipe.shifted


def test_a_run_of_adapters_continues_to_the_same_weights(tiny, tmp_path, monkeypatch):
    def train(name):
        dlm.train(PAIRS, pretrained=tiny("llama")[0], lora=2, steps=6, ar_steps=2, out=tmp_path / name, **QUIET)
        return (tmp_path / name / "model.safetensors").read_bytes()

    def interrupting(state, *rest):
        if state.progress.steps == 4:
            raise KeyboardInterrupt
        return descend(state, *rest)

    descend = loop.descend
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "descend", interrupting)
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        train("broken")
    assert (tmp_path / "broken" / "resume.safetensors").exists() and train("broken") == train("whole")


@pytest.mark.parametrize("family", ["llama", "llama3", "qwen2", "mistral"])
def test_a_merged_folder_gives_our_logits_and_text_in_transformers(tiny, tmp_path, family):
    model = dlm.train(PAIRS, pretrained=tiny(family)[0], lora=4, steps=12, out=tmp_path / "run", **QUIET)
    model.save_pretrained(merged := tmp_path / "merged")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    template = transformers.AutoTokenizer.from_pretrained(merged).apply_chat_template
    given = template([{"role": "user", "content": "7 dog"}], add_generation_prompt=True, return_tensors="pt")
    assert given.input_ids[0].tolist() == model.encode_prompt("7 dog") and not any(report.values())
    torch.testing.assert_close(theirs(**given).logits, model.network(given.input_ids), atol=1e-3, rtol=0)
    written = theirs.generate(**given, max_new_tokens=8, do_sample=False)[0, given.input_ids.shape[1] :].tolist()
    ours = model.generate("7 dog", 8, decoder="autoregressive").tokens
    assert ours == [token for token in written if token not in model.tokenizer.ids.ends]
    assert theirs.config.tie_word_embeddings == (family == "llama")
    assert dlm.load(merged, "cpu").generate("7 dog", 8).tokens == ours
    with pytest.raises(FileExistsError, match="not an empty folder"):
        model.save_pretrained(merged)


def test_a_model_with_no_template_gets_a_plain_one(tiny, tmp_path):
    base = shutil.copytree(tiny("llama")[0], tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    model = dlm.train(PAIRS, pretrained=base, lora=2, steps=1, out=tmp_path / "run", **QUIET)
    assert model.tokenizer.decode(model.encode_prompt("7 dog")) == "user:\n7 dog\nassistant:\n"


def test_defaults_follow_the_lengths_of_the_pairs_and_never_replace_a_setting(tiny):
    def recipe(words, **settings):
        pairs = [{"prompt": f"{n}", "answer": " cat" * words} for n in range(99)]
        return complete_recipe(pairs, {"pretrained": tiny("llama")[0], "lora": 2, **settings})[0]

    short, long = recipe(2), recipe(120)
    assert (short.block_size, short.blocks, short.context) == (4, 1, 64)
    assert (long.block_size, long.blocks, long.context) == (16, 8, 192) and long.batch_size < short.batch_size / 4
    assert (recipe(2, block_size=5).block_size, recipe(2, objective="block").shifted) == (5, False)


def test_start_continues_adapters_and_each_twin_from_its_own(twins, tmp_path):
    folder, *before = twins
    after = dlm.train_twins(PAIRS[:80], start=folder, steps=1, learning_rate=1e-9, out=tmp_path / "more", **QUIET)
    for old, new in zip(before, after, strict=True):
        torch.testing.assert_close(new.network.state_dict(), old.network.state_dict())
        assert (new.recipe.objective, new.recipe.shifted) == (old.recipe.objective, old.recipe.shifted)
    with pytest.raises(FileExistsError, match="weights to start from"):
        dlm.train(PAIRS, start=folder, steps=1, out=folder, overwrite=True, **QUIET)


def test_the_commands_train_twins_with_adapters_and_compare_them_in_int8(tiny, tmp_path, capsys):
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    run = ["--pretrained", str(tiny("llama")[0]), "--lora", "2", "--steps", "2", "--held-out", "0.3"]
    assert main(["train", str(file), "--twin", *run, "--out", str(tmp_path / "run")]) == 0
    assert "with adapters of rank 2" in capsys.readouterr().out
    report = dlm.compare(tmp_path / "run", file, prompts=5, batch_sizes=[2], memory=False, dtype="int8")
    assert "decoding in int8" in str(report) and not report.results["twin_is_weaker"]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (None, {"lora": 4}, "needs pretrained"),
        (None, {"compile": True}, "for a run with lora"),
        ("llama", {"lora": 0}, "lora must be a whole number"),
        ("bert", {"lora": 4}, "is an encoder"),
        ("llama", {"objective": "mdlm", "shifted": True}, "shifted applies to"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tiny, tmp_path, family, settings, message):
    with pytest.raises(ValueError, match=message):
        dlm.train(PAIRS, pretrained=family and tiny(family)[0], steps=1, out=tmp_path, **settings, **QUIET)


def test_only_a_causal_model_from_a_published_one_is_exported(programs, tiny, tmp_path):
    for model in (programs, dlm.load(tiny("Dream")[0], "cpu")):
        with pytest.raises(ValueError, match="save_pretrained needs"):
            model.save_pretrained(tmp_path / "merged")
