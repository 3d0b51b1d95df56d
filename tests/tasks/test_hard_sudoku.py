import random
from itertools import islice

import pytest
import torch
from published import public_task

import dlm_helpers as dlm
from dlm_helpers.tasks.exact_cover import choices_of, grid_of, needs_a_guess, solution_of, solutions, sparse_puzzles
from dlm_helpers.tasks.hard_sudoku import diabolical, sparse
from dlm_helpers.tasks.sudoku import solve
from dlm_helpers.training.sudoku_network import SudokuNetwork

HARD = dlm.task("sudoku_hard")


def count_solutions(grid, most=2):
    return len(list(islice(solutions(choices_of(grid)), most)))


def test_the_two_solvers_agree():
    for example in [*HARD.examples(3), *dlm.task("sudoku").examples(5)]:
        other = solve([int(cell) for cell in example.prompt.replace(".", "0")], (3, 3), random.Random(0))
        assert solution_of(example.prompt) == example.answer == "".join(map(str, other))
        assert HARD.check(example, example.answer) and count_solutions(example.prompt) == 1


def test_the_solver_finds_every_solution_once_and_none_for_a_clash():
    answer = HARD.examples(1)[0].answer
    grid = answer.replace("1", ".").replace("2", ".")  # swapping the two digits gives another solution
    found = [grid_of(each) for each in solutions(choices_of(grid))]
    assert {answer, answer.translate(str.maketrans("12", "21"))} <= set(found) and len(set(found)) == len(found)
    assert all(HARD.unsolved(grid, each) is None for each in found)
    assert solution_of("55" + "." * 79) is None and solution_of("12345678." + "........9" + "." * 63) is None


def test_the_sparse_puzzles_are_sparse_hard_and_made_by_the_walk():
    clues = sorted(81 - grid.count(".") for grid in sparse())
    assert len(set(sparse())) == 1700 and clues[0] <= 19 and clues[850] == 20
    for grid in [*sparse()[::40], *sparse_puzzles(0, steps=30)]:
        assert count_solutions(grid) == 1 and needs_a_guess(choices_of(grid))
    assert not needs_a_guess(choices_of(solution_of(sparse()[0])[:70]))


def test_training_draws_no_held_out_puzzle(monkeypatch):
    public_task("sudoku_hard", "train")
    splits = [set(diabolical(split)) for split in ("train", "validation", "test")]
    assert sum(map(len, splits)) == len(set.union(*splits)) == 39_719
    drawn = []
    monkeypatch.setattr(
        "dlm_helpers.tasks.hard_sudoku.solution_of", lambda grid: drawn.append(grid) or solution_of(grid)
    )
    assert all(HARD.check(example, example.answer) for example in HARD.examples(200, "train", seed=5))
    assert set(drawn) <= splits[0] | set(sparse()) and set(drawn) & splits[0] and set(drawn) & set(sparse())


@pytest.mark.parametrize("n", [6, 9])
def test_the_network_treats_all_digits_and_all_bands_alike(n):
    torch.manual_seed(0)
    network = SudokuNetwork(260)
    digits, clue = torch.randint(n, (2, n * n)), 128 * torch.randint(2, (2, n * n))
    rename, move = torch.randperm(n), torch.arange(n * n).roll(n * n // 3)

    def logits(cells):
        ids = torch.nn.functional.pad(cells + 16, (1, 1), value=256)
        _, state = network(ids, torch.zeros(2, n * n + 2, network.state_width))
        return network(ids, state)[0][:, 1:-1, 16 : 16 + n]

    plain = logits(digits + clue)
    assert torch.allclose(logits((rename[digits] + clue)[:, move])[..., rename], plain[:, move], atol=1e-4)
    assert plain.std() > 0.01


def test_the_shipped_model_solves_hard_puzzles_and_reports_a_failure():
    model = dlm.load("sudoku", "cpu")
    examples = HARD.examples(12, "validation")
    outputs = model.generate([each.prompt for each in examples], effort="high")
    assert [(out.text, out.unsolved) for out in outputs] == [(each.answer, None) for each in examples]
    assert sum(weight.numel() for weight in model.network.parameters()) < 10**6
    with pytest.warns(dlm.UnsolvedWarning):
        out = model.generate(sparse()[0], decoder=dlm.Refining(steps=2))
    assert "has two" in out.unsolved and len(out.text) == 81


@pytest.mark.filterwarnings("ignore::dlm_helpers.UnsolvedWarning")
def test_decoding_never_asks_the_checker(monkeypatch):
    model, prompt = dlm.load("sudoku", "cpu"), HARD.examples(1, "validation")[0].prompt
    honest = model.generate(prompt)
    monkeypatch.setattr(type(HARD), "clash", lambda self, grid: None if "." in grid else "no")
    assert (out := model.generate(prompt)).unsolved == "no" and (out.text, out.passes) == (honest.text, honest.passes)


def test_a_name_gets_the_models_own_settings_and_keeps_its_kind_under_an_effort():
    model = dlm.load("sudoku", "cpu")
    assert model.decoder() == model.decoder("refining") == model.decoder(effort="high") and model.decoder().restarts
    assert isinstance(model.decoder("diffusion", effort="low"), dlm.Diffusion)
    assert [model.decoder(effort=effort).restarts for effort in ("instant", "low", "medium")] == [0, 0, 0]
