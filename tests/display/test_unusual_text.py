"""Split characters, the spellings of special tokens, and markup, on their way to the reader."""

import io

import matplotlib
import pytest
from helpers import PROSE
from matplotlib.figure import Figure

import dlm_helpers as dlm
from dlm_helpers.decoding.record import Draft
from dlm_helpers.display import animate, filmstrip, use_style
from dlm_helpers.display.animation import cells_after
from dlm_helpers.model.generation import draft_text
from dlm_helpers.text import Tokenizer

TOKENIZER = Tokenizer.train([PROSE], 330)
MASK = TOKENIZER.mask_id


@pytest.mark.parametrize("character", ["Ж", "中", "🙂"])
def test_a_draft_that_splits_a_character_displays(character):
    tokens = TOKENIZER.encode(text := f"a{character}b")
    holed = [[*tokens[:at], MASK, *tokens[at + 1 :]] for at in range(1, len(tokens) - 1)]
    assert len(holed) == len(character.encode())
    for draft in holed:
        assert draft_text(draft, TOKENIZER) == "a░b"
    drafts = [*(Draft(1, tuple(draft[1:]), 1) for draft in holed), Draft(len(tokens), (), 1)]
    out = dlm.Generation(text, tokens, len(drafts), 1, "stop", drafts, TOKENIZER)
    assert {"".join(piece for piece, _ in cells_after(out, count)) for count in range(out.passes + 1)} == {text}
    assert animate(out).gif and filmstrip(out).height > 0


@pytest.mark.parametrize("prompt", ["[MASK]", "<mask>", "<|endoftext|>", "a\0b", "░", "<script>$x$</div>"])
def test_a_prompt_that_spells_a_special_token_or_markup_is_read_as_text(models, prompt):
    model = models["mdlm"]
    _, *ids = model.encode_prompt(prompt)
    assert all(map(model.tokenizer.is_text, ids)) and model.tokenizer.decode(ids) == prompt
    out = model.generate(prompt, 4)
    assert len(out.tokens) == 4 and out._repr_mimebundle_().keys() == {"image/gif", "text/plain"}


def test_in_the_notebooks_style_no_label_is_read_as_mathematics():
    with matplotlib.rc_context():
        use_style()
        figure = Figure()
        title = figure.subplots().set_title("$x$ $\\nope{$")
        figure.savefig(io.BytesIO())  # as mathematics, the title would not parse
    assert not title.get_parse_math()
