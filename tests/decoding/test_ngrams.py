import torch
from hypothesis import given
from hypothesis import strategies as st

from dlm_helpers.decoding.ngrams import NgramDrafter, count_ngrams


def test_the_table_keeps_a_longer_context_only_where_it_guesses_better():
    table = count_ngrams(torch.tensor([1, 5, 2] * 30 + [3, 5, 4] * 10), longest=3)
    assert table == {(1,): 5, (5,): 2, (2,): 1, (3,): 5, (4,): 3, (3, 5): 4}
    assert len(count_ngrams(torch.tensor([1, 5, 2] * 30 + [3, 5, 4] * 10), longest=3, limit=3)) == 3


def test_the_longest_context_wins_and_the_text_wins_a_tie():
    drafter = NgramDrafter({(7,): 9, (8, 1): 6}, longest=3)
    assert drafter.draft([7, 8, 1, 2, 7], 4) == [8, 1, 2, 7]
    assert NgramDrafter({(8, 1): 6}, longest=3).draft([1, 2, 8, 1], 3) == [6]
    assert NgramDrafter({}, longest=3).draft([1, 2, 3], 3) == []


def test_a_short_match_in_the_text_can_be_kept_from_hiding_the_tables_guess():
    table, text = {(7,): 9}, [5, 7, 8, 6, 7]
    assert [NgramDrafter(table, 3, shortest_own).draft(text, 1) for shortest_own in (1, 2)] == [[8], [9]]
    assert NgramDrafter(table, 3, 2).draft([6, *text[1:]], 1) == [8]


def by_dictionaries(table, longest, shortest_own, text, length):
    own = {
        tuple(text[at - size : at]): text[at]
        for at in range(len(text))
        for size in range(shortest_own, min(longest, at) + 1)
    }
    whole = list(text)
    for _ in range(length):
        contexts = [tuple(whole[-size:]) for size in range(longest, 0, -1)]
        whole += [source[context] for context in contexts for source in (own, table) if context in source][:1]
    return whole[len(text) :]


TOKENS = st.integers(0, 3)


@given(
    st.dictionaries(st.lists(TOKENS, min_size=1, max_size=3).map(tuple), TOKENS, max_size=6),
    st.lists(st.lists(TOKENS, min_size=1, max_size=20), min_size=1, max_size=3),
    st.integers(1, 4),
)
def test_the_suffix_matcher_drafts_what_dictionaries_of_contexts_would(table, texts, shortest_own):
    drafter = NgramDrafter(table, 4, shortest_own)
    for text in [*texts, texts[-1] + texts[0]]:
        assert drafter.draft(text, 6) == by_dictionaries(table, 4, shortest_own, text, 6)
