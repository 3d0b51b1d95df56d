import base64
import io
from dataclasses import replace

import matplotlib
import pytest
from helpers import PROSE
from PIL import Image

import dlm_helpers as dlm
from dlm_helpers.common.printing import markdown_table
from dlm_helpers.decoding.record import Draft
from dlm_helpers.display import animate, animate_race, filmstrip, listing, live, plot_passes, plot_speeds, table
from dlm_helpers.display.animation import Animation, cells_after, lay_out
from dlm_helpers.model.generation import draft_text
from dlm_helpers.text import Tokenizer

matplotlib.use("agg")
TOKENIZER = Tokenizer.train([PROSE], 330)
MASK, END = TOKENIZER.mask_id, TOKENIZER.end_id
MARKUP = "<script>alert(1)</script></div> $x$ $\\nope{$"


def written(text, drafts=None):
    tokens = TOKENIZER.encode(text)
    drafts = drafts or [Draft(count, (), 0.001 * (count + 1)) for count in range(len(tokens) + 1)]
    return dlm.Generation(text, tokens, len(drafts), drafts[-1].seconds, "stop", drafts, TOKENIZER)


@pytest.mark.parametrize(
    "text", [MARKUP, "中文 Привет 🙂\0\t\r\n", "", "x" * 130], ids=["markup", "scripts", "empty", "long"]
)
def test_any_output_plays_as_a_picture(text):
    out = written(text)
    bundle = out._repr_mimebundle_()
    assert bundle.keys() == {"image/gif", "text/plain"} and bundle["text/plain"] == text
    assert Image.open(io.BytesIO(base64.b64decode(bundle["image/gif"]))).n_frames == min(out.passes + 1, 100)
    assert "".join(piece for piece, _ in cells_after(out, out.passes)) == text
    assert filmstrip(out).height > 0


def test_cells_show_what_each_pass_knew():
    cat, dog, river = TOKENIZER.encode(" cat dog river")
    denoised = written(" cat dog river", [Draft(0, (MASK, dog, MASK), 1), Draft(3, (), 2)])
    drafted = written(" cat dog river", [Draft(1, (dog, cat), 1, True), Draft(3, (), 2)])
    kinds = [[kind for _, kind in cells_after(out, passes)] for out in (denoised, drafted) for passes in (1, 2)]
    assert kinds == [["open", "new", "open"], ["new", "old", "new"], ["new", "drafted", "wrong"], ["old", "old", "new"]]
    lucky = written(" cat dog river", [Draft(1, (cat, river), 1, True), Draft(3, (), 2)])
    assert [kind for _, kind in cells_after(lucky, 1)] == ["new", "wrong", "wrong"]
    assert draft_text([cat, MASK, MASK, river, MASK, END, dog], TOKENIZER) == " cat░░ river"


def test_an_edit_is_shown_as_one():
    cat, dog, river = TOKENIZER.encode(" cat dog river")
    out = replace(
        written(" cat dog river", [Draft(0, (cat, cat, river), 1), Draft(3, (), 2)]), opening_draft=[dog, cat]
    )
    assert [[kind for _, kind in cells_after(out, passes)] for passes in (0, 1, 2)] == [
        ["wrong", "wrong", "open"],
        ["edited", "wrong", "new"],
        ["old", "edited", "old"],
    ]


def test_a_sudoku_is_drawn_as_a_grid():
    model = dlm.load("sudoku", "cpu")
    out = model.generate(model.example_prompts(1)[0], effort="instant")
    lines = "".join(text for text, _ in cells_after(out, out.passes)).split("\n")
    assert lines[0] == "{} {} {}   {} {} {}   {} {} {}".format(*out.text) and [*map(len, lines)].count(0) == 2


def test_a_race_replays_measured_time():
    slow, fast = written(" cat dog river"), written(" cat dog river", [Draft(3, (), 0.0025)])
    race = animate_race({MARKUP: slow, "fast": fast}, seconds=1)
    assert "slowed 250 times" in race.caption and "fast: 2.5 ms" in race.caption
    gif = Image.open(io.BytesIO(race.gif))
    assert gif.n_frames > 10 and gif.size == race.still.size
    assert animate(slow).still.size[1] == race.still.size[1]


def test_markup_stays_text_in_tables_and_plots():
    page = table({MARKUP: {MARKUP: MARKUP}}).data
    assert "<script>" not in page and "</div>" not in page and "$x$" not in page and page.count("&lt;script&gt;") == 3
    for figure in (plot_passes({MARKUP: written(" cat")}), plot_speeds({MARKUP: {"speedup": (2, 1, 3)}})):
        figure.savefig(io.BytesIO())  # as mathematics, the label would not parse
        assert MARKUP in [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def test_a_listing_is_the_real_source():
    assert listing(written).data.startswith("```python\ndef written(text, drafts=None):\n    tokens =")


def test_a_table_shows_every_cell():
    shown = table({"x": {"accuracy": 0.9, "note": "a"}, "y": {"accuracy": (0.5, 0.4, 0.6), "other": 7}}).data
    assert all(f">{cell}<" in shown for cell in ("0.9", "a", "50.0% (40.0% to 60.0%)", "7", "note", "other"))


def test_a_markdown_table_keeps_numbers_as_written_and_leaves_missing_cells_empty():
    lines = markdown_table([{"a": "1.50"}, {"a": "7", "b": "1e3"}]).split("\n")
    assert lines == ["| a    | b   |", "|------|-----|", "| 1.50 |     |", "| 7    | 1e3 |"]


def test_a_line_breaks_between_tokens_unless_one_is_longer_than_a_line():
    cells = [(text, "old") for text in ("Mia", " saw", " Leo", "." * 10)]
    runs = [(line, column, text) for line, column, text, _ in lay_out(cells, 8)]
    assert runs == [(0, 0, "Mia"), (0, 3, " saw"), (1, 0, "Leo"), (1, 3, "....."), (2, 0, ".....")]


def test_refining_shows_a_whole_draft_at_once_and_marks_what_each_pass_changes(monkeypatch):
    model, frames = dlm.load("sudoku", "cpu"), []
    monkeypatch.setattr(live, "show", frames.extend)
    prompt = model.example_prompts(1)[0]
    with pytest.warns(dlm.UnsolvedWarning):
        out = model.watch(prompt, decoder=dlm.Refining(steps=4))
    first, second = frames[:2]
    differ = {at for at in range(81) if first.draft[at] != second.draft[at]}
    assert first.draft.isdigit() and not first.changed and second.changed == differ != set()
    parts = live.styled_parts(second, 0)
    assert "".join(text for text, kind in parts if kind == "edited") == "".join(
        second.draft[at] for at in sorted(differ)
    )
    assert "".join(text for text, _ in parts).count("\n") == 10 and out.unsolved in live.status_line(frames[-1])
    assert {at for at, (_, kind) in enumerate(cells_after(out, 2)) if kind in ("edited", "changed")} == differ


def test_a_colour_that_only_the_first_pass_has_survives_in_the_gif():
    frames = [Image.new("RGB", (4, 4), "blue" if at == 1 else (9 * at,) * 3) for at in range(26)]
    gif = Image.open(io.BytesIO(Animation.of(frames, 50, frames[-1], "").gif))
    gif.seek(1)
    assert gif.convert("RGB").getpixel((0, 0)) == (0, 0, 255)
