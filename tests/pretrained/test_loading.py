import http.server
import shutil
import threading

import pytest
import safetensors.torch
import torch
from helpers import random_network, random_tokens, run_python
from published import END, END_OF_TURN, MASK, START, edit_json

import dlm_helpers as dlm
from dlm_helpers.common.hub import is_hub_name
from dlm_helpers.decoding import entropy_bound
from dlm_helpers.model import runner_for
from dlm_helpers.pretrained import published
from dlm_helpers.transformer import Runner
from dlm_helpers.transformer.fast.packed import gains_from_packing, packed_copy

TOKENS = random_tokens(2, 120, below=300) + 4
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda family: shutil.copytree(tiny(family)[0], tmp_path / family)


@pytest.mark.parametrize("family", ["llama", "llama3", "mistral", "qwen2", "qwen3"])
def test_a_causal_model_has_the_logits_and_the_greedy_text_of_transformers(tiny, family):
    folder, theirs = tiny(family)
    model = dlm.load(folder, "cpu")
    assert len(list(folder.glob("*.safetensors"))) > 2 and isinstance(model, dlm.Model)
    torch.testing.assert_close(model.network(TOKENS), theirs(TOKENS).logits, **CLOSE)
    given = torch.tensor([model.tokenizer.encode("the cat sees")])
    written = theirs.generate(given, max_new_tokens=20, do_sample=False, suppress_tokens=list(range(310, 320)))[
        0, given.shape[1] :
    ].tolist()
    for decoder in model.decoders:
        out = model.generate("the cat sees", 20, chat=False, decoder=decoder)
        assert out.tokens == [token for token in written if token != END]


@pytest.mark.parametrize("family", ["llada", "Dream"])
def test_a_diffusion_model_sees_both_ways_and_only_dream_is_shifted(tiny, family):
    folder, theirs = tiny(family)
    model = dlm.load(folder, "cpu")
    expected = theirs(TOKENS, attention_mask=torch.zeros(2, 1, 120, 120)).logits
    assert not torch.allclose(expected, theirs(TOKENS).logits, **CLOSE)
    first = int(family == "Dream")
    torch.testing.assert_close(model.network(TOKENS, "full")[:, first:], expected[:, : 120 - first], **CLOSE)
    assert (model.tokenizer.mask_id, model.tokenizer.other_ends) == (MASK, {END_OF_TURN})
    prompts, decoder = ["a dog", "the river carries a stone"], dlm.Diffusion(rule=entropy_bound(0.5))
    batch = model.generate(prompts, 12, decoder=decoder)
    assert [out.tokens for out in batch] == [model.generate(each, 12, decoder=decoder).tokens for each in prompts]
    assert all(out.tokens and MASK not in out.tokens for out in batch)
    assert model.infill("the", " sees", 3).tokens and model.bits_per_byte("the cat") > 0


@pytest.mark.parametrize("family", ["modernbert", "bert"])
def test_an_encoder_reads_each_row_between_its_own_special_tokens(tiny, family):
    folder, theirs = tiny(family)
    model = dlm.load(folder, "cpu")
    short, long = [START, 50, MASK, 60], [START, 70, 80, MASK, MASK, 90]
    logits = Runner(model.network).denoise(torch.tensor([[*short, -1, -1], long]))
    for row, text in zip(logits, (short, long), strict=True):
        expected = theirs(torch.tensor([[*text, END]])).logits[0, :-1]
        torch.testing.assert_close(row[: len(text), 4:], expected[:, 4:], **CLOSE)
    filled = model.infill("the cat", " the dog", 4, min_new_tokens=4)
    assert len(filled.tokens) == 4 and min(filled.tokens) > MASK
    with pytest.raises(ValueError, match="run by transformers"):
        dlm.load(folder, "cpu", compile=True)


def test_large_weights_keep_their_precision_unless_another_is_asked_for(tiny, monkeypatch):
    folder, _ = tiny("llada")
    assert dlm.load(folder, "cpu").dtype == torch.float32
    monkeypatch.setattr(published, "LARGE", 1000)
    model = dlm.load(folder, "cpu")
    assert model.dtype == torch.bfloat16 and model.generate("a", 4).passes
    assert dlm.load(folder, "cpu", dtype="float32").dtype == torch.float32


def test_any_of_several_end_tokens_stops_an_answer(copy_of):
    folder = copy_of("qwen2")
    whole = dlm.load(folder, "cpu").generate("a dog", 12).tokens
    edit_json(folder / "generation_config.json", eos_token_id=[END, whole[5]])
    model = dlm.load(folder, "cpu")
    for options in ({}, {"decoder": "ngram"}, {"sliding_window": True}):
        out = model.generate("a dog", 12, **options)
        assert (out.tokens, out.finish_reason) == (whole[: whole.index(whole[5])], "stop")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "'gpt2', which is not supported: only llama"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ("llama", {"head_dim": 16}, r"q_proj.weight is \(32, 32\)"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "'yarn' are not supported"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantized"),
        ("llama", {"hidden_size": "32"}, "wrong kind of value"),
        ("llama", {"intermediate_size": 64}, r"gate_proj.weight is \(48, 32\)"),
        ("llama", {"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "unexpected tensor model.layers.1"),
        ("llada", {"alibi": True}, "alibi=True"),
        ("llada", {"mask_token_id": 320}, "the mask's id is 320"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("bert", {"num_hidden_layers": 3}, "lack bert.encoder.layer.2"),
    ],
)
def test_what_would_not_run_rightly_is_refused_by_name(copy_of, family, changes, message):
    edit_json((folder := copy_of(family)) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        dlm.load(folder, "cpu")


def test_damaged_files_are_named(copy_of):
    folder = copy_of("llama")
    shard = min(folder.glob("*.safetensors"))
    tensors = safetensors.torch.load(shard.read_bytes())
    next(iter(tensors.values())).view(-1)[3] = torch.nan
    for content, message in ((safetensors.torch.save(tensors), "not finite"), (shard.read_bytes()[:-9], shard.name)):
        shard.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            dlm.load(folder, "cpu")
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing.*never a pickle"):
        dlm.load(folder, "cpu")


def test_a_path_is_never_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert is_hub_name("owner/model-1.5")
    assert not any(map(is_hub_name, ["runs/typo", "./a/b", "../b", "a/b/c", "~/b", "/a/b", "name", tmp_path / "a"]))


def test_a_failed_download_and_a_missing_extra_are_explained(tmp_path):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        do_HEAD = do_GET

    code = """
import sys, dlm_helpers as dlm
for _ in range(2):
    try:
        dlm.load("nobody/nothing")
    except (ConnectionError, ModuleNotFoundError) as error:
        print(error)
    sys.modules["transformers"] = None
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        failed, missing = run_python(code, cwd=tmp_path, **hub).stdout.splitlines()
        server.shutdown()
    assert "'nobody/nothing' is not a folder, and could not be downloaded" in failed and ".[pretrained]" in missing


def test_packed_matrices_give_the_same_logits_and_leave_the_network_alone():
    network = random_network(width=512, layers=1, qkv_bias=True, input_only=1)
    if not gains_from_packing(network):
        pytest.skip("this processor has no oneDNN kernels")
    network.layers[0].qkv_bias += 0.1
    tokens, packed = random_tokens(2, 6), packed_copy(network)
    for rows in (tokens, tokens[:1]):
        with torch.inference_mode():
            logits = Runner(packed).open(len(rows), 6)(rows.tolist(), [0] * len(rows), keep=6)
        torch.testing.assert_close(logits, network(rows), **CLOSE)
    assert packed.layers[0].qkv.is_mkldnn and not network.layers[0].qkv.is_mkldnn


@pytest.mark.parametrize(("processor", "unpacked_passes"), [("Intel(R) Xeon(R)", 1), ("AMD EPYC", 0)])
def test_a_single_token_gets_the_weights_that_suit_the_processor(monkeypatch, processor, unpacked_passes):
    network, tokens, passes = random_network(width=512, layers=1), random_tokens(1, 6), []
    if not gains_from_packing(network):
        pytest.skip("this processor has no oneDNN kernels")
    monkeypatch.setattr("dlm_helpers.model.runners.processor_name", lambda: processor)
    session, expected = runner_for(network, compile=False).open(1, 6), network(tokens)
    network.layers[0].register_forward_hook(lambda *_: passes.append(1))
    with torch.inference_mode():
        logits = [session(tokens[:, a:b].tolist(), [a], keep=b - a) for a, b in ((0, 3), (3, 4), (4, 6))]
    torch.testing.assert_close(torch.cat(logits, 1), expected, **CLOSE)
    assert len(passes) == unpacked_passes


def test_one_token_in_bf16_attends_with_the_right_heads():
    network, tokens = random_network(scale=2.0), random_tokens(2, 6)
    expected, session = network(tokens)[:, -1:], Runner(network.bfloat16()).open(2, 6)
    session(tokens[:, :5].tolist(), [0, 0])
    torch.testing.assert_close(session(tokens[:, 5:].tolist(), [5, 5]).float(), expected, atol=0.06, rtol=0)
