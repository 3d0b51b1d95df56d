"""These download two models, and are skipped where that fails."""

import pytest
import torch
import transformers
from published import downloaded

import dlm_helpers as dlm
from dlm_helpers.training.recipes import CHAT_MODEL

TURNS = [
    {"role": "system", "content": "You write Python."},
    {"role": "user", "content": "Add 1234 and 5."},
    {"role": "assistant", "content": "print(1234 + 5)"},
    {"role": "user", "content": "Now write a function that adds any two numbers."},
]


@pytest.fixture(scope="module")
def chat():
    return downloaded(CHAT_MODEL)


def test_smollm2_has_the_logits_and_the_text_of_transformers_in_fewer_passes(chat):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32).requires_grad_(False)
    template = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).apply_chat_template
    given = template(TURNS, add_generation_prompt=True, return_tensors="pt")
    torch.testing.assert_close(chat.network(given.input_ids), theirs(**given).logits, atol=1e-3, rtol=0)
    written = theirs.generate(**given, max_new_tokens=32, do_sample=False)[0, given.input_ids.shape[1] :].tolist()
    out = chat.generate(TURNS, 32)
    assert out.tokens == [token for token in written if token != chat.tokenizer.end_id]
    tree, chain, ngram = (
        chat.generate(TURNS, 32, decoder=decoder).passes
        for decoder in (dlm.DraftTree(token_cost=0.02), "speculative", "ngram")
    )
    assert tree <= chain < ngram


def test_modernbert_fills_a_gap():
    assert downloaded("answerdotai/ModernBERT-base").infill("The capital of France is", ".", 2).text == " Paris"
