"""Training with state: self-conditioning, rollouts, and a network of the user's own."""

import json

import pytest
import torch
from helpers import PROSE, TINY, batch_of, random_network, random_tokens, run_python, seeded
from safetensors.torch import load_file
from torch import nn

import dlm_helpers as dlm
from dlm_helpers.training import trainer
from dlm_helpers.training.defaults import complete_recipe
from dlm_helpers.training.rollouts import rollout_loss

PAIRS = [
    {"prompt": f"{number} {animal}" + "!" * (number % 5), "answer": sound}
    for number in range(100)
    for animal, sound in [("cat", "it purrs"), ("dog", "that one barks")]
]
SMALL = {name: value for name, value in TINY.items() if name != "size"}


class Remembering(nn.Module):
    state_width = 32

    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.places = nn.Embedding(vocab_size, 32), nn.Parameter(torch.randn(48, 32))
        self.layers = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head, self.unused = nn.Linear(32, vocab_size), nn.Linear(2, 2)
        self.register_buffer("large", torch.tensor(100_001))

    def forward(self, ids, state):
        hidden = self.layers(self.embed(ids) + self.places[: ids.shape[1]] + state / 2)
        return self.head(hidden), hidden


class Forgetful(nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)


class Misshapen(Forgetful):
    state_width = 4

    def forward(self, ids, state):
        return super().forward(ids), state[..., :1]


@pytest.mark.parametrize("objective", ["mdlm", "sedd", "uniform"])
def test_a_checkpoint_records_its_state_which_training_has_learned_to_use(tmp_path, objective):
    dlm.train([PROSE], objective=objective, self_conditioning=True, steps=8, out=tmp_path, **TINY)
    model = dlm.load(tmp_path, "cpu")
    assert model.recipe.self_conditioning and model.runner.state_width == 64 and model.network.state_gain.any()
    assert model.generate("the", 8).tokens == model.generate(["the cat sees", "the"], 8)[1].tokens
    with_state = model.bits_per_byte(PROSE[:200])
    model.network.state_gain.mul_(100)
    assert model.bits_per_byte(PROSE[:200]) == with_state  # the ELBO is that of passes with the empty state
    with pytest.warns(UserWarning, match="runs eager"):
        assert not dlm.load(tmp_path, "cpu", compile=True).compiled
    with pytest.raises(ValueError, match="int8"):
        dlm.load(tmp_path, dtype="int8")
    with pytest.raises(ValueError, match="self_conditioning"):
        model.generate("the", 8, decoder=dlm.Diffusion(approximate_cache=2))


def test_a_checkpoint_without_the_new_keys_loads_as_it_was(tmp_path):
    before = dlm.train([PROSE], objective="mdlm", steps=2, out=tmp_path, **TINY).generate("the", 8)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["network"]["self_conditioning"]
    for name in ("self_conditioning", "rollout", "mask_share", "network"):
        del config["recipe"][name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert dlm.load(tmp_path, "cpu").generate("the", 8).tokens == before.tokens


def test_a_rollout_carries_each_row_on_until_its_passes_are_spent_and_never_shows_the_answer():
    network = random_network(self_conditioning=True)
    network.state_gain.fill_(1.0)
    calls, pool = [], {}
    network.register_forward_hook(
        lambda _, given, named, out: calls.append((given[0], named["state"], out)), with_kwargs=True
    )
    first, second = batch_of(random_tokens(4, 9)), batch_of(random_tokens(4, 12, seed=1))
    rollout_loss(network, first, seeded(), pool, 8, 0.0, True)
    assert len(calls) == 4 and not calls[0][1].any() and pool["left"].tolist() == [4] * 4
    pool["left"][2] = 0
    rollout_loss(network, second, seeded(1), pool, 8, 0.0, True)
    state, carried = calls[4][1], calls[3][2][1]
    assert torch.equal(state[[0, 1, 3], :9], carried[[0, 1, 3]]) and not state[2].any()
    assert torch.equal(pool["x0"][2], second.x0[2]) and torch.equal(pool["x0"][0, :9], first.x0[0])
    assert pool["left"].tolist() == [0, 0, 4, 0] and pool["scored"].sum(1).tolist() == [8, 8, 11, 8]

    # With other answers, the same pool gives the network the same inputs.
    inputs = []
    for shift in (0, 1):
        calls.clear()
        other = pool | {"x0": (pool["x0"] + shift * pool["scored"]) % 10, "left": torch.full((4,), 8)}
        rollout_loss(network, second, seeded(2), other, 8, 0.0, True)
        inputs.append(torch.stack([given for given, *_ in calls]))
    assert torch.equal(*inputs)


def test_a_rollout_resumes_exactly(tmp_path, monkeypatch):
    settings = {"self_conditioning": True, "rollout": 12, "steps": 10, **TINY}
    whole = dlm.train(PAIRS, out=tmp_path / "whole", **settings)
    assert (whole.recipe.objective, whole.recipe.keep, whole.default_decoder) == ("uniform", "last", "refining")
    step = trainer.ModelTrainer.step

    def interrupted(self):
        if self.state.progress.steps == 4:
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.ModelTrainer, "step", interrupted)
        dlm.train(PAIRS, out=tmp_path / "parts", **settings)
    assert dlm.load(tmp_path / "parts").training["steps"] == 4
    resumed = dlm.train(PAIRS, out=tmp_path / "parts", **settings)
    assert all(map(torch.equal, whole.network.parameters(), resumed.network.parameters()))
    assert not [name for name in load_file(tmp_path / "parts" / "resume.safetensors") if name.startswith("pool")]


def test_a_users_network_with_state_trains_loads_and_is_compared(tmp_path):
    generator_before = torch.get_rng_state()
    settings = SMALL | {"network": Remembering, "rollout": 4, "batch_size": 8}
    model = dlm.train(PAIRS, steps=200, out=tmp_path / "mine", **settings)
    _, twin = dlm.train_twins(PAIRS, steps=2, out=tmp_path / "brief", **settings)
    assert torch.equal(generator_before, torch.get_rng_state()) and twin.recipe.network is None
    assert [out.text for out in model.generate(["77 cat!!", "78 dog!!!"])] == ["it purrs", "that one barks"]
    assert model.recipe.self_conditioning
    assert int(dlm.load(tmp_path / "mine").network.module.large) == 100_001
    report = dlm.compare(tmp_path / "mine", PAIRS, twin=twin, prompts=5, batch_sizes=(), decoders=["refining"])
    assert report.results["rows"]["refining"]["accuracy"][0] > 0.5
    done = run_python(f"import dlm_helpers as dlm; dlm.load({str(tmp_path / 'mine')!r})", check=False)
    assert "no network 'Remembering'. dlm.register_network adds one" in done.stderr


def test_a_model_with_state_cannot_learn_from_its_own_answers(tmp_path):
    dlm.train(PAIRS, self_conditioning=True, steps=1, out=tmp_path / "first", **TINY)
    with pytest.raises(ValueError, match="cannot be combined with self_conditioning"):
        dlm.reinforce(tmp_path / "first", PAIRS, steps=1, out=tmp_path / "second", progress=False)


def test_a_users_network_trains_every_weight_and_its_dropout_follows_the_seed(tmp_path):
    class Odd(Forgetful):
        layers = 2

        def __init__(self, vocab_size):
            super().__init__(vocab_size)
            self.scale, self.drop = nn.Parameter(torch.tensor(1.0)), nn.Dropout(0.5)

        def forward(self, ids):
            return self.scale * self.drop(super().forward(ids))

    before = torch.get_rng_state()
    first, second = (dlm.train([PROSE], network=Odd, steps=3, out=tmp_path / name, **SMALL).network for name in "ab")
    assert all(map(torch.equal, first.parameters(), second.parameters())) and first.module.scale != 1
    assert torch.equal(before, torch.get_rng_state()) and not first.training


def test_a_named_recipe_gets_the_defaults_that_follow_from_a_network_or_a_rollout():
    recipe = complete_recipe("python-mdlm", {"network": Remembering})[0]
    assert recipe.self_conditioning and recipe.objective == "mdlm"
    assert complete_recipe("sudoku-ar", {"objective": "uniform", "rollout": 8})[0].keep == "last"


def test_a_model_that_knows_no_masks_infills_its_whole_budget(tmp_path):
    model = dlm.train([PROSE], objective="uniform", steps=2, out=tmp_path, **TINY)
    assert len(model.infill("the", " sees", 6, decoder=dlm.Refining(steps=2)).tokens) == 6
    scores = [model.bits_per_byte(PROSE[:600], seed=seed) for seed in range(4)]
    assert max(scores) < 1.5 * min(scores)


def test_a_users_network_needs_no_state(tmp_path):
    model = dlm.train([PROSE], network=Forgetful, steps=3, out=tmp_path, **SMALL)
    assert model.recipe.objective == "mdlm" and max(model.generate("the", 8).tokens) <= model.tokenizer.end_id


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"objective": "joint", "self_conditioning": True}, "self_conditioning applies to objective='mdlm' or"),
        ({"objective": "block", "self_conditioning": True}, "self_conditioning applies"),
        ({"self_conditioning": "yes"}, "self_conditioning must be"),
        (
            {"self_conditioning": True, "pretrained": "owner/model", "vocab_size": None},
            "self_conditioning cannot be combined",
        ),
        ({"objective": "uniform", "pretrained": "owner/model"}, "cannot be combined with pretrained"),
        ({"objective": "mdlm", "rollout": 8}, "rollout applies to objective='uniform'"),
        ({"objective": "uniform", "wrong_tokens": 0.2}, "wrong_tokens applies"),
        ({"objective": "uniform", "mask_share": 2}, "mask_share"),
        ({"rollout": 8}, "rollout needs prompts"),
        ({"rollout": 8, "loss": print}, "rollout has a loss of its own"),
        ({"objective": "sedd", "network": Forgetful}, "network applies"),
        ({"network": Forgetful, "size": "nano"}, "size describes our backbone"),
        ({"network": Forgetful, "self_conditioning": True}, "Forgetful has none"),
        ({"network": Forgetful(4)}, "a subclass of nn.Module"),
        ({"network": Misshapen}, "Misshapen"),
        ({"network": "SudokuNetwork"}, "a grid of 81 or 36 cells"),
    ],
)
def test_settings_that_cannot_work_together_are_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(ValueError, match=cause):
        dlm.train([PROSE], steps=1, out=tmp_path, **SMALL | settings)
