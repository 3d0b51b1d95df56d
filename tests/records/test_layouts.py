"""Data as people and their tools really lay it out, and splits of their own."""

import gzip
import json
import lzma
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import PROSE, TINY

import dlm_helpers as dlm
from dlm_helpers.records.cache import token_cache
from dlm_helpers.records.splits import SplitData

ROWS = [{"prompt": f"Double {n}.", "answer": str(2 * n)} for n in range(400)]
CALL = {"name": "add", "arguments": {"a": 1.5, "b": 2}}


def read(data, **details):
    left_out = Counter()
    pairs = list(dlm.Data(data, **details).read(left_out))
    return [(*(f"{role}: {text}" for role, text in pair.turns), pair.answer) for pair in pairs], dict(+left_out)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def prompts_by_split(data):
    found = {}
    for split, pair in SplitData(data if isinstance(data, dlm.Data) else dlm.Data(data), 0.1):
        found.setdefault(split, []).append(pair.prompt)
    return found


def prompts(rows):
    return [row["prompt"] for row in rows]


Q, A = turn("user", "q"), turn("assistant", "a")
PLAIN = [("user: q", "a")]
CONTEXT = {"assistant's turns that are only context": 1}
AFTER_CONTEXT = [("user: q", "assistant: x", "user: q", "a")]
CALLING = [("user: q", json.dumps(CALL)), ("user: q", f"assistant: {json.dumps(CALL)}", "tool: 3.5", "a")]
CHATS = {
    "parts": ({"messages": [turn("user", [{"type": "text", "text": "q"}]), A]}, PLAIN, {}),
    "gemini": (
        {"contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}]},
        PLAIN,
        {},
    ),
    "developer": ({"messages": [turn("developer", "s"), Q, A]}, [("system: s", "user: q", "a")], {}),
    "system beside": ({"system": "s", "conversations": [Q, A]}, [("system: s", "user: q", "a")], {}),
    "lists": ({"prompt": [Q], "completion": [A]}, PLAIN, {}),
    "lists with context": ({"prompt": [Q, turn("assistant", "x"), Q], "completion": [A]}, AFTER_CONTEXT, CONTEXT),
    "chosen": ({"prompt": "q", "chosen": [Q, A]}, PLAIN, {}),
    "weight": ({"messages": [Q, turn("assistant", "x", weight=0), Q, A | {"weight": 1}]}, AFTER_CONTEXT, CONTEXT),
    "train": ({"messages": [Q, turn("assistant", "x", train=False), Q, A]}, AFTER_CONTEXT, CONTEXT),
    "masked": ({"messages": [Q, turn("assistant", "x", masked=True), Q, A]}, AFTER_CONTEXT, CONTEXT),
    "history": ({"instruction": "q", "output": "a", "history": [["q", "x"]]}, AFTER_CONTEXT, CONTEXT),
    "label true": ({"prompt": "q", "completion": "a", "label": True}, PLAIN, {}),
    "label false": ({"prompt": "q", "completion": "a", "label": False}, [], {"rows that are labelled false": 1}),
    "kto_tag": ({"messages": [Q, A], "kto_tag": False}, [], {"rows that are labelled false": 1}),
    "another label": ({"prompt": "q", "answer": "a", "label": 0}, PLAIN, {"cells of the unused column 'label'": 1}),
    "contents is another column": (
        {"prompt": "q", "answer": "a", "contents": "x"},
        PLAIN,
        {"cells of the unused column 'contents'": 1},
    ),
    "so is this history": (
        {"prompt": "q", "answer": "a", "history": "smoker"},
        PLAIN,
        {"cells of the unused column 'history'": 1},
    ),
    "context beside messages": (
        {"prompt": [Q], "answer": "a", "context": "c"},
        PLAIN,
        {"cells of the unused column 'context'": 1},
    ),
    "reasoning": ({"messages": [Q, A | {"reasoning_content": "r"}]}, PLAIN, {"reasoning beside an answer": 1}),
    "system as parts": ({"system": [{"text": "s"}], "messages": [Q, A]}, [("system: s", "user: q", "a")], {}),
    "a list as a result": (
        {"messages": [Q, turn("tool", [1, {"id": 2}]), A]},
        [("user: q", 'tool: [1, {"id": 2}]', "a")],
        {},
    ),
    "gemini calls": (
        {
            "contents": [
                Q,
                {"role": "model", "parts": [{"functionCall": {"name": "add", "args": CALL["arguments"]}}]},
                {"role": "function", "parts": [{"functionResponse": {"response": 3.5}}]},
                A,
            ]
        },
        CALLING,
        {},
    ),
    "references": ({"prompt": "q", "answer": ["a", "b"]}, [*PLAIN, ("user: q", "b")], {}),
    "openai calls": (
        {
            "messages": [
                Q,
                turn(
                    "assistant",
                    None,
                    tool_calls=[{"id": "1", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}],
                ),
                turn("tool", "3.5"),
                A,
            ]
        },
        CALLING,
        {},
    ),
    "function_call": (
        {"messages": [Q, {"role": "assistant", "function_call": CALL}, turn("function", 3.5), A]},
        CALLING,
        {},
    ),
    "sharegpt calls": (
        {
            "conversations": [
                {"from": role, "value": text}
                for role, text in (
                    ("human", "q"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "3.5"),
                    ("gpt", "a"),
                )
            ]
        },
        CALLING,
        {},
    ),
}


@pytest.mark.parametrize("layout", CHATS)
def test_a_layout_of_chat_is_read_as_its_tool_means_it(layout, tmp_path):
    row, pairs, left_out = CHATS[layout]
    (path := tmp_path / "chat.jsonl").write_text(lines([row]))
    assert read(path) == read([row]) == read(pd.DataFrame([row])) == (pairs, left_out)


def test_a_picture_in_a_chat_is_refused_by_name():
    with pytest.raises(ValueError, match=r"row 1: message 0: only text.*'image_url'"):
        read([{"messages": [turn("user", [{"type": "image_url", "image_url": "x"}]), A]}])


def test_every_container_of_a_table_reads_the_same(tmp_path):
    rows = [{"prompt": "NA", "answer": "007"}, {"prompt": "é", "answer": "b"}]
    frame, expected = pd.DataFrame(rows), read(rows)
    files = {
        "a.json": json.dumps({"version": "1", "data": rows}, indent=1).encode(),
        "b.json": json.dumps({"data": rows}).encode(),
        "c.jsonl": json.dumps(rows).encode(),
        "a.jsonlines": lines(rows).encode(),
        "a.jsonl.gz": gzip.compress(lines(rows).encode()),
        "a.json.gz": gzip.compress(json.dumps(rows).encode()),
        "a.csv.xz": lzma.compress(frame.to_csv(index=False).encode("utf-16")),
        "a.parquet.gz": gzip.compress(frame.to_parquet()),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert read(tmp_path / name) == expected, name
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    assert read(tmp_path / "a.xlsx") == read(frame) == read(frame.convert_dtypes()) == expected
    assert read(frame.to_numpy(), prompt=0, answer=np.int64(1)) == expected
    both = expected[0] * 2
    assert read(tmp_path, files=["a.json", "b.*"])[0] == read([tmp_path / "a.json", tmp_path / "a.xlsx"])[0] == both

    (tmp_path / "cut.jsonl.gz").write_bytes(files["a.jsonl.gz"][:-12])
    with pytest.raises(ValueError, match=r"cut\.jsonl\.gz is damaged or cut short"):
        read(tmp_path / "cut.jsonl.gz")


def test_a_series_or_an_array_of_strings_is_text():
    for texts in (pd.Series(["a", None, "b"]), np.array(["a", "", "b"])):
        assert list(dlm.Data(texts).read(left_out := Counter())) == [("a", True), ("b", True)] and left_out.total() == 1


def test_a_tsv_with_no_quoting_is_read_as_it_stands(tmp_path):
    rows = [('"Go," he said.', '"Va"'), ('"Half a quote', 'and its end"'), ("plain", 'a "word"')]
    (path := tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in [("source", "target"), *rows]))
    assert read(path)[0] == [(f"user: {a}", b) for a, b in rows]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ";")])
def test_a_table_with_no_header_is_shown_and_then_read_by_number(tmp_path, name, delimiter):
    (path := tmp_path / name).write_text("Hi, you.|Salut.|1\nGo.|Va !|2\n".replace("|", delimiter))
    with pytest.raises(ValueError, match=r"\['Hi, you\.', 'Salut\.', '1'\].*prompt=0, answer=1"):
        read(path)
    assert read(path, prompt=0, answer=1)[0] == [("user: Hi, you.", "Salut."), ("user: Go.", "Va !")]


def test_a_dotted_name_reaches_into_an_object():
    rows = [{"translation": {"en": "yes", "fr": "oui"}}]
    assert read(rows, prompt="translation.en", answer="translation.fr") == ([("user: yes", "oui")], {})


def test_a_class_label_is_its_name_and_no_label_is_left_out(tmp_path):
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    )
    table = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, -1]}, features)
    table.to_parquet(tmp_path / "a.parquet")
    for data in (table, tmp_path / "a.parquet"):
        assert read(data, prompt="text", answer="label") == (
            [("user: a", "good")],
            {"pairs with an empty prompt or answer": 1},
        )


def test_a_picture_among_text_files_is_counted_and_a_source_tree_has_no_splits(tmp_path):
    (tmp_path / "train.py").write_text(PROSE)
    (tmp_path / "test_it.py").write_text("assert True")
    (tmp_path / "notes.md").write_text("notes")
    (tmp_path / "cover.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1")
    divided = SplitData(dlm.Data(tmp_path), 0.1)
    assert (divided.documents, divided.own_splits) == (3, set())
    assert +divided.left_out == {"files that are neither text nor tables": 1}


def test_a_hub_name_is_loaded_once_with_its_split(monkeypatch):
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: asked.append((*name, split)) or ROWS)
    prompts_by_split(dlm.Data("owner/data", split="train[:1000]"))
    assert asked == [("owner/data", None, "train[:1000]")]


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl"),
        ("my_train.jsonl", "my-valid.jsonl", "my.eval.jsonl"),
        ("train/a.jsonl", "validation/a.jsonl", "test/a.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
    ],
)
def test_a_folders_splits_are_those_that_datasets_finds(tmp_path, names):
    for name, rows in zip(names, (ROWS[:300], ROWS[300:350], ROWS[350:]), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(lines(rows))
    theirs = datasets.load_dataset(str(tmp_path), cache_dir=str(tmp_path / ".cache"))
    expected = {split: list(rows["prompt"]) for split, rows in theirs.items()}
    assert prompts_by_split(tmp_path) == prompts_by_split(theirs) == expected and len(expected) == 3


def test_test_prompts_are_counted_and_left_out_of_training(capsys):
    test = [*ROWS[:3], {"prompt": "double  3.", "answer": "6"}, {"prompt": "new", "answer": "x"}]
    found = prompts_by_split(dlm.Data(ROWS + ROWS[:1], test=test))
    assert found["test"] == prompts(test) and sorted(found["train"] + found["validation"]) == sorted(prompts(ROWS[4:]))
    assert "4 test prompts also occur in training" in capsys.readouterr().err


def test_a_split_that_is_missing_or_has_no_answers_is_held_out_of_training():
    unlabelled = [{"prompt": "a", "answer": None}]
    found = prompts_by_split({"train": ROWS[:350], "validation": ROWS[350:], "test": unlabelled})
    assert found["validation"] == prompts(ROWS[350:]) and found["test"] == prompts_by_split(ROWS[:350])["test"]
    assert prompts_by_split(dlm.Data({"train": ROWS[:350], "other": ROWS[350:]}, test="other"))["test"] == prompts(
        ROWS[350:]
    )


@pytest.mark.parametrize("own", [("test",), ("validation",), ("validation", "test")])
def test_text_with_splits_of_its_own_loses_nothing(own):
    parts = Counter()
    for split, (text, _) in SplitData(dlm.Data([PROSE], **{split: [f"the {split} text"] for split in own}), 0.1):
        parts[split] += len(text)
    assert len(parts) == 3 and all(parts[split] == len(f"the {split} text") for split in own)
    assert sum(count for split, count in parts.items() if split not in own) == len(PROSE)


def test_a_run_first_shows_what_was_understood(tmp_path, capsys):
    rows = [{"source": row["prompt"], "text": "x", "target": row["answer"]} for row in ROWS]
    dlm.train(dlm.Data(rows[:380], test=rows[380:]), steps=1, out=tmp_path, **TINY | {"progress": True})
    told = capsys.readouterr().err
    for part in (
        "prompt from 'source', answer from 'target'",
        "unused column 'text': 400",
        "Test: 20 pairs, from a list",
    ):
        assert part in told
    assert "'<start>Double 0.<reply>'" in told and "'0<end>'" in told


def test_a_cache_that_is_damaged_without_a_change_of_size_is_made_again():
    divided = SplitData(dlm.Data(ROWS), 0.1)
    path = token_cache(divided, 300, None).folder / "train.tokens"
    whole = path.read_bytes()
    path.write_bytes(whole[::-1])
    assert token_cache(divided, 300, None).tokens("train").tobytes() == whole


def test_only_files_that_are_data_decide_a_folders_splits_and_a_list_of_names_overrules_them(tmp_path):
    for name in ("test_a.py", "test_b.py", "README.md"):
        (tmp_path / name).write_text(name + PROSE)
    assert SplitData(dlm.Data(tmp_path), 0.1).documents == 3
    (tmp_path / "reviews.jsonl").write_text(lines(ROWS[:300]))
    (tmp_path / "blood_test.jsonl").write_text(lines(ROWS[300:]))
    assert SplitData(dlm.Data(tmp_path, files="*.jsonl"), 0.1).own_splits == {"test"}
    assert SplitData(dlm.Data(tmp_path, files=["reviews.jsonl", "blood_test.jsonl"]), 0.1).pairs == 400


def test_a_splits_name_beats_a_folder_here_and_unused_splits_are_counted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    divided = SplitData(dlm.Data({"train": ROWS[:300], "other": ROWS[300:390], "extra": ROWS[390:]}, test="other"), 0.1)
    assert divided.own_splits == {"test"} and +divided.left_out == {"rows of the unused split 'extra'": 10}


def test_a_column_error_names_only_what_is_missing():
    for named, cause in (
        ({"prompt": "en"}, "for the answer among"),
        ({"prompt": "en", "answer": "f"}, "for 'f' among"),
    ):
        with pytest.raises(ValueError, match=cause):
            read([{"en": "a", "fr": "b"}], **named)
    with pytest.raises(ValueError, match=r"dlm\.Data\(source, answer="):
        dlm.train(ROWS, prompt="en", answer="fr")
