"""`watch` and `dlm chat`."""

import html
import io
import json
import os
import re
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.display import live
from dlm_helpers.display.pages import find_browser, run_browser
from dlm_helpers.model.generation import Frame

HOSTILE = "</pre><script>document.title='ran'</script> $x$ [bold]\x1b[2J\x9b\x07\r"
SPELLED = "</pre><script>document.title='ran'</script> $x$ [bold]\\x1b[2J\\x9b\\x07\\x0d"


def test_a_terminal_gets_every_pass_and_none_of_a_models_escape_codes(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(live, "SHORTEST_FRAME", 0)
    live.show(iter([Frame("", "a░draft" + HOSTILE, 0, 1, 0.1), Frame(HOSTILE, "", 9, 2, 0.2)]))
    shown = capsys.readouterr().out
    assert "a░draft" in shown and not re.search("\x1b.2J|\x9b|\x07", shown)
    assert shown.rpartition("\x1b[2K")[2].startswith(SPELLED) and "9 tokens in 2 passes, 0.20 s, 45 tokens/s" in shown


def test_a_pipe_gets_the_answer_once(programs, capsys):
    (prompt,) = programs.example_prompts(1)
    out = programs.watch(prompt)
    text, _, status = capsys.readouterr().out.rstrip().rpartition("\n")
    assert text == out.text == programs.generate(prompt).text and f"in {out.passes} passes" in status


def test_a_notebook_is_updated_live_and_keeps_a_still_that_a_browser_shows_as_text(tmp_path):
    code = f"""
import dlm_helpers as dlm
from dlm_helpers.display import live
live.SHORTEST_FRAME = 0
out = dlm.load("python", "cpu").watch("x = ", 80, regex={re.escape(HOSTILE)!r})
print(out.passes)"""
    updates = []

    class Watching(NotebookClient):
        def process_message(self, message, *rest):
            updates.append(message["msg_type"])
            return super().process_message(message, *rest)

    spec = tmp_path / "kernels" / "own"
    spec.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "own", "language": "python"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(tmp_path))
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
        still, printed = Watching(notebook, kernel_name="own").execute().cells[0].outputs
    assert updates.count("update_display_data") == int(printed.text) + 1
    assert still.data["text/plain"].startswith(SPELLED)

    if not find_browser():
        pytest.skip("no browser")
    report = "<script>document.body.dataset.seen = document.title + document.querySelector('pre').innerText</script>"
    page = run_browser(f'<meta charset="utf-8">{still.data["text/html"]}{report}', tmp_path, 500, "--dump-dom")
    assert html.unescape(re.search('data-seen="([^"]*)"', page)[1]) == SPELLED


def test_ctrl_c_ends_an_answer_and_the_conversation_remembers_it(tiny, monkeypatch, capsys):
    heard = []
    frames_of = dlm.Model._frames

    def interrupted_once(model, job, **_):
        heard.append(model.tokenizer.show(job.rows[0].prompt))
        for frame in frames_of(model, job):
            yield frame
            if len(heard) == 1 and frame.passes == 3:
                heard.append(frame.settled)
                raise KeyboardInterrupt

    monkeypatch.setattr(dlm.Model, "_frames", interrupted_once)
    monkeypatch.setattr(
        sys, "stdin", io.StringIO(os.linesep.join(["a cat", "", "dog " * 300, "a dog", *["under"] * 5]))
    )
    assert main(["chat", str(tiny("llama")[0]), "--system", "Be brief.", "--max-new-tokens", "20"]) == 0
    _, begun, second, *_, last = heard
    assert f"a cat<|im_end|>\n<|im_start|>assistant\n{begun}<|im_end|>\n<|im_start|>user\na dog<" in second
    assert "Be brief." in last and "a cat" not in last
    shown = capsys.readouterr()
    assert shown.out.count("tokens/s") == 7 and "exceed the context" in shown.err and "oldest turn" in shown.err


@pytest.mark.parametrize("flags", [["--decoder", "fast"], ["--temperature", "-1"], ["--system", "Be brief."]])
def test_a_bad_flag_is_refused_before_the_first_question(flags, capsys):
    assert main(["chat", "programs", *flags]) == 2 and ">" not in capsys.readouterr().out
