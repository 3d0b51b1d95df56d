import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from published import END_OF_TURN, SPECIAL

import dlm_helpers as dlm
from dlm_helpers.pretrained.tokenizer import PublishedTokenizer, SpecialIds

TURNS = [
    {"role": role, "content": text}
    for role, text in (("system", "Be brief."), ("user", "a cat?"), ("assistant", "a dog"), ("user", "猫 🙂"))
]


@pytest.fixture(scope="module")
def model(tiny):
    return dlm.load(tiny("llama")[0], "cpu")


def test_messages_get_the_ids_that_transformers_gives(model, tiny):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny("llama")[0])
    assert model.tokenizer.encode_chat(TURNS) == theirs.apply_chat_template(TURNS, add_generation_prompt=True).input_ids


@given(st.lists(st.sampled_from(SPECIAL) | st.text(max_size=4), max_size=5).map("".join))
def test_a_special_tokens_spelling_stays_text(model, text):
    tokenizer = model.tokenizer
    assert tokenizer.decode(tokenizer.encode(text)) == text
    ids = tokenizer.encode_chat([{"role": "user", "content": text}])
    assert ids.count(END_OF_TURN) == 1 and tokenizer.decode(ids) == f"user\n{text}\nassistant\n"


def test_a_string_is_a_users_message_and_a_batch_may_mix_both(model):
    alone = [model.generate(TURNS[1:2], 8), model.generate(TURNS, 8)]
    assert [out.tokens for out in model.generate(["a cat?", TURNS], 8, chat=True)] == [out.tokens for out in alone]
    assert model.generate("a cat?", 8, chat=False).tokens != alone[0].tokens
    assert list(model.stream(TURNS, 8))[-1] == alone[1].text


def test_a_continuation_keeps_the_space_that_a_tokenizer_would_drop():
    bpe = tokenizers.SentencePieceBPETokenizer()
    bpe.train_from_iterator(["the cat"] * 3, show_progress=False)
    tokenizer = PublishedTokenizer(
        bpe.to_str(), SpecialIds(vocab_size=30, ends=[0], start=0, starts_text=True, mask=30)
    )
    the, cat = tokenizer.encode("the cat")
    assert (tokenizer.decode([cat]), tokenizer.decode_after([the], [cat])) == ("cat", " cat")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "user"}], {}, "message 0: it must be"),
        ([TURNS[0], "hello"], {}, "message 1: it must be"),
        ([{"role": "judge", "content": "a"}], {}, "a role must be"),
        (TURNS, {"chat": False}, "must be a string"),
        ("a", {"chat": "no"}, "chat must be"),
        ("a", {"decoder": "speculative"}, "train_drafter"),
        ("a", {"max_new_tokens": 200}, "exceed the context of 200"),
    ],
)
def test_a_bad_request_is_named(model, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(prompt, **options)


def test_a_model_with_no_template_refuses_messages(programs):
    with pytest.raises(ValueError, match="no chat template"):
        programs.generate(TURNS)
