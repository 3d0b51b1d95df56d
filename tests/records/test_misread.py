"""Data that could be misread is read rightly, or refused."""

import datetime
import json
from collections import Counter

import datasets
import openpyxl
import pandas
import pytest

from dlm_helpers.records.source import Data
from dlm_helpers.records.splits import SplitData, read_as_trained


def read(source, **named):
    return list(Data(source, **named).read(Counter()))


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]}


PARTS = [{"messages": [{"role": role, "content": [{"type": "text", "text": role}]} for role in ("user", "assistant")]}]


@pytest.mark.parametrize("rows", [PARTS, [calling("wait", minutes=5), calling("dock", port="P1")]])
def test_arrow_and_pandas_give_what_json_lines_do(rows, tmp_path):
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(path := tmp_path / "rows.parquet")
    for source in (table, table.to_pandas(), path, pandas.read_parquet(path)):
        assert read(source) == read(rows)


def test_an_integer_column_with_a_gap_stays_integers():
    frame = pandas.DataFrame({"prompt": ["a", "b", "c"], "answer": [42, None, 7], "context": [1.0, 2.5, None]})
    assert [(pair.prompt, pair.answer) for pair in read(frame)] == [("a\n\n1.0", "42"), ("c", "7")]


def test_an_unknown_value_is_never_turned_into_text():
    with pytest.raises(ValueError, match="row 1: it holds a set"):
        read([{"prompt": "a", "answer": {1}}])


@pytest.mark.parametrize(
    ("value", "form", "message"),
    [
        (501, "00000", "format 00000"),
        (datetime.date(2024, 3, 1), "yyyy-mm-dd", "format yyyy"),
        ("#N/A", "General", "error #N/A"),
    ],
)
def test_a_workbooks_formatted_cell_is_named_but_only_if_it_is_used(value, form, message, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "answer", "note"])
    book.active.append(["a", 1.5, value])
    book.active["C2"].number_format = form
    book.save(path := tmp_path / "book.xlsx")
    assert read(path)[0].answer == "1.5"
    with pytest.raises(ValueError, match=f"row 2: cell C2 has the {message}"):
        read(path, answer="note")


ROWS = [{"q": f"q{n}", "answer": "a", "system": "s", "input": "i", "label": n > 0} for n in range(60)]


def test_naming_the_prompt_keeps_the_columns_beside_it():
    pairs = read(ROWS, prompt="q")
    assert len(pairs) == 59 and pairs[0].turns == (("system", "s"), ("user", "q1\n\ni"))


def test_a_stored_run_is_compared_on_the_data_as_it_read_it():
    earlier = SplitData(Data(ROWS, prompt="q", _reader=2), 0.1)
    record = {"sha256": earlier.sha256, "columns": {}, "named_columns": {"prompt": "q"}}
    assert read_as_trained(Data(ROWS), 0.1, record).pairs == earlier.pairs == 60


@pytest.mark.parametrize("header", ["problem answer source", "passage question answer"])
def test_two_columns_that_could_be_the_prompt_must_be_told_apart(header):
    first, *_ = names = header.split()
    rows = [dict(zip(names, names, strict=True))]
    with pytest.raises(ValueError, match=f"the prompt may be in .* or in '{first}'.*prompt="):
        read(rows)
    assert read(rows, prompt=first)[0].prompt == first


def test_other_layouts_of_a_conversation(tmp_path):
    turns = [{"from": who, "value": text} for who, text in (("human", "a"), ("gpt", "b"), ("human", "c"))]
    (pair,) = read([{"conversations": turns, "chosen": {"from": "gpt", "value": "d"}}])
    assert ([text for _, text in pair.turns], pair.answer) == (["a", "b", "c"], "d")

    valued = [{"role": role, "content": [{"type": "text", "value": role}]} for role in ("user", "assistant")]
    assert read([{"messages": valued}]) == read(PARTS)

    asked = json.dumps([{"role": "user", "content": "user"}])
    pandas.DataFrame([{"prompt": asked, "completion": "assistant"}]).to_csv(path := tmp_path / "a.csv", index=False)
    assert read(path) == read(PARTS)


def test_where_a_file_is_named_train_only_it_trains(tmp_path):
    for name in ("all", "train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name, "answer": "a"}))
    splits = Data(tmp_path).read_splits(left_out := Counter())
    assert [pair.prompt for pair in splits["train"]] == ["train"]
    assert left_out["the file 'all.jsonl', which names no split"] == 1


def test_a_chat_of_ten_times_the_turns_gives_no_more_than_a_context_could_hold():
    def characters(turns):
        chat = [{"role": ("user", "assistant")[at % 2], "content": "word " * 100} for at in range(turns)]
        return sum(len(text) for pair in read([chat]) for _, text in pair.turns)

    assert characters(2000) == characters(200) > characters(100)
