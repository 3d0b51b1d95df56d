"""The form that an answer must have: a regex, a schema or tool calls, as our automaton or as a grammar."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from ..decoding.constraints import Constraint
from ..pretrained.call_format import call_format
from ..pretrained.template import THINK, THINK_END
from ..text.grammars import Engine, Matcher, json_rule
from ..text.json_schemas import as_schema, for_writing
from ..text.patterns import in_rust_dialect, token_automaton
from ..text.schemas import schema_pattern
from ..text.tokenizer import Tokenizer
from ..text.tools import JSON_LINES, CallFormat, call_rules
from .options import Options

KEPT = 8


class Forms:
    """For one tokenizer. The latest few of each kind are kept."""

    def __init__(self, tokenizer: Tokenizer, tuned: bool = False) -> None:
        """A `tuned` model has learned from pairs, which may have had several calls in an answer."""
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

    def automaton(self, regex: str | None, schema: Any) -> Constraint | None:
        if regex is None and schema is None:
            return None
        self.tokenizer.pieces()  # refuses a tokenizer that has none, before any work
        return self._built(schema_pattern(as_schema(schema)) if regex is None else regex)

    def answer_rules(self, options: Options) -> tuple[list[str], str]:
        """And what they came from, for an error."""
        if options.regex is not None:
            return [f"answer: /{in_rust_dialect(options.regex) or '()'}/"], "this regex"
        if options.schema is not None:
            return [f"answer: {json_rule(for_writing(as_schema(options.schema)))}"], "this schema"
        form = self.call_format
        learned_several = form is not JSON_LINES or self.tuned
        if not (learned_several if options.parallel_tool_calls is None else options.parallel_tool_calls):
            form = form._replace(between=None)
        return call_rules(self.engine, form, options.described_tools, options.choice), "these tools"

    def last_thought_tag(self, prompt: Sequence[int]) -> str | None:
        """A template may open a thought, or write an empty one to turn thinking off."""
        ending = self.tokenizer.show(prompt[-4:]).rstrip()
        return next((tag for tag in (THINK, THINK_END) if self.think_end is not None and ending.endswith(tag)), None)

    def grammar(self, options: Options, prompt: Sequence[int] = ()) -> Matcher:
        """It binds the answer alone, and not a thought before it. Take a `fresh` one for each row."""
        rules, what = self.answer_rules(options)
        tag = self.last_thought_tag(prompt)
        start = "answer"
        if self.think_end is not None and tag != THINK_END:
            rules.append(self.engine.text_until("thought", THINK_END))
            thought = r"thought /\n{1,2}/?"
            start = f"{thought} answer" if tag else f"({self.engine.literal(THINK)} {thought})? answer"
        return self._compiled((f"start: {start}", *rules), what)

    def thought_length(self, prompt: Sequence[int], tokens: list[int]) -> int:
        """How many of an answer's tokens are thinking. A thought that was cut short is all of them."""
        if self.think_end is None:
            return 0
        if self.last_thought_tag(prompt) != THINK and tokens[:1] != [self.tokenizer.added[THINK]]:
            return 0
        return tokens.index(self.think_end) + 1 if self.think_end in tokens else len(tokens)

    def calls_in(self, options: Options, prompt: Sequence[int], tokens: list[int]) -> list[dict[str, Any]] | None:
        """None if the answer ends before a call does."""
        if (captures := self.grammar(options, prompt).captures(tokens)) is None:
            return None
        tools = options.described_tools
        return [{"name": tools[int(index)]["name"], "arguments": json.loads(text)} for index, text in captures]
