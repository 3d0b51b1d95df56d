"""From prompts and options to all that decoding needs. Whatever cannot be done is refused here, before any pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..decoding.base import Ability, Decoder
from ..decoding.constraints import Constraint
from ..decoding.loop import constrain, longest_text
from ..decoding.record import Row
from ..decoding.sampling import Sampler
from ..decoding.window import SlidingWindow
from .decoders import Decoders
from .effort import EffortWarning, effort_level
from .forms import Forms, Replies
from .generation import CUT_SHORT, Generation
from .options import Options
from .prompts import Briefing, Requests, warn_caller


class Job(NamedTuple):
    decoder: Decoder
    rows: list[Row]
    sampler: Sampler
    replies: Replies

    def results(self) -> list[Generation]:
        results = list(map(self.replies.finished, self.rows))
        if any(out.cut_short for out in results):
            warn_caller(CUT_SHORT, UserWarning)
        return results


class Jobs:
    """For one model."""

    def __init__(self, requests: Requests, decoders: Decoders, runner: Any) -> None:
        self.requests = requests
        self.decoders = decoders
        self.runner = runner
        self.forms = Forms(requests.tokenizer, requests.replies)
        self.spacing = tuple(requests.task.spacing) if requests.task else ()

    def sampler(self, options: Options) -> Sampler:
        ids = (self.requests.tokenizer.mask_id, self.requests.tokenizer.spelled_ids)
        return Sampler(options.temperature, options.top_p, options.seed, *ids, options.top_k)

    def choose(
        self, decoder: Any, effort: str | None = None, sliding_window: bool = False, constrained: bool = False
    ) -> Decoder:
        chosen = self.decoders.choose(decoder, effort, constrained)
        if effort and not (self.requests.task and self.requests.task.writes_working):
            named = decoder is None or isinstance(decoder, str)
            if chosen.lossless:
                warn_caller("effort changes nothing here: this decoder writes the AR mode's own text", EffortWarning)
            elif not (named and chosen.effort_settings(effort_level(self.decoders.recipe, effort))):
                warn_caller("effort changes nothing here: this decoder keeps its own settings", EffortWarning)
        if sliding_window and not chosen.slides:
            chosen = SlidingWindow(chosen)
        if chosen.slides and self.requests.replies:
            raise ValueError("a task's prompt would slide out of the window; use a text model, such as 'python'")
        return chosen

    def automaton(self, options: Options) -> Constraint | None:
        """Ours if it can be built, since it alone finishes within the budget. Or else None, for a grammar to do."""
        try:
            return self.forms.automaton(options.regex, options.schema)
        except ValueError:
            causal = Ability.NEXT_TOKEN in self.decoders.traits.abilities
            if causal and (options.decoder is None or self.decoders.choose(options.decoder).keeps_controls):
                return None
            raise

    def decoder_for(self, options: Options, automaton: Constraint | None) -> Decoder:
        grammar = options.calls_tools or (options.matches and automaton is None)
        option = "prediction" if options.prediction else options.for_ar_mode or ("this form" if grammar else None)
        given = self.decoders.left_to_right(options.decoder, option) if option else options.decoder
        chosen = self.choose(given, options.effort, options.sliding_window, constrained=automaton is not None)
        name = type(chosen).__name__
        if option and not chosen.keeps_controls:
            raise ValueError(f"{option} needs a decoder that writes the AR mode's text, which {name} does not")
        if grammar and not chosen.keeps_constraints:
            raise ValueError(f"{name} cannot keep to a regex, a schema or tools")
        if options.prediction and not chosen.takes_predictions:
            warn_caller(f"{name} does not draft from a prediction; 'lookup', 'tree' and 'ngram' do", UserWarning)
        return chosen

    def start(self, prompts: Sequence[Any], budget: int | None, options: Options) -> Job:
        automaton = self.automaton(options)
        decoder = self.decoder_for(options, automaton)
        sampler = self.sampler(options)
        replies = Replies(self.forms, options, self.requests.task)
        has_form = options.matches or options.calls_tools
        prediction = self.requests.tokenizer.encode(options.prediction) if options.prediction else ()

        context = longest_text(self.runner, decoder)
        heal = decoder.keeps_first_tokens and not has_form
        briefing = Briefing(options.described_tools if options.calls_tools else (), options.thinking)
        rows = self.requests.to_answer(
            prompts, budget, context, options.effort, options.chat, heal, briefing, options.unfamiliar
        )
        for row in constrain(rows, decoder, automaton):
            row.repetition_penalty = float(options.repetition_penalty)
            row.logprobs = [] if options.logprobs else None
            row.prediction = prediction
            if options.stops:
                row.holds_stop = partial(replies.holds_stop, row)
            if has_form and automaton is None:
                row.grammar = self.forms.grammar(options, row.prompt).fresh()
        return Job(decoder, rows, sampler, replies)
