import pytest
import torch
from helpers import random_network, random_tokens

from dlm_helpers.transformer import Transformer, TransformerConfig, llama_config, llama_weights
from dlm_helpers.transformer.attention import attend, fast_attend


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_causal_logits_match_transformers_llama(kv_heads):
    from transformers import LlamaConfig, LlamaForCausalLM

    network = random_network(kv_heads=kv_heads, rope_theta=500.0, norm_eps=1e-3)
    llama = LlamaForCausalLM(LlamaConfig(**llama_config(network.config))).eval()
    llama.load_state_dict(llama_weights(network))
    tokens = random_tokens(3, 30)
    torch.testing.assert_close(network(tokens), llama(tokens).logits, atol=1e-4, rtol=1e-4)


def test_only_full_attention_sees_later_tokens():
    network, tokens = random_network(), random_tokens(1, 8)
    changed = tokens.clone()
    changed[0, 5] += 1
    assert torch.equal(network(tokens)[:, :5], network(changed)[:, :5])
    assert (network(tokens, "full") - network(changed, "full")).abs().amax(-1).min() > 1e-4


def test_select_and_input_only_ids_cut_the_logits():
    network, tokens = random_network(input_only=3), random_tokens(2, 8)
    assert network(tokens).shape == (2, 8, 9)
    torch.testing.assert_close(network(tokens, select=tokens > 4), network(tokens)[tokens > 4])


@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("attention", ["causal", "full", torch.ones(16, 16, dtype=torch.bool).triu()])
def test_bf16_attention_agrees_with_fp32(attention, kv_heads):
    network, tokens = random_network(kv_heads=kv_heads, scale=2.0), random_tokens(2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        rough = network(tokens, attention)
    torch.testing.assert_close(rough.float(), network(tokens, attention), atol=0.08, rtol=0)


def test_the_seed_decides_the_weights_and_spares_the_global_generator():
    config, before = TransformerConfig(vocab_size=9), torch.get_rng_state()
    first, again, other = (Transformer(config, seed).embedding for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"width": 30}, "heads of even size"),
        ({"kv_heads": 3}, "multiple"),
        ({"layers": 0}, "layers"),
        ({"input_only": 9}, "input_only"),
    ],
)
def test_a_bad_shape_is_named(shape, cause):
    with pytest.raises(ValueError, match=cause):
        TransformerConfig(vocab_size=9, **shape)


def test_long_masked_attention_in_bf16_equals_the_fused_kernel():
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 420, 8, generator=generator)
    sees = (torch.rand(2, 1, 420, 420, generator=generator) < 0.02).tril() | torch.eye(420, dtype=torch.bool)
    sees[1, 0, 5, 300] = True
    torch.testing.assert_close(
        fast_attend(q.bfloat16().requires_grad_(), k.bfloat16(), v.bfloat16(), sees).float(),
        attend(q, k, v, sees),
        atol=0.05,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("dtype", "training"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
@pytest.mark.parametrize(("queries", "key_heads"), [(1, 2), (5, 2), (5, 4)])
def test_every_fast_path_is_the_textbooks_attention(dtype, training, queries, key_heads):
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(2, 4, queries, 8, generator=generator)
    k, v = torch.randn(2, 2, key_heads, 5, 8, generator=generator)
    sees = (torch.rand(2, 1, queries, 5, generator=generator) < 0.5).index_fill(-1, torch.tensor(0), True)
    for attention in ("causal", "full", sees, sees.to(dtype).log()):
        fast = fast_attend(q.to(dtype).requires_grad_(training), k.to(dtype), v.to(dtype), attention)
        tolerance = 1e-5 if dtype == torch.float32 else 0.05
        torch.testing.assert_close(fast.float(), attend(q, k, v, attention), atol=tolerance, rtol=0)
