import codecs
import gzip
import platform

import pytest
from helpers import PROSE, run_python

from dlm_helpers.records import Data
from dlm_helpers.records.splits import SplitData
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.text.corpus import split_of_file
from dlm_helpers.text.files import read_text

SAVED = {
    "utf-8": PROSE.encode(),
    "utf-8 with a mark": PROSE.encode("utf-8-sig"),
    "utf-16": PROSE.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + PROSE.encode("utf-16-be"),
    "utf-16 with no mark": PROSE.encode("utf-16-le"),
    "utf-32": PROSE.encode("utf-32"),
    "crlf": PROSE.replace("\n", "\r\n").encode(),
    "cr": PROSE.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(form, tmp_path):
    (tmp_path / "book.txt").write_bytes(SAVED[form])
    assert read_text(tmp_path / "book.txt") == PROSE


def test_the_locale_does_not_matter(book):
    code = "import sys; from dlm_helpers.text import read_text; print(ascii(read_text(sys.argv[1])))"
    done = run_python(code, book, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.stdout.strip() == ascii(PROSE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "0 characters.*at least 1000"),
        (b"0123456789", "10 characters.*at least 1000"),
        (b" \n" * 2000, "0 characters"),
        ("one\ncafé".encode("cp1252"), "not UTF-8.*0xe9 on line 2.*Windows-1252"),
        (bytes(range(1, 128)) + bytes(50), "neither text nor a table"),
        (gzip.compress(PROSE.encode()), "not UTF-8|neither text"),
    ],
    ids=["empty", "ten characters", "blank", "cp1252", "binary", "gzip"],
)
def test_an_unusable_file_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        SplitData(Data(tmp_path / "book.txt"), 0.1)


def test_the_last_tenth_of_a_file_is_held_out(book):
    parts = {split: text for split, (text, _) in SplitData(Data(book), 0.1)}
    assert parts["train"] + parts["validation"] + parts["test"] == PROSE
    assert len(parts["train"]) == int(0.9 * len(PROSE)) and len(parts["test"]) - len(parts["validation"]) in (0, 1)


def test_the_standard_library_is_split_by_file_name():
    corpus = stdlib_corpus()
    assert platform.python_version() in corpus.source and len(corpus.sha256) == 64
    assert not {text for text in corpus.test + corpus.validation if len(text) > 200} & set(corpus.train)
    assert 0.8 < len(corpus.train) / len(corpus.train + corpus.validation + corpus.test) < 0.97
    # The shipped checkpoints rely on this split, so it must never change.
    assert [split_of_file(name) for name in ("zipimport.py", "uu.py", "types.py")] == ["train", "validation", "test"]
