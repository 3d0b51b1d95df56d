"""Answering a request's body in OpenAI's format, as one object or as chunks. Nothing here knows HTTP."""

import json
import secrets
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from ..model.generation import Generation, before_stop
from ..model.model import Model
from ..model.prompts import Prompt
from ..model.request import Request
from ..text.messages import normalized_messages
from .bodies import Body, ChatBody, CompletionBody, InfillBody

Json = dict[str, Any]
LONGEST_GAP = 32  # tokens. Infilling tries every length up to its limit, and editors ask for hundreds
NOT_FOR_INFILLING = ("top_k", "logprobs", "reasoning_effort")


def usage_of(outputs: list[Generation]) -> Json:
    prompt = sum(out.prompt_tokens for out in outputs)
    completion = sum(len(out.tokens) for out in outputs)
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(out.cached_tokens for out in outputs)}}


def token_text(out: Generation, token: int) -> str:
    """Return a token's text as it stands after another, since SentencePiece drops a text's first space."""
    tokenizer = out.tokenizer
    return (
        tokenizer.decode_after(tokenizer.encode("a"), [token]) if tokenizer.is_text(token) else tokenizer.show([token])
    )


def chat_logprobs(out: Generation) -> Json | None:
    def entry(token: int, logprob: float) -> Json:
        text = token_text(out, token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    if out.logprobs is None:
        return None
    scored = zip(out.tokens, out.logprobs, out.top_logprobs, strict=True)
    entries = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
        for token, logprob, top in scored
    ]
    return {"content": entries}


def completion_logprobs(out: Generation) -> Json | None:
    if out.logprobs is None:
        return None
    texts = [token_text(out, token) for token in out.tokens]
    tops = [{token_text(out, token): logprob for token, logprob in reversed(top.items())} for top in out.top_logprobs]
    offsets = list(accumulate(map(len, texts), initial=0))[:-1]
    return {"tokens": texts, "token_logprobs": out.logprobs, "top_logprobs": tops, "text_offset": offsets}


def message_of(out: Generation) -> Json:
    """Return the assistant's message. An answer that was cut short inside a call has no calls."""
    message = replace(out, cut_short=False).message
    for call in message.get("tool_calls", ()):
        call["function"] = call["function"] | {
            "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)
        }
    return message | {"content": message["content"] or None} if out.calls else message


def chat_prompt(model: Model, body: ChatBody) -> Prompt:
    """Return the messages, or the last one's text for a model that reads one prompt at a time."""
    messages = [{key: value for key, value in each.items() if value is not None} for each in body.messages]
    if model.takes_history:
        return messages
    *before, last = normalized_messages(messages)
    if last["role"] != "user":
        raise ValueError("this model answers one request at a time, so the last of the messages must be the user's")
    system = [message for message in before if message["role"] == "system"]
    if system and not model.takes_messages:
        raise ValueError("this model takes no system message")
    return [*system, last] if model.takes_messages else last["content"]


def infilled(model: Model, prefix: str, body: CompletionBody) -> Generation:
    unsupported = [name for name in NOT_FOR_INFILLING if getattr(body, name) is not None]
    if unsupported or body.repetition_penalty != 1:
        raise ValueError(f"{[*unsupported, 'repetition_penalty'][0]} is not supported with a suffix")
    stops = Request(stop=body.stop).stops
    longest = min(body.max_tokens or LONGEST_GAP // 2, LONGEST_GAP)
    sampling = body.model_dump(include={"temperature", "top_p", "seed"})
    out = model.infill(prefix, body.suffix or "", longest, **sampling)
    text = before_stop(out.text, stops)
    return replace(out, text=text, finish_reason="stop" if text != out.text or len(out.tokens) < longest else "length")


class Answer:
    """Runs one request. The constructor checks it, so a bad one fails before anything is sent."""

    def __init__(self, model: Model, name: str, body: Body) -> None:
        self.body = body
        self.chat = isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self.header = {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if self.chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        self.outputs: list[Generation] = []
        self.infills: Iterable[Generation] = ()
        prompts: list[Any] = []
        if isinstance(body, ChatBody):
            prompts = [chat_prompt(model, body)]
        elif isinstance(body, CompletionBody):
            prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
            if body.suffix or isinstance(body, InfillBody):
                self.infills = map(partial(infilled, model, body=body), prompts)
                prompts = []
        self.streams = [model.stream(prompt, append=not body.diffusing, **body.keywords()) for prompt in prompts]
        # Text is not streamed pass by pass if it may turn out to be a tool call.
        self.sends_text = body.stream and not (isinstance(body, ChatBody) and body.tools and body.tool_choice != "none")

    def chunk(self, index: int, message: Json, progress: float = 1.0, **fields: Any) -> Json:
        written = {"delta": message} if self.chat else {"text": message.get("content", "")}
        chunk = self.header | {
            "choices": [{"index": index, **written, "logprobs": None, "finish_reason": None} | fields]
        }
        if self.body.diffusing:
            chunk["diffusion_meta"] = {"diffusion_content": "content" in message, "diffusion_progress": progress}
        return chunk

    def ending(self, out: Generation) -> Json:
        logprobs = chat_logprobs(out) if self.chat else completion_logprobs(out)
        unsolved = {"unsolved": out.unsolved} if out.unsolved else {}
        return {"logprobs": logprobs, "finish_reason": "tool_calls" if out.calls else out.finish_reason, **unsolved}

    def last_chunks(self, index: int, out: Generation, text_was_sent: bool) -> Iterator[Json]:
        omitted = ("role", "content") if text_was_sent else ("role",)
        message = {key: value for key, value in message_of(out).items() if value and key not in omitted}
        for number, call in enumerate(message.get("tool_calls", ())):
            call["index"] = number
        if message:
            yield self.chunk(index, message)
        yield self.chunk(index, {}, **self.ending(out))

    def whole(self) -> Json:
        choices = [
            {"index": index, **({"message": message_of(out)} if self.chat else {"text": out.text}), **self.ending(out)}
            for index, out in enumerate(self.outputs)
        ]
        return self.header | {"choices": choices, "usage": usage_of(self.outputs)}

    def events(self) -> Generator[Json | None, None, None]:
        """Yield each object to send, and None for a pass that sends nothing, so the caller can stop between passes."""
        if self.body.stream and self.chat:
            yield self.chunk(0, {"role": "assistant"}, progress=0.0)
        for index, out in enumerate(self.infills):
            self.outputs.append(out)
            yield from self.last_chunks(index, out, text_was_sent=False) if self.body.stream else [None]
        for index, stream in enumerate(self.streams):
            with closing(stream):
                for text in stream:
                    sends = self.sends_text and (text or self.body.diffusing)
                    yield self.chunk(index, {"content": text}, stream.progress) if sends else None
            self.outputs.append(stream.generation)
            if self.body.stream:
                yield from self.last_chunks(index, stream.generation, self.sends_text)
        if not self.body.stream:
            yield self.whole()
        elif self.body.stream_options.include_usage:
            yield self.header | {"choices": [], "usage": usage_of(self.outputs)}
