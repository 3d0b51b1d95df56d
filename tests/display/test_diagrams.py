import io

import torch
from matplotlib.colors import to_rgba

from dlm_helpers.display import attention_diagram, token_diagram
from dlm_helpers.display.animation import FILLS


def test_each_word_gets_a_box_of_its_kind_and_stays_text():
    figure = token_diagram({"$\\no$": [("a $\\bad$", "new"), ("so", "gap"), ("_", "open")]})
    figure.savefig(io.BytesIO())  # either dollar pair would fail as mathematics
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.texts] == ["a", "$\\bad$", "so", ""]
    boxes = [(round(box.get_center()[0]), box.get_facecolor()) for box in axes.patches]
    assert boxes == [(0, to_rgba(FILLS["new"])), (1, to_rgba(FILLS["new"])), (3, to_rgba(FILLS["open"]))]


def test_an_attention_masks_rows_are_the_queries():
    (axes,) = attention_diagram({"causal": torch.ones(2, 2).tril()}, "ab").axes
    assert {tuple(map(round, box.get_center())) for box in axes.patches} == {(0, 0), (0, 1), (1, 1)}
    assert axes.yaxis_inverted() and "query" in axes.get_ylabel()
