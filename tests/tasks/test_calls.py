import hashlib
import json
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from published import public_task

import dlm_helpers as dlm
from dlm_helpers.common import downloads
from dlm_helpers.common.downloads import PublicFile
from dlm_helpers.tasks import Example
from dlm_helpers.tasks.calls import OWN_REQUESTS, example_of, normalized_prompt

FILE = PublicFile("owner/set", "abc1234", "folder/a.json", hashlib.sha256(b"content").hexdigest())


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file, on a server of our own."""
    path = tmp_path / "site" / FILE.repository / FILE.commit / FILE.path
    path.parent.mkdir(parents=True)
    path.write_bytes(b"content")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(downloads, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("DLM_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("DLM_DATA", raising=False)
        yield path
        server.shutdown()


def test_a_file_is_downloaded_once_and_again_if_its_copy_is_damaged(served, tmp_path):
    assert FILE.read() == b"content"
    (tmp_path / "cache" / "public" / FILE.repository / FILE.path).write_bytes(b"cont")
    assert FILE.read() == b"content"
    served.unlink()
    assert FILE.read() == b"content"


def test_a_changed_or_missing_download_is_an_error_and_is_not_kept(served, tmp_path):
    served.write_bytes(b"other")
    with pytest.raises(ValueError, match="SHA-256 differs"):
        FILE.read()
    with pytest.raises(ConnectionError, match=r"404.*\$DLM_DATA/owner/set/b.json"):
        replace(FILE, path="b.json").read()
    assert not (tmp_path / "cache").exists()


def test_a_data_folder_stands_in_for_the_download(served, tmp_path, monkeypatch):
    monkeypatch.setenv("DLM_DATA", str(tmp_path / "data"))
    with pytest.raises(FileNotFoundError, match="DLM_DATA is set"):
        FILE.read()
    (path := tmp_path / "data" / FILE.repository / FILE.path).parent.mkdir(parents=True)
    served.rename(path)
    assert FILE.read() == b"content"


def test_a_slot_that_is_named_twice_gets_a_list():
    spans = [
        {"text": "Rain in "},
        {"text": "Umeå ", "entity": "city"},
        {"text": "or "},
        {"text": "Oslo", "entity": "city"},
    ]
    example = example_of("GetWeather", [*spans, {"text": " "}, {"text": "now", "entity": "timeRange"}, {"text": "\n"}])
    answer = '{"name": "GetWeather", "arguments": {"city": ["Umeå", "Oslo"], "timeRange": "now"}}'
    assert example == Example("Rain in Umeå or Oslo now", answer)


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ('{"arguments":{"b":"2","a":"é"},"name":"N"}', True),
        (' {"name": "N", "arguments": {"a": "\\u00e9", "b": "2"}}\n', True),
        ('{"name": "N", "arguments": {"a": "é", "b": 2}}', False),
        ('{"name": "N", "arguments": {"a": "É", "b": "2"}}', False),
        ('{"name": "N", "arguments": {"a": "x", "a": "é", "b": "2"}}', False),
        ('{"name": "N", "arguments": {"a": "é"}}', False),
        ('{"name": "N", "arguments": {"a": "é", "b": "2"}', False),
        ("", False),
    ],
)
def test_calls_are_compared_parsed(answer, right):
    example = Example("", json.dumps({"name": "N", "arguments": {"a": "é", "b": "2"}}))
    assert dlm.task("calls").check(example, answer) is right


def test_no_request_is_in_two_splits():
    calls = public_task("calls")
    train, validation, test = splits = [calls.every_example(split) for split in ("train", "validation", "test")]
    assert (len(train) + len(validation), len(test)) == (14_484 - 700 - 11, 700)
    words = [set(map(normalized_prompt, split)) for split in [*splits, [Example(own, "") for own in OWN_REQUESTS]]]
    assert sum(map(len, words)) == len(set.union(*words))
    assert calls.examples(5, seed=1) == calls.every_example(seed=1)[:5] != test[:5]
    with pytest.raises(ValueError, match="has 700 examples"):
        calls.examples(701)
