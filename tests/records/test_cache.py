import pytest
from helpers import PROSE

from dlm_helpers import Data
from dlm_helpers.records import cache, source
from dlm_helpers.records import splits as splitting
from dlm_helpers.records.splits import SplitData
from dlm_helpers.tasks.base import split_of_text


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DLM_CACHE", str(tmp_path / "cache"))


def test_splits_share_no_prompt_whatever_its_case_or_its_later_turns():
    def conversation(request):
        return [{"role": role, "content": request} for role in ("user", "assistant") * 2]

    rows = [{"messages": conversation(form.format(n))} for n in range(400) for form in ("say {}", " Say  {}")]
    splits = {}
    for split, pair in SplitData(Data(rows), 0.2):
        splits.setdefault(pair.turns[0][1].split()[1], []).append(split)
    assert all(found == found[:1] * 4 for found in splits.values())
    assert 25 < sum(found[0] == "test" for found in splits.values()) < 55


def test_the_split_of_a_prompt_never_changes():
    assert "".join(split_of_text(f"say {n}", 0.6)[1] for n in range(12)) == "aearaerreera"  # tRain, vAlidation, tEst


def test_many_documents_go_by_their_text_so_that_copies_stay_together():
    splits = {}
    for split, (text, _) in SplitData(Data([f"document {n % 600}" for n in range(1200)]), 0.1):
        assert splits.setdefault(text, split) == split
    assert set(splits.values()) == {"train", "validation", "test"}


def test_a_file_read_in_pieces_has_the_tokens_of_the_whole(book, monkeypatch):
    monkeypatch.setattr(source, "PIECE", 100)
    monkeypatch.setattr(splitting, "CHUNK", 500)
    made = cache.token_cache(SplitData(Data(book), 0.1), 330, None)
    assert made.tokens("train").tolist() == [
        *made.tokenizer.encode(PROSE[: int(0.9 * len(PROSE))]),
        made.tokenizer.end_id,
    ]


def test_it_tokenizes_once_and_again_only_after_damage_or_an_interruption(book, monkeypatch):
    data, calls, real = SplitData(Data(book), 0.1), [], cache.write_tokens

    def write(*arguments):
        real(*arguments)
        if calls.append(1) or len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(cache, "write_tokens", write)
    with pytest.raises(KeyboardInterrupt):
        cache.token_cache(data, 330, None)
    tokens = cache.token_cache(data, 330, None).tokens("train").tolist()
    (cache.token_cache(data, 330, None).folder / "train.tokens").write_bytes(b"00")
    assert len(calls) == 2 and cache.token_cache(data, 330, None).tokens("train").tolist() == tokens and len(calls) == 3


def test_the_cache_has_the_text_that_was_hashed_even_if_the_data_changes_afterwards():
    data = SplitData(Data(rows := [PROSE]), 0.1)
    rows[0] = PROSE.upper()
    made = cache.token_cache(data, 330, None)
    assert made.tokenizer.decode(made.tokens("train")[:-1].tolist()) == PROSE[: int(0.9 * len(PROSE))]
    assert cache.token_cache(SplitData(Data(rows), 0.1), 330, None).folder != made.folder


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": "a", "answer": "b"}] * 3, "3 pairs; training needs at least 50"),
        ([{"prompt": "a", "answer": "b"}] * 60, "leaves nothing for the"),
        ([{"prompt": "a", "answer": "b"}, {"text": "c"}], "mixes plain text"),
    ],
)
def test_data_that_cannot_be_divided_is_refused(rows, cause):
    with pytest.raises(ValueError, match=cause):
        cache.token_cache(SplitData(Data(rows), 0.1), 330, None)
