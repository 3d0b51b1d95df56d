"""From a row's tokens to what the user gets: text that stops where it should, its thought, and its calls."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..decoding.record import Draft, Row
from ..pretrained.template import THINK, THINK_END
from ..records.task import Task
from .forms import Forms
from .generation import Generation, as_written, draft_text, text_before
from .options import Options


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
