"""The plain model that runs through the notebooks, and the closing notebook."""

import ast
import inspect
import re

import nbformat
import pytest
import torch
from safetensors.torch import save_file

import dlm_helpers as dlm
from dlm_helpers import course, minimal
from dlm_helpers.cli.jupyter import find_notebooks
from dlm_helpers.decoding import Sampler, as_denoiser, decode
from dlm_helpers.notebook import NotebookRun


def cells_of(number, kind):
    (path,) = find_notebooks([number])
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == kind]


def bare_definitions(source):
    """Each top-level function and class, without its annotations and docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.returns = None
            node.body = node.body[bool(ast.get_docstring(node)) :]
    return {node.name: ast.unparse(node) for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


@pytest.mark.parametrize("name", "rotate full_attention Layer Denoiser add_noise diffusion_loss train".split())
def test_later_notebooks_import_the_very_code_that_notebook_03_writes(name):
    assert (
        bare_definitions("\n".join(cells_of("03", "code")))[name] == bare_definitions(inspect.getsource(minimal))[name]
    )


def test_the_backbone_gives_the_plain_models_logits():
    plain, ids = course.load_plain(), course.encode("the va░░e of a name")[None]
    torch.testing.assert_close(course.as_backbone(plain)(ids, "full"), plain(ids), atol=1e-4, rtol=1e-4)


def test_the_shipped_weights_fill_gaps_in_held_out_text():
    training, held_out = course.english()
    assert 5 * len(held_out) < len(training) and held_out[:200] not in training and training.isascii()
    x0 = course.encode(held_out).unfold(0, 64, 64)[:100]
    guesses = course.load_plain()(x0.index_fill(1, torch.tensor(30), minimal.MASK))[:, 30].argmax(-1)
    assert (guesses == x0[:, 30]).float().mean() > 0.6  # always guessing a space gets about 0.16


def test_text_survives_encoding_with_its_masks():
    assert course.encode("é░").tolist() == [0xC3, 0xA9, minimal.MASK]
    assert course.spell(course.encode("Tromsø ░░ 中")) == "Tromsø ░░ 中"


def test_a_notebook_takes_a_readers_own_weights_and_refuses_another_shape(tmp_path):
    run, mine = NotebookRun("99", "quick", "cpu", 0, str(tmp_path)), minimal.make_denoiser(**course.PLAIN_SHAPE)
    save_file(mine.state_dict(), tmp_path / "mine")
    assert torch.equal(run.plain_model(str(tmp_path / "mine")).head.weight, mine.head.weight)
    save_file(minimal.make_denoiser(width=32).state_dict(), tmp_path / "narrow")
    (tmp_path / "text").write_text("no weights")
    for name in ("narrow", "text"):
        with pytest.raises(ValueError, match="notebook 03's denoiser"):
            run.plain_model(str(tmp_path / name))


def test_refining_draws_its_noise_from_a_networks_own_ids():
    read = []

    def network(ids):
        read.extend(ids[0, 1:].tolist())
        return torch.zeros(*ids.shape, 20)

    network.noise_ids = range(5, 8)
    decode(as_denoiser(network, 64), dlm.Refining(steps=3), [[0]], 30, Sampler(mask_id=20))
    assert set(read) - {0} == {5, 6, 7}  # 0 is the one draft token that each pass keeps


def test_the_bibliography_has_every_paper_that_a_notebook_cites():
    papers = {
        path.name[:2]: set(re.findall(r"arxiv.org/abs/[\d.]+", " ".join(cells_of(path.name[:2], "markdown"))))
        for path in find_notebooks([])
    }
    assert papers["03"] and set().union(*papers.values()) - papers["18"] == set()


def test_the_closing_notebooks_cell_runs_a_tiny_checkpoint_of_the_published_layout(tiny, tmp_path, capsys):
    (cell,) = (source for source in cells_of("18", "code") if source.startswith("if published_model"))
    run = NotebookRun("18", "quick", "cpu", 0, str(tmp_path))
    exec(cell, {"dlm": dlm, "run": run, "published_model": str(tiny("a2d-qwen3")[0])})
    assert len(re.findall(r"threshold 0.\d: \d+ tokens in \d+ passes", capsys.readouterr().out)) == 2
