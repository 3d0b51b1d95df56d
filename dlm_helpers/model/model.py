"""`Model`, which generates, streams, infills, revises and scores text."""

import os
import pickle
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from ..common.devices import one_thread
from ..common.hub import require_extra
from ..decoding import Constraint, Sampler
from ..decoding.base import Ability, Decoder
from ..decoding.checks import require_count, require_flags
from ..decoding.denoising import likeliest_filling
from ..decoding.loop import constrain, longest_text, run_passes
from ..decoding.record import Row
from ..pretrained.export import save_published
from ..pretrained.tokenizer import PublishedTokenizer
from ..text.tokenizer import NoAutomaton
from ..training.data import batches_of, total_bits, windows
from ..transformer import CompiledRunner, GraphRunner
from .constraints import Constraints
from .decoders import Decoders
from .generation import CUT_SHORT, UNSOLVED, Detokenizer, Frame, Generation, UnsolvedWarning
from .prefixes import PrefixCache
from .prompts import Prompt, PromptEncoder, as_prompts, is_conversation
from .request import Request, warn_caller
from .runners import Parts, decoders_view, in_batches, int8_runner, runner_for
from .stream import Stream

LONGEST_SCORED = 1024  # tokens in a window
FINISHED = object()


class Job(NamedTuple):
    """Holds all that one call needs to decode its prompts."""

    decoder: Decoder
    rows: list[Row]
    sampler: Sampler
    detokenizer: Detokenizer
    reuses_prefixes: bool = False


class Model:
    """Generates and scores text with a network and its tokenizer. Get one from `load` or `train`."""

    def __init__(self, parts: Parts, device: torch.device, compile: bool = False, int8: bool = False) -> None:
        self.tokenizer = parts.tokenizer
        self.recipe = parts.recipe
        self.training = parts.training
        self.drafter = parts.drafter
        self.task = parts.task
        self.device = device
        self.dtype = torch.int8 if int8 else parts.network.embedding.dtype

        self._parts = parts
        network = self._with_attention(parts.network)
        self._runner = int8_runner(parts) if int8 else runner_for(network, compile)
        self._prefixes = PrefixCache(parts.tokenizer, () if int8 else list(network.parameters()))
        self.runner = decoders_view(self._runner, parts)  # what `decode` takes

        self._prompts = PromptEncoder(parts)
        self._constraints = Constraints(parts.tokenizer, tuned=self._prompts.answers)
        self._decoders = Decoders(parts)
        self.traits = self._decoders.traits

    def _with_attention(self, network: Any) -> Any:
        network.full_attention = self.recipe.full_attention
        network.block_size = self.recipe.block_size if self.recipe.method.attention == "block" else None
        return network

    @cached_property
    def network(self) -> Any:
        """Return the network in floats. An int8 model loads them when they are first needed."""
        load_floats = self._parts.load_floats
        return self._with_attention(load_floats()) if load_floats else self._parts.network

    def __reduce__(self) -> tuple[Any, ...]:
        if self.compiled or self.dtype == torch.int8:
            raise pickle.PicklingError("a compiled or int8 model cannot be pickled; call dlm.load in each worker")
        return Model, (self._parts, self.device)

    def __repr__(self) -> str:
        count = sum(weight.numel() for weight in self._parts.network.parameters())
        origin = [f"from {self.recipe.pretrained}"] if self.recipe.pretrained else []
        origin += [f"trained on {self.training['data']['source']}"] if self.training else []
        origin += [f"with adapters of rank {self.recipe.lora}"] if self.recipe.lora else []
        origin += ["with a drafter"] if self.drafter else []
        return f"Model({self.recipe.objective}, {count / 1e6:.2f}M parameters, {', '.join(origin)})"

    @property
    def decoders(self) -> tuple[str, ...]:
        """Return the names of the decoders that this model can use."""
        return self._decoders.names

    @property
    def default_decoder(self) -> str:
        return self._decoders.default

    @property
    def compiled(self) -> bool:
        """Return whether compilation was asked for and no build has failed."""
        runner = self._runner
        return not runner.failed if isinstance(runner, CompiledRunner) else isinstance(runner, GraphRunner)

    @property
    def takes_messages(self) -> bool:
        """Return whether the model answers messages, rather than continuing text or answering a task's prompt."""
        chats = self.tokenizer.chats and not getattr(self.tokenizer, "looks_like_base", False)
        return not self.task and (chats or self.traits.answers)

    @property
    def takes_history(self) -> bool:
        """Return whether the model can use earlier turns. Older checkpoints record only their data's columns."""
        if not (self.takes_messages and self.traits.answers):
            return self.tokenizer.chats and not self.task
        data = self.training["data"]
        return bool(data.get("has_history", "columns" not in data or data["columns"].keys() & {"messages", "history"}))

    def forget(self) -> None:
        """Drop the keys and values that are kept from earlier conversations."""
        self._prefixes.clear()

    def example_prompts(self, count: int = 5, seed: int = 0) -> list[str]:
        """Return held-out prompts in the language that a task's model learned."""
        if self.task is None:
            raise ValueError(
                "this model continues any text; example prompts come with a task model, such as 'programs'"
            )
        return self.task.example_prompts(count, seed)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """Return the ids of a prompt as `generate` reads it, except that a last space stays in the prompt."""
        return self._prompts.encoded(self.task.prepare(prompt) if self.task and isinstance(prompt, str) else prompt)

    def decoder(self, name: str | Decoder | None = None, *, effort: str | None = None, **settings: Any) -> Decoder:
        """Return the decoder of this name, or the default one, set up for this model with any `settings` changed."""
        return self._decoders.fitted(self._decoders.choose(name, effort).with_settings(**settings))

    def constraint(self, regex: str | None = None, schema: Any = None) -> Constraint | None:
        """Return our own automaton for a regex or a schema, over this model's tokens."""
        return self._constraints.automaton(Request(regex=regex, schema=schema))

    def _job(self, request: Request, decoder: Decoder, rows: list[Row]) -> Job:
        ids = (self.tokenizer.mask_id, self.tokenizer.spelled_ids)
        sampler = Sampler(request.temperature, request.top_p, request.seed, *ids, request.top_k)
        return Job(decoder, rows, sampler, Detokenizer(request, self._constraints, self.task))

    def _start(self, prompts: Sequence[Any], request: Request) -> Job:
        """Turn a request into a decoder, rows and a sampler. Whatever cannot be done is refused before any pass."""
        try:  # our own automaton comes first, since it alone always finishes within the budget
            automaton = self._constraints.automaton(request)
        except NoAutomaton:
            if not self._decoders.allows_grammar(request):
                raise
            automaton = None
        decoder = self._decoders.for_request(request, automaton is not None)
        heal = decoder.keeps_first_tokens and not request.has_form
        rows = self._prompts.to_answer(prompts, request, longest_text(self.runner, decoder), heal)
        job = self._job(request, decoder, constrain(rows, decoder, automaton))
        prediction = self.tokenizer.encode(request.prediction) if request.prediction else ()
        for row in rows:
            row.repetition_penalty = float(request.repetition_penalty)
            row.logprobs = [] if request.logprobs else None
            row.top_count = int(request.top_logprobs)
            row.prediction = prediction
            if request.stops:
                row.holds_stop = partial(job.detokenizer.holds_stop, row)
            if request.has_form and automaton is None:
                row.grammar = self._constraints.grammar(request, row.prompt).fresh()
        # Our own small models read a prompt in a moment, so outside a chat they keep nothing.
        worthwhile = bool(self.recipe.pretrained) or any(map(is_conversation, prompts))
        return job._replace(reuses_prefixes=worthwhile and decoder.lossless)

    def _passes(self, job: Job, rows: list[Row]) -> Generator[None, None, None]:
        """Run the passes. In int8, PyTorch keeps to one thread, since its idle ones would spin on the busy cores."""
        passes = run_passes(self.runner, job.decoder, rows, job.sampler)
        with self._prefixes.serving(rows) if job.reuses_prefixes and rows else nullcontext():
            if self.dtype != torch.int8:
                yield from passes
                return
            while True:
                with one_thread():
                    if next(passes, FINISHED) is FINISHED:
                        return
                yield

    def _run(self, job: Job, progress: bool = True) -> None:
        batches = in_batches(job.rows, self._parts.network, self.traits, job.decoder)
        bar = tqdm(total=len(job.rows), unit="prompt", delay=2) if progress and len(batches) > 1 else None
        with bar if bar is not None else nullcontext():
            for batch in batches:
                for _ in self._passes(job, batch):
                    pass
                if bar is not None:
                    bar.update(len(batch))

    def _results(self, job: Job) -> list[Generation]:
        results = list(map(job.detokenizer.generation, job.rows))
        if any(out.cut_short for out in results):
            warn_caller(CUT_SHORT, UserWarning)
        if any(out.unsolved for out in results):
            warn_caller(UNSOLVED, UnsolvedWarning)
        return results

    def _frames(self, job: Job) -> Iterator[Frame]:
        (row,) = job.rows
        for _ in self._passes(job, job.rows):
            began = time.perf_counter()
            if row.drafter_passes:
                yield from job.detokenizer.drafter_frames(row)
                row.began += time.perf_counter() - began
            began = time.perf_counter()
            yield (frame := job.detokenizer.frame(row))
            if frame.changed:
                row.began += time.perf_counter() - began

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt] = "",
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
        decoder: str | Decoder | None = None,
        effort: str | None = None,
        sliding_window: bool = False,
        prediction: str | None = None,
        regex: str | None = None,
        schema: Any = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        chat: bool | None = None,
        thinking: bool | None = None,
        unfamiliar: str = "refuse",
        progress: bool = True,
    ) -> Any:
        """Continue a text, or answer a prompt or messages. Return a `Generation`, or a list for a list of prompts.

        Args:
            max_new_tokens: By default 2,048 in a chat, a tuned model's longest answer, or else 128.
            temperature, top_k, top_p: Applied in that order. A temperature of 0 is greedy.
            repetition_penalty: As in `transformers`.
            seed: None is fresh each time.
            stop: A string or a list. The text ends before the first match.
            logprobs: Keeps each token's log-probability, before any other option acts.
            top_logprobs: Also keeps this many of the likeliest tokens at each position.
            decoder: One of the names in `self.decoders`, or a decoder object.
            effort: "instant", "low", "medium" or "high".
            sliding_window: Lets a text model go past its context, forgetting the oldest text.
            prediction: Text that the answer will mostly repeat, to draft from.
            regex, schema: What the answer must match. A schema is a JSON Schema or a Pydantic model.
            tools: Typed functions, Pydantic models or JSON descriptions, which the answer may call.
            tool_choice: "auto", which None means too, "required", "none" or a tool's name.
            parallel_tool_calls: By default, an answer has several calls only if the model has learned to write them.
            chat: Whether a string is a user's message, or text to continue. By default, the model decides.
            thinking: Turns thinking on, if the chat template has that switch.
            unfamiliar: "refuse" or "warn", for a prompt outside a synthetic task's language.
            progress: Shows a bar when there are several batches.
        """
        given = locals()
        request = Request(**{each.name: given[each.name] for each in fields(Request)})
        require_flags(progress=progress)
        prompts, many = as_prompts(prompt)
        self._run(job := self._start(prompts, request), progress)
        results = self._results(job)
        return results if many else results[0]

    def stream(
        self, prompt: Prompt = "", max_new_tokens: int | None = None, *, append: bool = False, **options: Any
    ) -> Stream:
        """Yield the whole text after each pass, with ░ at open positions. It takes the keywords of `generate`.

        With `append`, each item is only the final text that is new, which may be empty, and the items join to the
        answer. At its end, the stream has the `generation`.
        """
        require_flags(append=append)
        job = self._start([prompt], Request(max_new_tokens=max_new_tokens, **options))
        return Stream(self._passes(job, job.rows), job.rows[0], job.detokenizer, lambda: self._results(job)[0], append)

    def watch(self, prompt: Prompt = "", max_new_tokens: int | None = None, **options: Any) -> Generation:
        """Answer one prompt as `generate` does, drawing each pass as it happens, in a notebook or a terminal.

        The passes of a drafter of whole answers, and the first that rewrite a draft, are too quick to see. They are
        shown slowly, with the clock stopped.
        """
        from ..display.live import show

        job = self._start([prompt], Request(max_new_tokens=max_new_tokens, **options))
        show(self._frames(job))
        return self._results(job)[0]

    def infill(
        self,
        prefix: str,
        suffix: str,
        max_new_tokens: int = 16,
        *,
        min_new_tokens: int = 1,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        decoder: str | Decoder | None = None,
    ) -> Generation:
        """Write the text between two others. Each length of gap is filled, in one batch, and the likeliest is kept."""
        if not self.recipe.full_attention or self._prompts.answers:
            raise ValueError("infill needs a text model that sees both sides of a gap, such as 'python-mdlm'")
        require_count("min_new_tokens", min_new_tokens)
        require_count("max_new_tokens", max_new_tokens, smallest=min_new_tokens)
        request = Request(temperature=temperature, top_p=top_p, seed=seed, decoder=decoder)
        chosen = self._decoders.for_request(request)
        if chosen.slides:
            raise ValueError("infill cannot use a sliding window")
        shortest = min_new_tokens if suffix and Ability.MASKS in self.traits.abilities else max_new_tokens
        lengths = range(shortest, max_new_tokens + 1)
        rows = self._prompts.to_fill(prefix, suffix, lengths, self._runner.context, chosen.keeps_first_tokens)
        self._run(job := self._job(request, chosen, rows))
        best = rows[0] if len(rows) == 1 else likeliest_filling(self.runner, rows, self.tokenizer.mask_id)
        return job.detokenizer.generation(best)

    def revise(
        self,
        prompt: str | Sequence[str],
        draft: Any,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        decoder: str | Decoder | None = None,
    ) -> Any:
        """Correct a draft of the answer, and fill in any ░ in it. Lists of prompts and drafts give a list."""
        usual = "refining" if "refining" in self.decoders else "editing"
        request = Request(temperature=temperature, top_p=top_p, seed=seed, decoder=decoder or usual)
        chosen = self._decoders.for_request(request)
        if not chosen.revises:
            raise ValueError(
                "this decoder cannot start from a draft; use 'editing', 'refining', 'remasking' or 'diffusion'"
            )
        prompts, many = as_prompts(prompt)
        draft = draft.tolist() if hasattr(draft, "tolist") else draft
        if many and not (isinstance(draft, list | tuple) and len(draft) == len(prompts)):
            raise ValueError(f"{len(prompts)} prompts need a list of as many drafts")
        rows = self._prompts.to_revise(prompts, draft if many else [draft], self._runner.context)
        self._run(job := self._job(request, chosen, rows))
        results = self._results(job)
        return results if many else results[0]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the AR mode, with any adapters merged in, to a new folder that `transformers` loads."""
        if not (isinstance(self.tokenizer, PublishedTokenizer) and self.recipe.causal):
            raise ValueError("save_pretrained needs a model made from a published one, with objective 'ar' or 'joint'")
        require_extra()
        save_published(self.network, self.tokenizer, Path(folder).expanduser())

    def bits_per_byte(self, text: str, *, draws: int = 8, seed: int = 0) -> float:
        """Score a text: exactly for `ar` and `joint`, and otherwise by the ELBO, from `draws` noisings of each window.

        Long text is cut into windows of the context's length that are scored apart, so every byte counts once.
        """
        require_count("draws", draws)
        rows = windows(self.tokenizer.encode(text), self.tokenizer, min(self._runner.context, LONGEST_SCORED))
        if not rows:
            raise ValueError("cannot score empty text")
        return total_bits(self.network, self.recipe, batches_of(rows, self.tokenizer), draws, seed) / len(text.encode())
