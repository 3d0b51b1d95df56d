"""An objective, a decoder and a task from outside the package; and a user's own network, shape and tokenizer."""

import re
from dataclasses import dataclass

import pytest
import tokenizers
import torch
import transformers
from helpers import PROSE, TINY, random_network, run_python, seeded

import dlm_helpers as dlm
from dlm_helpers.common.shipped import PACKAGE
from dlm_helpers.decoding import Sampler, as_denoiser, decode, left_to_right
from dlm_helpers.diffusion import Batch, ar_loss, as_network, block_loss, mdlm_bound, mdlm_loss
from dlm_helpers.measure import line_up, race
from dlm_helpers.model.decoders import DECODERS
from dlm_helpers.tasks.base import TASKS
from dlm_helpers.training.objectives import OBJECTIVES
from dlm_helpers.transformer import Runner, TransformerConfig


@pytest.fixture(autouse=True)
def tables_are_put_back():
    before = [(table, dict(table)) for table in (OBJECTIVES, DECODERS, TASKS)]
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)


class Sounds(dlm.Task):
    name = "sounds"
    max_new_tokens = 8
    sample_size = 100

    def draw(self, rng, split):
        number = 3 * rng.randrange(100) + ("train", "validation", "test").index(split)
        animal, sound = rng.choice([("cat", "it purrs"), ("dog", "that one barks"), ("owl", "a hoot")])
        return dlm.Example(f"{number} {animal}", sound)

    def check(self, example, answer):
        return answer.split()[-1:] == example.answer.split()[-1:]


@dataclass(frozen=True, kw_only=True)
class Pairwise(dlm.Diffusion):
    def passes(self, model, rows, sampler):
        yield from dlm.Diffusion.passes(self.with_settings(rule=left_to_right(2)), model, rows, sampler)


def test_one_of_each_is_added_from_outside_and_then_trained_decoded_and_raced(tmp_path):
    given = set()

    def doubled(network, batch, generator, schedule):
        given.add(schedule.__name__)
        return 2 * mdlm_loss(network, batch, generator, schedule)

    dlm.register_objective("doubled", dlm.Objective(loss=doubled, decoder="pairwise"))
    dlm.register_decoder("pairwise", Pairwise())
    settings = TINY | {"batch_size": 16, "steps": 120, "objective": "doubled", "schedule": "cosine"}
    model, _ = dlm.train_twins(Sounds(), out=tmp_path / "run", **settings)
    assert given == {"cosine"} and model.decoders == ("pairwise", "diffusion", "remasking")
    out = dlm.load(tmp_path / "run").generate("5 dog")
    assert out.text == "that one barks" and out.passes == (len(out.tokens) + 2) // 2

    report = dlm.compare(tmp_path / "run", Sounds(), prompts=10, batch_sizes=(), decoders=["pairwise"], memory=False)
    assert {label: row["accuracy"][0] for label, row in report.results["rows"].items()} == {"AR twin": 1, "pairwise": 1}
    assert report.results["trained_on_it"] == [True, True]

    del TASKS["sounds"]
    with pytest.raises(ValueError, match=r"no task 'sounds'.*register_task"):
        dlm.load(tmp_path / "run")
    del OBJECTIVES["doubled"]
    with pytest.raises(ValueError, match=r"needs code of yours.*register_objective"):
        dlm.load(tmp_path / "run")


def test_a_built_in_name_cannot_be_taken():
    for register, arguments in (
        (dlm.register_objective, ("mdlm", dlm.Objective(loss=mdlm_loss))),
        (dlm.register_decoder, ("diffusion", Pairwise())),
        (dlm.register_task, (type("Mine", (Sounds,), {"name": "story"}),)),
    ):
        with pytest.raises(ValueError, match=r"built-in|shipped"):
            register(*arguments)


def test_a_subclass_is_treated_like_its_parent(models):
    with pytest.raises(ValueError, match="cannot use the Pairwise decoder, which needs a denoiser of masks"):
        models["ar"].generate("a", decoder=Pairwise())
    assert vars(models["block"].decoder(Pairwise())) == vars(models["block"].decoder(dlm.Diffusion()))
    dlm.register_decoder("pairwise", Pairwise())
    assert "pairwise" not in models["ar"].decoders
    assert models["joint"].decoder("pairwise", effort="low") == Pairwise(threshold=0.5, block_size=8)


def test_a_decoder_with_only_passes_decodes_and_races(models):
    class Sevens(dlm.Decoder):
        def passes(self, model, rows, sampler):
            for row in rows:
                assert row.prompt == models["joint"].encode_prompt("a ")  # its last space too
                row.advance([7] * row.room)
            yield

    entries = line_up(models["joint"], models["ar"], [Sevens(), Sevens(), "ngram"])
    assert list(entries) == ["AR twin", "Sevens", "Sevens 2", "AR twin + n-gram drafts"]
    assert line_up(models["joint"], models["ar"], {"mine": "ngram"})["mine"].model is models["ar"]
    assert race(entries, ["a "], warm_up=0, max_new_tokens=3)["Sevens 2"][0].tokens == [7, 7, 7]


@pytest.mark.parametrize("kind", ["ar", "mdlm", "joint", "block", "sedd"])
def test_a_models_runner_is_what_decode_takes(models, kind):
    model = models[kind]
    sampler = Sampler(mask_id=model.tokenizer.mask_id)
    (row,) = decode(model.runner, model.decoder(), [model.encode_prompt("the")], 8, sampler, model.tokenizer.end_id)
    assert row.tokens == model.generate("the", 8).tokens


@pytest.mark.parametrize("kind", ["mdlm", "block"])
def test_a_bare_runner_attends_as_its_network_was_trained_to(models, kind):
    model = models[kind]
    prompts, options = [model.encode_prompt("the cat sees")], {"temperature": 1.0, "seed": 0}
    (row,) = decode(
        Runner(model.network), dlm.Diffusion(), prompts, 12, Sampler(**options, mask_id=model.tokenizer.mask_id)
    )
    assert row.tokens == model.generate("the cat sees", 12, **options).tokens


def test_a_decoder_that_needs_a_causal_cache_refuses_full_attention(models):
    for model in (Runner(models["mdlm"].network), as_denoiser(random_network(), 20)):
        with pytest.raises(ValueError, match="only full attention"):
            decode(model, dlm.Autoregressive(), [[1]], 4, Sampler())


def test_an_adapted_module_has_the_losses_and_the_text_of_the_backbone():
    backbone = random_network()
    batch = Batch.of(torch.randint(10, (3, 9), generator=seeded()), 11, lengths=torch.tensor([9, 4, 9]))

    def plain(ids):
        return backbone(ids, "full")

    for function in (mdlm_loss, mdlm_bound):
        torch.testing.assert_close(function(as_network(plain), batch, seeded()), function(backbone, batch, seeded()))
    ours, theirs = (
        decode(model, dlm.Diffusion(cache=False), [[1], [2, 3, 4]], 6, Sampler(mask_id=11))
        for model in (as_denoiser(plain, 20), Runner(backbone))
    )
    assert [row.tokens for row in ours] == [row.tokens for row in theirs]
    for loss in (ar_loss, block_loss):
        with pytest.raises(ValueError, match="another pattern of attention"):
            loss(as_network(plain), batch, seeded())


def test_under_a_causal_loss_the_first_token_is_given():
    backbone, ids = random_network(input_only=1), torch.randint(10, (2, 6), generator=seeded())
    expected = torch.nn.functional.cross_entropy(backbone(ids)[:, :-1].mT, ids[:, 1:])
    torch.testing.assert_close(ar_loss(as_network(backbone, causal=True), Batch.of(ids, 11)), expected)


def test_a_masked_lm_of_transformers_trains_and_samples():
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **shape)).eval()
    optimizer, ids = torch.optim.Adam(bert.parameters(), 0.005), torch.arange(10, 16).repeat(8, 1)
    for step in range(60):
        mdlm_loss(as_network(bert), Batch.of(ids, mask_id=3), seeded(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    (row,) = decode(as_denoiser(bert, context=64), dlm.Diffusion(), [[10, 11]], 4, Sampler(mask_id=3))
    assert row.tokens == [12, 13, 14, 15]


def test_a_runner_decodes_between_the_steps_of_training():
    network, batch = random_network().requires_grad_(), Batch.of(torch.arange(8)[None], 11)
    runner = Runner(network)
    for rows in (1, 2):
        decode(runner, dlm.Autoregressive(), [[1]] * rows, 3, Sampler(mask_id=11))
        session = runner.open(rows, 8)
        session([[1, 2]] * rows, [0] * rows)
        torch.testing.assert_close(session([[3]] * rows, [2] * rows)[0, 0], network(torch.tensor([[1, 2, 3]]))[0, -1])
        mdlm_loss(network, batch, seeded()).backward()


def test_a_loss_may_call_its_network_by_keywords(book, tmp_path):
    def loss(network, batch, generator):
        return network(tokens=batch.x0, attention="causal").mean()

    assert dlm.train(book, loss=loss, steps=2, out=tmp_path, **TINY).training["positions"] == 2 * 4 * 48


def test_a_shape_and_a_tokenizer_of_ones_own_are_trained_stored_and_continued(book, tmp_path):
    own = tokenizers.SentencePieceBPETokenizer()
    own.train_from_iterator([PROSE], vocab_size=80, special_tokens=["<unk>"], show_progress=False)
    config = TransformerConfig(vocab_size=1, width=24, layers=1, heads=2, kv_heads=1, context=32, untied=True)
    settings = {"config": config, "tokenizer": own, "steps": 3, "out": tmp_path / "run", "progress": False}
    model, twin = dlm.train_twins(book, **settings)
    assert model.network.config == twin.network.config and model.network.output.shape == (81, 24)
    assert (
        model.tokenizer.encode("the cat") == own.encode("the cat").ids and 0 not in model.tokenizer.encode("<unk>")[:1]
    )
    assert model.tokenizer.count_bytes(model.tokenizer.encode("naïve café")) == len("naïve café".encode())
    assert dlm.train(book, **settings).training == model.training
    with pytest.raises(ValueError, match="your tokenizer's hash"):
        dlm.train(book, **settings | {"tokenizer": dlm.load("python").tokenizer})
    with pytest.raises(ValueError, match="size or config"):
        dlm.train(book, size="nano", **settings)


def test_the_references_examples_of_extending_run(tmp_path):
    section = (
        (PACKAGE / "README.md").read_text(encoding="utf-8").partition("## Bring your own")[2].partition("\n## ")[0]
    )
    code = "\n".join(re.findall(r"```python\n(.*?)```", section, re.S)).replace("steps=300", "steps=2")
    assert "[2, 3, 4, 5, 6, 7]" in run_python(code, cwd=tmp_path).stdout
