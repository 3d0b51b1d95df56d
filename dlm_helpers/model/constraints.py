"""Compiling a request's regex, schema or tools, to our own automaton or to a grammar."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from ..decoding.constraints import Constraint
from ..pretrained.template import THINK, THINK_END, call_format
from ..text.grammars import Engine, Matcher, json_rule
from ..text.json_schemas import as_schema, narrowed_schema
from ..text.patterns import in_rust_dialect, token_automaton
from ..text.schemas import schema_pattern
from ..text.tokenizer import Tokenizer
from ..text.tools import JSON_LINES, CallFormat, call_rules
from .request import Request

KEPT = 8  # how many automata, and how many grammars, are cached


class Constraints:
    """Builds automata and grammars for one tokenizer, and caches the latest few."""

    def __init__(self, tokenizer: Tokenizer, tuned: bool = False) -> None:
        """Note whether the model was `tuned` on pairs, whose answers may have had several tool calls."""
        self.tuned = tuned
        self.tokenizer = tokenizer
        self.think_end = tokenizer.added.get(THINK_END) if THINK in tokenizer.added else None
        self._built = lru_cache(KEPT)(lambda regex: Constraint(*token_automaton(regex, tokenizer), tokenizer.end_id))
        self._compiled = lru_cache(KEPT)(lambda rules, what: self.engine.compiled(rules, what))

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.tokenizer)

    @cached_property
    def call_format(self) -> CallFormat:
        tokenizer = self.tokenizer
        template = getattr(tokenizer, "template", None)
        if not (template and template.for_tools.writes_calls):
            return JSON_LINES
        ends = [tokenizer.end_id, *tokenizer.other_ends, *getattr(tokenizer, "closing", ())]
        return call_format(template.for_tools, list(map(tokenizer.spelling, ends)))

    def automaton(self, request: Request) -> Constraint | None:
        """Return our own automaton for the request's regex or schema, or None if it has neither."""
        if not request.matches:
            return None
        self.tokenizer.pieces()  # refuses a tokenizer that has none, before any work
        return self._built(schema_pattern(as_schema(request.schema)) if request.regex is None else request.regex)

    def answer_rules(self, request: Request) -> tuple[list[str], str]:
        """Return the grammar's rules for the answer, and what they came from, for error messages."""
        if request.regex is not None:
            return [f"answer: /{in_rust_dialect(request.regex) or '()'}/"], "this regex"
        if request.schema is not None:
            return [f"answer: {json_rule(narrowed_schema(as_schema(request.schema)))}"], "this schema"
        form = self.call_format
        learned_several = form is not JSON_LINES or self.tuned
        if not (learned_several if request.parallel_tool_calls is None else request.parallel_tool_calls):
            form = form._replace(between=None)
        return call_rules(self.engine, form, request.described_tools, request.choice), "these tools"

    def last_thought_tag(self, prompt: Sequence[int]) -> str | None:
        """Return the thinking tag that ends the prompt, if any. A template may open a thought or write an empty one."""
        ending = self.tokenizer.show(prompt[-4:]).rstrip()
        return next((tag for tag in (THINK, THINK_END) if self.think_end is not None and ending.endswith(tag)), None)

    def grammar(self, request: Request, prompt: Sequence[int] = ()) -> Matcher:
        """Return a grammar that constrains the answer but not a thought before it. Each row needs a `fresh` copy."""
        rules, what = self.answer_rules(request)
        tag = self.last_thought_tag(prompt)
        start = "answer"
        if self.think_end is not None and tag != THINK_END:
            rules.append(self.engine.text_until("thought", THINK_END))
            thought = r"thought /\n{1,2}/?"
            start = f"{thought} answer" if tag else f"({self.engine.literal(THINK)} {thought})? answer"
        return self._compiled((f"start: {start}", *rules), what)

    def thought_length(self, prompt: Sequence[int], tokens: list[int]) -> int:
        """Count the tokens of an answer that are thinking. If the thought was cut short, all of them are."""
        if self.think_end is None:
            return 0
        if self.last_thought_tag(prompt) != THINK and tokens[:1] != [self.tokenizer.added[THINK]]:
            return 0
        return tokens.index(self.think_end) + 1 if self.think_end in tokens else len(tokens)

    def calls_in(self, request: Request, prompt: Sequence[int], tokens: list[int]) -> list[dict[str, Any]] | None:
        """Return the answer's tool calls, or None if it ends inside one."""
        if (captures := self.grammar(request, prompt).captures(tokens)) is None:
            return None
        tools = request.described_tools
        return [{"name": tools[int(index)]["name"], "arguments": json.loads(text)} for index, text in captures]
