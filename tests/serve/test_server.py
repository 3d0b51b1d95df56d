"""The server, through the real `openai` client."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pydantic
import pytest
import uvicorn
from helpers import Scripted, sure_of

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.serve import app

ASKED = [{"role": "user", "content": "the cat sees"}]
WEATHER = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bodø"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, api_key=None):
    with app.listen("127.0.0.1", 0, api_key) as listener:
        server = app.Server(model, "mine", api_key, app.LOOPBACK_NAMES)
        running = uvicorn.Server(uvicorn.Config(server.app, log_level="warning", lifespan="off"))
        (thread := threading.Thread(target=running.run, args=[[listener]], daemon=True)).start()
        wait_for(lambda: running.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0) as client:
                client.server = server
                yield client
        finally:
            running.should_exit = running.force_exit = True
            thread.join()


@pytest.fixture(scope="module")
def chat(tiny):
    return dlm.load(tiny("llama")[0], dtype="int8")


@pytest.fixture(scope="module")
def client(chat):
    with serving(chat) as client:
        yield client


def ask(client, messages=ASKED, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def post(client, body, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers)
    return connection


def scripted(tiny, text, before_pass=lambda: None):
    """Return a chat model that writes `text`, over and over if it has no end token."""
    model = dlm.load(tiny("llama")[0], "cpu")
    script = model.tokenizer._reading_specials.encode(text).ids
    opening = model.tokenizer.encode("assistant\n")

    def logits_at(tokens, at, noisy):
        before_pass()
        begun = max(end for end in range(len(tokens) + 1) if tokens[end - len(opening) : end] == opening)
        if at - begun < len(script) and tokens[begun:at] == script[: at - begun]:
            return sure_of(script[at - begun], vocab_size=320)
        written = model.tokenizer.show(tokens[begun:at])
        rest = model.tokenizer._reading_specials.encode(text.removeprefix(written)).ids
        return sure_of((rest or script)[0], vocab_size=320)

    model.runner = Scripted(logits_at, context=4000)
    return model


def test_a_chat_is_generates_answer_whole_and_streamed(chat, client):
    options = {"temperature": 1.2, "seed": 3, "top_p": 0.9, "logprobs": True, "top_logprobs": 2}
    out = chat.generate(ASKED, 12, **options)
    whole = ask(client, max_completion_tokens=12, **options)
    *chunks, last = ask(client, max_tokens=12, stream=True, stream_options={"include_usage": True}, **options)
    assert whole.choices[0].message.content == text_of(chunks) == out.text != ""
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == out.finish_reason
    assert (
        whole.choices[0].logprobs.model_dump() == chunks[-1].choices[0].logprobs.model_dump()
        and chunks[0].choices[0].delta.role == "assistant"
    )
    assert [each.logprob for each in whole.choices[0].logprobs.content] == out.logprobs
    assert [top.logprob for top in whole.choices[0].logprobs.content[0].top_logprobs] == [*out.top_logprobs[0].values()]
    assert last.choices == [] and last.usage == whole.usage and last.usage.completion_tokens == len(out.tokens)
    assert last.usage.prompt_tokens == out.prompt_tokens == last.usage.prompt_tokens_details.cached_tokens + 1
    assert [model.id for model in client.models.list()] == [whole.model] == ["mine"]


def test_nulls_and_empty_lists_mean_the_defaults(chat, client):
    nulls = {"temperature": None, "tools": [], "stop": None, "n": 1, "logit_bias": {}, "presence_penalty": 0}
    assert ask(client, max_tokens=5, user="me", **nulls).choices[0].message.content == chat.generate(ASKED, 5).text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"n": 2}, "n is not"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"extra_body": {"min_p": 0.1}}, "min_p"),
        ({"temperature": -1}, "temperature"),
        ({"extra_body": {"repetition_penalty": 1e-60}}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"messages": [{"role": "user", "content": "the cat " * 3000}]}, "context"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}, "message 0"),
        ({"messages": [{"content": "a"}]}, "role"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "schema"),
        ({"tools": [{"type": "function"}]}, "tool"),
    ],
)
def test_what_cannot_be_done_is_a_400_that_names_it_before_any_event(client, options, named, stream):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        ask(client, stream=stream, **options)
    assert caught.value.type == "invalid_request_error"


def test_a_schema_is_kept_and_a_cut_answer_says_so(client):
    class Flag(pydantic.BaseModel):
        on: bool

    parsed = client.chat.completions.parse(model="", messages=ASKED, response_format=Flag).choices[0].message.parsed
    cut = ask(client, response_format={"type": "json_object"}, max_tokens=1).choices[0]
    assert isinstance(parsed, Flag) and cut.message.content.startswith("{") and cut.finish_reason == "length"


def test_two_calls_are_the_same_whole_and_streamed_and_can_be_sent_back(tiny):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Bodø")]
    text = "\n".join(json.dumps(call, ensure_ascii=False) for call in calls) + "<|im_end|>"
    options = {"tools": TOOLS, "parallel_tool_calls": True}
    with serving(scripted(tiny, text)) as client:
        (whole,) = ask(client, **options).choices
        deltas = [chunk.choices[0] for chunk in ask(client, stream=True, **options)]
        streamed = [call for each in deltas for call in each.delta.tool_calls or ()]
        for found in (whole.message.tool_calls, streamed):
            assert [{"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in found] == calls
        assert [call.index for call in streamed] == [0, 1] and not any(each.delta.content for each in deltas)
        assert whole.finish_reason == deltas[-1].finish_reason == "tool_calls" and whole.message.content is None
        results = [{"role": "tool", "tool_call_id": call.id, "content": "snow"} for call in whole.message.tool_calls]
        (cut,) = ask(client, [*ASKED, whole.message.model_dump(), *results], max_tokens=20, **options).choices
        assert cut.finish_reason == "length" and cut.message.tool_calls is None


def test_deltas_join_across_a_split_character_and_a_half_written_stop(tiny):
    with serving(scripted(tiny, "a ☃ b<x c<y d<|im_end|>")) as client:
        whole = ask(client, stop=["<y"]).choices[0].message.content
        assert text_of(ask(client, stop="<y", stream=True)) == whole == "a ☃ b<x c"


def test_a_diffusing_stream_shows_whole_drafts_and_rejected_ones_never_reach_an_appending_one(programs):
    prompt = programs.example_prompts(1)[0]
    asked, out = [{"role": "user", "content": prompt}], programs.generate(prompt, effort="high")
    with serving(programs) as client:
        *chunks, last = ask(client, asked, stream=True, reasoning_effort="high", extra_body={"diffusing": True})
        assert text_of(ask(client, asked, stream=True, reasoning_effort="high")) == out.text
        with pytest.raises(openai.BadRequestError, match="system"):
            ask(client, [{"role": "system", "content": "Be brief."}, *asked])
    progress = [chunk.diffusion_meta["diffusion_progress"] for chunk in chunks]
    assert [chunk.choices[0].delta.content for chunk in chunks[1:]] == list(programs.stream(prompt, effort="high"))
    assert progress == sorted(progress) and (progress[0], progress[-1]) == (0, 1)
    assert last.choices[0].finish_reason == "stop" and last.choices[0].delta.content is None


def test_text_is_completed_and_a_gap_is_filled(models):
    with serving(model := models["joint"]) as client:
        options = {"model": "", "prompt": ["the cat", "a dog "], "max_tokens": 6, "logprobs": 1}
        whole, chunks = client.completions.create(**options), list(client.completions.create(stream=True, **options))
        for choice, prompt in zip(whole.choices, options["prompt"], strict=True):
            out = model.generate(prompt, 6, logprobs=True)
            streamed = "".join(each.choices[0].text for each in chunks if each.choices[0].index == choice.index)
            assert choice.text == streamed == out.text and choice.logprobs.token_logprobs == out.logprobs
        assert client.completions.create(**options, suffix="").choices == whole.choices
        with pytest.raises(openai.BadRequestError, match="infill"):
            client.completions.create(model="", prompt="a", suffix="b")
    with serving(model := models["mdlm"]) as client:
        body = {"prompt": "the cat", "suffix": " a dog", "max_tokens": 4}
        filled = json.load(post(client, body, "/v1/fim/completions").getresponse())["choices"][0]["text"]
        streamed = "".join(each.choices[0].text for each in client.completions.create(model="", stream=True, **body))
        assert filled == streamed == model.infill("the cat", " a dog", 4).text
        assert post(client, body | {"top_k": 3}, "/v1/fim/completions").getresponse().status == 400


def test_pages_other_names_large_bodies_and_broken_ones_are_refused(client):
    body = {"messages": ASKED, "max_tokens": 1}
    for status, content, headers in [
        (200, body, {"Host": "localhost:8000"}),
        (403, body, {"Origin": "https://example.com"}),
        (403, body, {"Origin": "null"}),
        (403, body, {"Host": "example.com"}),
        (403, body, {"Host": "localhost.example.com:8000"}),
        (413, b" " * (app.LARGEST_BODY + 1), {}),
        (400, b"{", {}),
        (400, b"[]", {}),
        (400, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', {}),
    ]:
        response = post(client, content, **headers).getresponse()
        assert response.status == status and ("error" in json.load(response)) == (status != 200)
    assert "error" in json.load(post(client, body, "/v1/embeddings").getresponse())


def test_a_key_is_needed_where_one_is_set(chat):
    with serving(chat, "secret") as client:
        assert client.models.list().data
        for call in (lambda wrong: wrong.models.list(), ask):
            with pytest.raises(openai.AuthenticationError):
                call(client.with_options(api_key="secre"))


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_free_the_model_and_a_full_queue_is_a_429(tiny, monkeypatch, stream):
    monkeypatch.setattr(app, "LONGEST_QUEUE", 3)
    entered, may_pass = threading.Event(), threading.Event()
    model = scripted(tiny, "the cat ", lambda: entered.set() or may_pass.wait(60))
    with serving(model) as client, ExitStack() as stack:
        stack.callback(may_pass.set)
        connections = [post(client, {"messages": ASKED, "max_tokens": 2000, "stream": stream}) for _ in range(3)]
        wait_for(lambda: entered.is_set() and len(client.server.clients) == 3)
        with pytest.raises(openai.RateLimitError):
            ask(client)
        for connection in connections:
            connection.close()
        wait_for(lambda: not client.server.clients)
        may_pass.set()
        assert ask(client, max_tokens=1).usage.completion_tokens == 1 and model.runner.calls <= 3


def test_a_client_that_hangs_up_stops_a_list_of_gaps(models, monkeypatch):
    calls, may_end, infill = [], threading.Event(), models["mdlm"].infill
    monkeypatch.setattr(
        models["mdlm"], "infill", lambda *a, **k: calls.append(1) or (may_end.wait(60) and infill(*a, **k))
    )
    with serving(models["mdlm"]) as client:
        connection = post(client, {"prompt": ["a"] * 8, "suffix": "b", "max_tokens": 1}, "/v1/fim/completions")
        wait_for(lambda: calls)
        connection.close()
        wait_for(lambda: not client.server.clients)
        may_end.set()
        assert client.completions.create(model="", prompt="a", max_tokens=1).choices and len(calls) == 1


def test_requests_at_once_take_turns_and_none_is_cut(chat, client):
    def streamed(seed):
        return text_of(ask(client, max_tokens=20, temperature=1, seed=seed, stream=True))

    expected = [chat.generate(ASKED, 20, temperature=1, seed=seed).text for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(streamed, range(8))) == expected


def test_a_fault_is_a_500_whose_log_has_no_prompt(tiny, capfd):
    def fail():
        raise RuntimeError(ASKED[0]["content"])

    with serving(scripted(tiny, "a", fail)) as client:
        with pytest.raises(openai.InternalServerError):
            ask(client)
        with pytest.raises(openai.APIError, match="RuntimeError"):
            list(ask(client, stream=True))
    logged = capfd.readouterr().err
    assert "RuntimeError" in logged and "the cat sees" not in logged


def test_the_command_serves_with_a_key_from_the_environment_and_logs_no_prompt():
    command = [sys.executable, "-m", "dlm_helpers", "serve", "sudoku", "--port", "0", "--device", "cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"DLM_API_KEY": "secret"}, **pipes) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="secret")
            assert len(ask(client, [{"role": "user", "content": "7" + "." * 80}]).choices[0].message.content) == 81
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
        finally:
            server.terminate()
        assert server.stdout.read() == ""


def test_the_command_refuses_an_open_address_without_a_key_before_it_binds(monkeypatch, capsys):
    monkeypatch.delenv("DLM_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it opened a port"))
    for flags, named in (
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", ""], "empty"),
        (["--port", "-1"], "port"),
    ):
        assert main(["serve", "programs", *flags]) == 2 and named in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::dlm_helpers.UnsolvedWarning")
def test_a_grid_that_is_not_solved_is_reported_so():
    model = dlm.load("sudoku", "cpu")
    asked = [{"role": "user", "content": model.example_prompts(1)[0]}]
    with serving(model) as client:
        hasty, careful = (
            client.chat.completions.create(model="mine", messages=asked, reasoning_effort=effort).choices[0]
            for effort in ("instant", "high")
        )
    assert "has two" in hasty.unsolved and not hasattr(careful, "unsolved")
