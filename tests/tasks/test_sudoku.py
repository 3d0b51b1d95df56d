import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp

import dlm_helpers as dlm
from dlm_helpers.tasks import Example
from dlm_helpers.tasks.sudoku import TRAINING_PUZZLES, training_puzzle

SUDOKU = dlm.task("sudoku")


def furthest_solution(example, box):
    """By integer programming: the most cells in which any solution differs from the example's."""
    (down, across), n = box, box[0] * box[1]
    r, c, d = np.indices((n, n, n)).reshape(3, -1)
    groups = (r * n + c, r * n + d, c * n + d, (r // down * down + c // across) * n + d)
    once = LinearConstraint(np.vstack([group == np.arange(n * n)[:, None] for group in groups]), 1, 1)
    clues, answer = (
        np.array([int(x) for x in text.replace(".", "0")])[r * n + c] == d + 1 for text in vars(example).values()
    )
    return n * n - round(milp(answer, constraints=once, integrality=1, bounds=(clues, 1)).fun)


@pytest.mark.parametrize("name", ["sudoku", "sudoku6"])
@pytest.mark.parametrize("split", ["train", "test"])
def test_each_puzzle_has_its_number_of_clues_and_one_solution(name, split):
    task = dlm.task(name)
    for example in task.examples(8, split):
        assert task.clues[0] <= task.cells - example.prompt.count(".") <= task.clues[1]
        assert task.check(example, example.answer) and task.unfamiliar(example.prompt) is None
        assert furthest_solution(example, task.box) == 0
    assert furthest_solution(Example("." * task.cells, example.answer), task.box) > 0


def test_no_test_grid_is_a_disguise_of_a_training_grid():
    """A disguise keeps the lengths of the cycles by which one digit's cells lead to another's."""

    def cycles(first, second):
        step, lengths = dict(zip(first, second, strict=True)), []
        while step:
            at, length = next(iter(step)), 0
            while at in step:
                at, length = step.pop(at), length + 1
            lengths.append(length)
        return sorted(lengths)

    def signature(grid):
        columns = [[grid.index(digit, 9 * row) % 9 for row in range(9)] for digit in "123456789"]
        return sorted(sorted(cycles(one, other) for other in columns) for one in columns)

    stock = [signature(training_puzzle(SUDOKU.box, SUDOKU.clues, at).answer) for at in range(TRAINING_PUZZLES)]
    assert all(signature(example.answer) in stock for example in SUDOKU.examples(5, "train"))
    assert not any(signature(example.answer) in stock for example in SUDOKU.examples(100, "test"))


def test_the_checker_rejects_each_kind_of_wrong_grid():
    example, other = SUDOKU.examples(2)
    answer, blank = example.answer, example.prompt.index(".")
    changed = answer[:blank] + str(int(answer[blank]) % 9 + 1) + answer[blank + 1 :]
    for wrong in (changed, other.answer, example.prompt, answer[:-1], answer + "1", "", "x" * 81):
        assert not SUDOKU.check(example, wrong)


@pytest.fixture(scope="module")
def model():
    return dlm.load("sudoku", "cpu")


def test_zeros_and_white_space_mean_the_same_and_clues_are_kept(model):
    (prompt,) = model.example_prompts(1)
    typed = "\r\n".join(" ".join(prompt[at : at + 9]) for at in range(0, 81, 9)).replace(".", "0")
    assert model.generate(typed, effort="low").text == model.generate(prompt, effort="low").text
    out = model.revise(prompt, "1" * 81)
    assert len(out.text) == 81 and all(clue in (".", digit) for clue, digit in zip(prompt, out.text, strict=True))


@pytest.mark.parametrize(
    ("grid", "cause"), [("." * 80, "81 cells, but this has 80"), ("x" * 81, "has 'x'"), ("", "has 0")]
)
def test_a_malformed_grid_is_named(model, grid, cause):
    with pytest.raises(ValueError, match=cause):
        model.generate(grid)
    with pytest.raises(ValueError, match=cause):
        model.revise(model.example_prompts(1)[0], grid)


def test_a_grid_with_a_clash_gives_a_warning(model):
    with pytest.warns(dlm.UnfamiliarPromptWarning, match="row 1 has two 5s"):
        model.generate("55" + "." * 79, effort="instant")


def test_the_shipped_model_repairs_wrong_cells_and_leaves_right_grids_alone(model):
    examples = SUDOKU.examples(20, "validation")
    for example in examples:
        cells = list(example.answer)
        for at in [at for at, clue in enumerate(example.prompt) if clue == "."][::17]:
            cells[at] = str(int(cells[at]) % 9 + 1)
        assert [model.revise(example.prompt, draft).text for draft in ("".join(cells), example.answer)] == [
            example.answer
        ] * 2


def test_a_grid_that_is_drawn_with_lines_reads_like_a_plain_one():
    sudoku = dlm.task("sudoku")
    grid = sudoku.examples(1)[0].prompt
    rows = [f"| {grid[at : at + 3]} | {grid[at + 3 : at + 6]} │ {grid[at + 6 : at + 9]} |" for at in range(0, 81, 9)]
    assert sudoku.prepare("\n+-----+-----+───+\n".join(["", *rows, ""])) == grid
