"""A chat template as plain data, so that a checkpoint can store it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Messages = Sequence[Mapping[str, Any]]
THINK = "<think>"
THINK_END = "</think>"

# For pairs, on a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@dataclass(frozen=True)
class ChatTemplate:
    source: str  # in Jinja
    spellings: dict[str, str]  # of the special tokens that it may name, such as `eos_token`

    @property
    def writes_calls(self) -> bool:
        return "tool_calls" in self.source

    @property
    def takes_tools(self) -> bool:
        return self.writes_calls and "tools" in self.source

    def __call__(
        self, messages: Messages, to_answer: bool = True, tools: Messages = (), thinking: bool | None = None
    ) -> str:
        """The text that the model reads before it answers, or else that of the messages alone."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = dict(self.spellings)
        if tools:
            variables["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if thinking is not None:
            variables["enable_thinking"] = thinking
        texts, _ = render_jinja_template(
            [list(messages)], chat_template=self.source, add_generation_prompt=to_answer, **variables
        )
        return str(texts[0])
