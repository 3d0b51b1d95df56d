import csv
import io
import json
from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlm_helpers import Data
from dlm_helpers.records import rows, source, tables
from dlm_helpers.records.rows import Pair

ROWS = [("NA", "007"), ("null", "1.50"), ('say "hi", then; go', "two\nlines"), ("你好 мир 🙂", "[MASK]")]
PAIRS = [Pair((("user", prompt),), answer) for prompt, answer in ROWS]
OBJECTS = [{"prompt": prompt, "answer": answer} for prompt, answer in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def read(data, **details):
    left_out = Counter()
    return list(Data(data, **details).read(left_out)), dict(+left_out)


def as_csv(rows=ROWS, header=("prompt", "answer"), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def saved(folder, name, content):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


FORMS = {
    "clean.csv": (as_csv(), {}),
    "mark.CSV": (as_csv().encode("utf-8-sig"), {}),
    "excel.tsv": (as_csv(delimiter="\t").replace("\n", "\r\n").encode("utf-16"), {}),
    "semicolons.csv": (as_csv(delimiter=";"), {}),
    "quoted.csv": (as_csv(header=(" Question", "RESPONSE "), quoting=csv.QUOTE_ALL), {}),
    "extra.csv": (
        as_csv([("1", a, p, "") for p, a in ROWS], ("id", "Output", "Input", "")),
        {"cells of the unused column 'id'": 4},
    ),
    "title.csv": ("sep=,\nText\n,\n" + as_csv(), {"lines above a header": 2}),
    "blank.csv": (as_csv([(), *ROWS, ("", " ")]), {"blank rows": 2}),
    "joined.csv": (as_csv(ROWS[:2]) + as_csv(ROWS[2:]), {"repeated headers": 1}),
    "gap.csv": (as_csv([*ROWS, ("why", "")]), {"pairs with an empty prompt or answer": 1}),
    "clean.jsonl": (LINES, {}),
    "numbers.jsonl": (LINES.replace('"1.50"', "1.50").encode("utf-16"), {}),
    "lines.json": ("\n" + LINES.replace("}\n", "}\r\n"), {"blank rows": 1}),
    "list.json": (json.dumps(OBJECTS, indent=2), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved_and_counts_what_it_leaves(name, tmp_path):
    content, left_out = FORMS[name]
    assert read(saved(tmp_path, name, content)) == (PAIRS, left_out)


def test_parquet_datasets_lists_and_hub_names_read_the_same(tmp_path, monkeypatch):
    dataset = datasets.Dataset.from_list(OBJECTS)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for data in (OBJECTS, dataset, datasets.DatasetDict(train=dataset), tmp_path / "rows.parquet", tmp_path / "saved"):
        assert read(data) == (PAIRS, {})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: dataset if split else {"dev": dataset})
    assert read("owner/data", config="en", split="dev") == (PAIRS, {})
    with pytest.raises(ValueError, match="no split 'train'; it has: dev"):
        read("owner/data", config="en")


@given(
    st.lists(st.tuples(*[st.text(' ,;"\n\tab0é', min_size=1).filter(str.strip)] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_any_cells_survive_a_csv(tmp_path_factory, rows, delimiter):
    path = saved(tmp_path_factory.getbasetemp(), "any.csv", as_csv(rows, delimiter=delimiter))
    assert [(pair.prompt, pair.answer) for pair in read(path)[0]] == rows


def test_columns_can_be_named_and_an_instruction_keeps_its_input():
    assert read([{"Fr": "oui", "En": "yes", "text": "x"}], prompt="fr", answer="EN")[0][0] == Pair(
        (("user", "oui"),), "yes"
    )
    assert read([{"instruction": "Add.", "input": "1 2", "output": 3}])[0][0] == Pair((("user", "Add.\n\n1 2"),), "3")
    (pair,), _ = read([{"system": "s", "question": "q", "context": "c", "response": "r"}])
    assert pair.turns == (("system", "s"), ("user", "q\n\nc"))
    assert read([{"prompt": "a", "answer": "b"}], text="answer")[0] == [("b", True)]


@pytest.mark.parametrize("keys", [("role", "content"), ("from", "value")])
def test_a_conversation_gives_a_pair_for_each_answer(keys):
    turns = (
        ("system", "Be brief."),
        ("user", "a"),
        ("assistant", "b"),
        ("user", "c"),
        ("assistant", "d"),
        ("user", "e"),
    )
    messages = [dict(zip(keys, turn, strict=True)) for turn in turns]
    for cell in (messages, json.dumps(messages)):
        pairs, left_out = read([{"Messages": cell}])
        assert pairs == [Pair(turns[:2], "b"), Pair(turns[:4], "d")] and list(left_out.values()) == [1]


def test_a_folder_is_its_files_in_order(tmp_path):
    (tmp_path / "inner").mkdir()
    for name, text in {"b.md": "two", "a.txt": "one", "inner/c.py": "three", ".hidden": "no"}.items():
        saved(tmp_path, name, text)
    assert read(tmp_path) == ([("one", True), ("two", True), ("three", True)], {"hidden files": 1})
    saved(tmp_path, "rows.jsonl", LINES)
    with pytest.raises(ValueError, match=r"both tables \(rows.jsonl\) and other files"):
        read(tmp_path)
    assert read(tmp_path, files="*.jsonl")[0] == PAIRS


@given(st.lists(st.text("ab \n", max_size=12), max_size=6))
def test_pieces_lose_nothing(chunks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "PIECE", 5)
        pieces = list(source.in_pieces(chunks))
    assert "".join(text for text, _ in pieces) == "".join(chunks) and all(0 < len(text) <= 5 for text, _ in pieces)
    assert [ends for _, ends in pieces] == [at == len(pieces) - 1 for at in range(len(pieces))]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "foo,bar\n1,2\n", "no columns.*'foo', 'bar'.*--column"),
        ("a.csv", "prompt,answer\na,b\nc,d,e\n", "line 3: it has 3 cells, and the header has 2"),
        ("a.csv", 'prompt,answer\n"a\nb",c\nd,"e\nf,g\n', "line 4: unexpected end of data"),
        ("a.csv", "prompt,Prompt,answer\na,b,c\n", "two columns are called 'prompt'"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8.*line 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: it is not JSON"),
        ("a.jsonl", '{"text": ["a"]}\n', "line 1: a cell holds a list"),
        ("a.jsonl", '{"text": "\\ud800"}\n', "line 1:.*lone surrogate"),
        ("a.jsonl", '{"messages": [{"role": "judge", "content": "a"}]}\n', "line 1:.*not 'judge'"),
        ("a.jsonl", json.dumps({"text": "a" * 200}), "line 1: it has more than 100 characters"),
        ("a.csv", "French,English\nchat,cat\ntexte,text\nchien,dog\n", "no columns.*'French', 'English'"),
        ("a.tsv", 'prompt\tanswer\na\t"b\tc\nd"\n', "line 2: it has 3 cells"),
        ("a.parquet", "text\n", "is not Parquet"),
        ("a.xlsx", "PK", "is damaged"),
        ("a.pdf", "%PDF", "save it as text, CSV"),
        ("a.json", '{"train": [], "test": []}', "several lists"),
    ],
)
def test_an_unreadable_table_is_refused_with_its_place_and_cause(name, content, cause, tmp_path, monkeypatch):
    for module in (rows, tables):
        monkeypatch.setattr(module, "LONGEST_RECORD", 100)
    with pytest.raises(ValueError, match=cause) as raised:
        read(saved(tmp_path, name, content))
    assert name in str(raised.value)
