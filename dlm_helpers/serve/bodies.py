"""The bodies of requests, and the keywords of `generate` that they stand for.

A parameter that is not listed here is refused, as is a value that would change the answer and is not supported.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..model.request import MOST_TOP_LOGPROBS

# These describe a request to its provider, and change no answer.
BOOKKEEPING = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
MOST_PROMPTS = 64
MOST_STOPS = 64

Zero = Annotated[float, Field(ge=0, le=0)]
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, given: Any) -> Any:
        """Drop the `BOOKKEEPING` parameters, and any that are null, which means the default as it does to OpenAI."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in BOOKKEEPING}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding against eavesdroppers, which a client ignores


class Prediction(Strict):
    type: Literal["content"]
    content: str


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}

    @property
    def as_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema":
            return {"type": self.type, "json_schema": self.json_schema}
        return {"type": "object", "additionalProperties": True} if self.type == "json_object" else None


class Body(Strict):
    """Holds the parameters that all endpoints take."""

    max_tokens: Count | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=MOST_STOPS)] | str = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: Literal["instant", "low", "medium", "high"] | None = None
    diffusing: bool = False
    n: Literal[1] = 1
    frequency_penalty: Zero = 0.0
    presence_penalty: Zero = 0.0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}

    def keywords(self) -> dict[str, Any]:
        same = self.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop"})
        return same | {"max_new_tokens": self.max_tokens, "effort": self.reasoning_effort}


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    response_format: ResponseFormat | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    prediction: Prediction | None = None

    def keywords(self) -> dict[str, Any]:
        own = self.model_dump(include={"logprobs", "top_logprobs", "tool_choice", "parallel_tool_calls"})
        own["max_new_tokens"] = self.max_completion_tokens or self.max_tokens
        own["tools"] = self.tools or None
        own["schema"] = self.response_format.as_schema if self.response_format else None
        own["prediction"] = self.prediction.content if self.prediction else None
        return super().keywords() | own


class CompletionBody(Body):
    prompt: Annotated[list[str], Field(min_length=1, max_length=MOST_PROMPTS)] | str
    suffix: str | None = None
    logprobs: TopCount | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def keywords(self) -> dict[str, Any]:
        own = {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs or 0, "chat": False}
        return super().keywords() | own


class InfillBody(CompletionBody):
    suffix: str = ""
