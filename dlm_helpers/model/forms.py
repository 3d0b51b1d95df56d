"""The form that an answer must have: a regex, a schema or tool calls, as our automaton or as a grammar."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ..decoding.constraints import Constraint
from ..decoding.record import Draft, Row
from ..pretrained.template import THINK, THINK_END, call_format
from ..tasks.base import Task
from ..text.grammars import Engine, Matcher, json_rule
from ..text.json_schemas import as_schema, for_writing
from ..text.patterns import in_rust_dialect, token_automaton
from ..text.schemas import schema_pattern
from ..text.tokenizer import Tokenizer
from ..text.tools import JSON_LINES, CallFormat, call_rules
from .generation import Generation, as_written, draft_text, text_before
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


class Frame(NamedTuple):
    """An answer after a pass."""

    settled: str
    draft: str  # what may still change, with ░ at open positions
    tokens: int
    passes: int
    seconds: float
    sketches: int = 0  # the passes of a drafter of whole answers


def before_stop(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def without_begun_stop(text: str, stops: tuple[str, ...]) -> str:
    begun = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
    return text[: len(text) - max(begun, default=0)]


class Replies:
    """For one call's options."""

    def __init__(self, forms: Forms, options: Options, task: Task | None = None) -> None:
        self.forms = forms
        self.tokenizer = forms.tokenizer
        self.options = options
        self.task = task

    def written(self, row: Row, tokens: list[int]) -> str:
        return as_written(self.tokenizer.decode_after(text_before(row), tokens), row)

    def holds_stop(self, row: Row, tokens: list[int]) -> bool:
        """Return whether the answer, after any thought, has a stop string. One may name a special token."""
        answer = tokens[self.forms.thought_length(row.prompt, tokens) :]
        texts = (
            self.written(row, answer),
            "" if all(map(self.tokenizer.is_text, answer)) else self.tokenizer.show(answer),
        )
        return any(stop in text for stop in self.options.stops for text in texts)

    def thought_length(self, row: Row, tokens: list[int]) -> int:
        """Only an answer with a form has its thought set apart."""
        return self.forms.thought_length(row.prompt, tokens) if self.options.matches or self.options.calls_tools else 0

    def text(self, row: Row) -> str:
        thought = self.thought_length(row, row.tokens)
        text = self.written(row, row.tokens[thought:])
        free = len(self.written(row, row.tokens[thought : self.forms.thought_length(row.prompt, row.tokens)]))
        text = text[:free] + before_stop(text[free:], self.options.stops)
        if self.task and not self.options.matches:
            text = self.task.tidy(text)
        return text.lstrip("\n") if thought else text

    def unfinished_text(self, row: Row, tokens: list[int]) -> str:
        thought = self.thought_length(row, tokens)
        text = as_written(draft_text(tokens[thought:], self.tokenizer, before=text_before(row)), row)
        return text.lstrip("\n") if thought else text

    def frame(self, row: Row) -> Frame:
        """Return the answer after the latest pass."""
        latest = row.drafts[-1]
        settled, draft = (self.text(row), "") if row.finish_reason else self.settled_and_draft(row, latest)
        sketches = sum(sketch.seconds < latest.seconds for sketch in row.sketches)
        return Frame(settled, draft, len(row.tokens), row.passes, latest.seconds, sketches)

    def sketch_frames(self, row: Row) -> Iterator[Frame]:
        """Yield the answer after each pass that a drafter of whole answers made for the model's latest pass."""
        since = row.drafts[-2].seconds if row.passes > 1 else 0.0
        for count, sketch in enumerate(row.sketches, 1):
            if since < sketch.seconds < row.drafts[-1].seconds:
                yield Frame(*self.settled_and_draft(row, sketch), sketch.settled, row.passes - 1, sketch.seconds, count)

    def settled_and_draft(self, row: Row, draft: Draft) -> tuple[str, str]:
        """Split an unfinished text. Under `stop` no draft is shown, since a piece of it might be a stop string's."""
        tokens = row.tokens[: draft.settled]
        settled = self.unfinished_text(row, tokens)
        if self.options.stops:
            return without_begun_stop(settled, self.options.stops), ""
        whole = self.unfinished_text(row, [*tokens, *draft.pending])
        return whole[: len(settled)], whole[len(settled) :]

    def finished(self, row: Row) -> Generation:
        options = self.options
        out = Generation.of(row, self.tokenizer, tuple(self.task.spacing) if self.task else ())
        if not (options.stops or options.matches or options.calls_tools):
            return replace(out, text=self.task.tidy(out.text)) if self.task else out
        thought = self.tokenizer.decode(row.tokens[: self.thought_length(row, row.tokens)])
        thought = thought.removeprefix(THINK).removesuffix(THINK_END).strip()
        out = replace(out, text=self.text(row), thinking=thought, schema=options.schema)
        if options.matches:  # our automaton always leaves a match
            return replace(out, cut_short=row.finish_reason == "length" and row.constraint is None)
        return self.with_calls(out, row) if options.calls_tools else out

    def with_calls(self, out: Generation, row: Row) -> Generation:
        calls = self.forms.calls_in(self.options, row.prompt, row.tokens)
        if not calls:
            return replace(out, cut_short=calls is None)
        form = self.forms.call_format
        shown = self.tokenizer.show(row.tokens[self.thought_length(row, row.tokens) :])
        return replace(out, calls=calls, prose=shown.partition(form.tag or form.opening + calls[0]["name"])[0].strip())
