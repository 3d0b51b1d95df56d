"""The text-level object that users hold."""

import os
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, overload

import torch
from tqdm import tqdm

from ..common.devices import one_thread
from ..common.hub import require_extra
from ..decoding import Constraint, Sampler
from ..decoding.base import Decoder
from ..decoding.checks import require_count, require_flags
from ..decoding.denoising import likeliest
from ..decoding.loop import run_passes
from ..decoding.record import Row
from ..pretrained.export import save_published
from ..pretrained.tokenizer import PublishedTokenizer
from ..training.data import batches_of, total_bits, windows
from ..transformer import CompiledRunner, GraphRunner
from .decoders import Decoders, traits_of
from .forms import Frame
from .generation import Generation
from .jobs import Job, Jobs
from .options import Options
from .prompts import Prompt, Requests, as_prompts
from .runners import Parts, decoders_view, in_batches, int8_runner, runner_for

Messages = list[dict[str, str]]
Prompts = list[str] | tuple[str, ...] | list[Messages]
LONGEST_SCORED = 1024  # tokens in a window
FINISHED = object()


class Model:
    """A network with its tokenizer. Get one from `load` or `train`."""

    def __init__(self, parts: Parts, device: torch.device, compile: bool = False, int8: bool = False) -> None:
        self.network = parts.network
        self.tokenizer = parts.tokenizer
        self.recipe = recipe = parts.recipe
        self.training = parts.training
        self.drafter = parts.drafter
        self.task = parts.task
        self.device = device
        self.dtype = torch.int8 if int8 else parts.network.embedding.dtype

        self.network.full_attention = recipe.full_attention
        self.network.block_size = recipe.block_size if recipe.method.attention == "block" else None
        self._parts = parts
        self._runner = int8_runner(parts) if int8 else runner_for(self.network, compile)
        self.runner = decoders_view(self._runner, parts)  # what `decode` takes

        longest_answer = parts.training.get("data", {}).get("longest_answer", 0)
        self._requests = Requests(parts)
        self.traits = traits_of(
            recipe, parts.ngrams, parts.drafter.config if parts.drafter else None, from_pairs=bool(longest_answer)
        )
        self._decoders = Decoders(recipe, self.traits)
        self._jobs = Jobs(self._requests, self._decoders, self.runner)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.compiled or self.dtype == torch.int8:
            raise pickle.PicklingError("a compiled or int8 model cannot be pickled; call dlm.load in each worker")
        return Model, (self._parts, self.device)

    def __repr__(self) -> str:
        count = sum(weight.numel() for weight in self.network.parameters())
        origin = [f"from {self.recipe.pretrained}"] if self.recipe.pretrained else []
        origin += [f"trained on {self.training['data']['source']}"] if self.training else []
        origin += [f"with adapters of rank {self.recipe.lora}"] if self.recipe.lora else []
        origin += ["with a drafter"] if self.drafter else []
        return f"Model({self.recipe.objective}, {count / 1e6:.2f}M parameters, {', '.join(origin)})"

    @property
    def decoders(self) -> tuple[str, ...]:
        """The names of the decoders that this model can use."""
        return self._decoders.names

    @property
    def default_decoder(self) -> str:
        return self._decoders.default

    @property
    def compiled(self) -> bool:
        """True if compilation was asked for and no build has failed."""
        runner = self._runner
        return not runner.failed if isinstance(runner, CompiledRunner) else isinstance(runner, GraphRunner)

    def example_prompts(self, count: int = 5, seed: int = 0) -> list[str]:
        """Held-out prompts in the language that a task model learned."""
        if self.task is None:
            raise ValueError(
                "this model continues any text; example prompts come with a task model, such as 'programs'"
            )
        return self.task.example_prompts(count, seed)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """The ids of this prompt, as `generate` reads it, but for a last space, which that leaves to the new text."""
        return self._requests.encoded(self.task.prepare(prompt) if self.task and isinstance(prompt, str) else prompt)

    def decoder(self, name: str | Decoder | None = None, *, effort: str | None = None, **settings: Any) -> Decoder:
        """The decoder of this name (or the default one), set up for this model, with any `settings` changed."""
        return self._decoders.fitted(self._decoders.choose(name, effort).with_settings(**settings))

    def constraint(self, regex: str | None = None, schema: Any = None) -> Constraint | None:
        """Our own automaton over this model's tokens. The latest few are kept."""
        options = Options(regex=regex, schema=schema)
        return self._jobs.forms.automaton(options.regex, options.schema)

    def _passes(self, decoder: Decoder, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        """In int8, PyTorch keeps to one thread: its idle ones would spin on the cores that the next pass needs."""
        passes = run_passes(self.runner, decoder, rows, sampler)
        if self.dtype != torch.int8:
            yield from passes
            return
        while True:
            with one_thread():
                if next(passes, FINISHED) is FINISHED:
                    return
            yield

    def _run(self, decoder: Decoder, rows: list[Row], sampler: Sampler, progress: bool = True) -> None:
        batches = in_batches(rows, self.network, self.traits, decoder)
        bar = tqdm(total=len(rows), unit="prompt", delay=2) if progress and len(batches) > 1 else None
        with bar if bar is not None else nullcontext():
            for batch in batches:
                for _ in self._passes(decoder, batch, sampler):
                    pass
                if bar is not None:
                    bar.update(len(batch))

    @overload
    def generate(
        self, prompt: str | Messages = ..., max_new_tokens: int | None = ..., **options: Any
    ) -> Generation: ...
    @overload
    def generate(self, prompt: Prompts, max_new_tokens: int | None = ..., **options: Any) -> list[Generation]: ...
    def generate(
        self, prompt: Prompt | Prompts = "", max_new_tokens: int | None = None, *, progress: bool = True, **options: Any
    ) -> Generation | list[Generation]:
        """Continue a text, or answer a prompt or messages. A list of prompts goes in batches, and gives a list.

        The options are temperature, top_k, top_p, repetition_penalty, seed, stop, logprobs, decoder, effort,
        sliding_window, prediction, regex, schema, tools, tool_choice, chat, thinking, parallel_tool_calls and
        unfamiliar.
        """
        require_flags(progress=progress)
        prompts, many = as_prompts(prompt)
        job = self._jobs.start(prompts, max_new_tokens, Options.of(options))
        self._run(job.decoder, job.rows, job.sampler, progress)
        results = job.results()
        return results if many else results[0]

    def stream(self, prompt: Prompt = "", max_new_tokens: int | None = None, **options: Any) -> Iterator[str]:
        """The whole current text after each pass, with ░ for open positions. The last item is `generate`'s text."""
        job = self._jobs.start([prompt], max_new_tokens, Options.of(options))
        return (frame.settled + frame.draft for frame in self._frames(job))

    def watch(self, prompt: Prompt = "", max_new_tokens: int | None = None, **options: Any) -> Generation:
        """Answer one prompt as `generate` does, drawing each pass as it happens, in a notebook or a terminal.

        The passes of a drafter of whole answers are too quick to see. They are replayed slowly, with the clock stopped.
        """
        from ..display.live import show

        job = self._jobs.start([prompt], max_new_tokens, Options.of(options))
        show(self._frames(job, sketches=True))
        return job.replies.finished(job.rows[0])

    def _frames(self, job: Job, sketches: bool = False) -> Iterator[Frame]:
        row = job.rows[0]
        for _ in self._passes(job.decoder, job.rows, job.sampler):
            if sketches and row.sketches:
                began = time.perf_counter()
                yield from job.replies.sketch_frames(row)
                row.began += time.perf_counter() - began
            yield job.replies.frame(row)
        job.results()  # warns of an answer that was cut short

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
        if not self.recipe.full_attention or self._requests.replies:
            raise ValueError("infill needs a text model that sees both sides of a gap, such as 'python-mdlm'")
        require_count("min_new_tokens", min_new_tokens)
        require_count("max_new_tokens", max_new_tokens, smallest=min_new_tokens)
        chosen = self._jobs.choose(decoder)
        sampler = self._jobs.sampler(Options(temperature=temperature, top_p=top_p, seed=seed))
        if chosen.slides:
            raise ValueError("infill cannot use a sliding window")
        shortest = min_new_tokens if suffix and self.recipe.noise == "absorbing" else max_new_tokens
        rows = self._requests.to_fill(
            prefix, suffix, range(shortest, max_new_tokens + 1), self._runner.context, chosen.keeps_first_tokens
        )
        self._run(chosen, rows, sampler)
        best = rows[0] if len(rows) == 1 else likeliest(self.runner, rows, self.tokenizer.mask_id)
        return Generation.of(best, self.tokenizer)

    @overload
    def revise(self, prompt: str, draft: str | Sequence[int], **options: Any) -> Generation: ...
    @overload
    def revise(self, prompt: Prompts, draft: Sequence[str | Sequence[int]], **options: Any) -> list[Generation]: ...
    def revise(  # type: ignore[misc]
        self,
        prompt: str | Prompts,
        draft: Any,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        decoder: str | Decoder | None = None,
    ) -> Generation | list[Generation]:
        """Correct a draft of the answer, and fill in any ░ in it. Lists of prompts and drafts give a list."""
        chosen = self._jobs.choose(decoder or "editing")
        if not chosen.revises:
            raise ValueError("this decoder cannot start from a draft; use 'editing', 'remasking' or 'diffusion'")
        prompts, many = as_prompts(prompt)
        draft = draft.tolist() if hasattr(draft, "tolist") else draft
        if many and not (isinstance(draft, list | tuple) and len(draft) == len(prompts)):
            raise ValueError(f"{len(prompts)} prompts need a list of as many drafts")
        drafts = draft if many else [draft]
        rows = self._requests.to_revise(prompts, drafts, self._runner.context, None)
        self._run(chosen, rows, self._jobs.sampler(Options(temperature=temperature, top_p=top_p, seed=seed)))
        results = [Generation.of(row, self.tokenizer, self._jobs.spacing) for row in rows]
        return results if many else results[0]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the AR mode, with any adapters merged in, to a new folder that `transformers` loads."""
        if not (isinstance(self.tokenizer, PublishedTokenizer) and self.recipe.causal):
            raise ValueError("save_pretrained needs a model made from a published one, with objective 'ar' or 'joint'")
        require_extra()
        save_published(self.network, self.tokenizer, Path(folder).expanduser())

    def bits_per_byte(self, text: str, *, draws: int = 8, seed: int = 0) -> float:
        """Exact for `ar` and `joint`; otherwise an upper bound, estimated from `draws` noisings of each window.

        Long text is cut into windows of the context's length that are scored apart, so every byte counts once.
        """
        require_count("draws", draws)
        rows = windows(self.tokenizer.encode(text), self.tokenizer, min(self._runner.context, LONGEST_SCORED))
        if not rows:
            raise ValueError("cannot score empty text")
        return total_bits(self.network, self.recipe, batches_of(rows, self.tokenizer), draws, seed) / len(text.encode())
