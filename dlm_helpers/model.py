"""The text-level object that users hold."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import torch

from .abilities import Abilities, Causal
from .decoding import Constraint, Sampler, SlidingWindow
from .decoding.gaps import likeliest
from .decoding.loop import Decoder, constrain, longest_text, require_count, run_passes
from .decoding.ngrams import NgramTable
from .decoding.record import Row
from .devices import one_thread, processor_name
from .diffusion import ScoreModel, ScoreNoise
from .efforts import BY_TASK, EffortWarning, require_effort, usual_threshold
from .generation import Generation, draft_text
from .pretrained.drafter import Drafter
from .pretrained.drafting import WithDrafter
from .pretrained.export import save_published
from .pretrained.hub import require_extra
from .pretrained.tokenizer import PublishedTokenizer
from .prompting import Prompt, Requests, is_conversation, warn_caller
from .tasks import task
from .text import Tokenizer
from .training.data import batches_of, windows
from .training.grids import GridDenoiser
from .training.recipes import Recipe
from .training.scoring import total_bits
from .transformer import CompiledRunner, GraphRunner, Runner, Transformer
from .transformer.packed import gains_from_packing, packed_copy
from .transformer.shifted import Shifted

Messages = list[dict[str, str]]
Prompts = list[str] | tuple[str, ...] | list[Messages]
LONGEST_SCORED = 1024  # tokens in a window
FINISHED = object()


@dataclass(frozen=True)
class Parts:
    """What a model is made of, wherever it came from."""

    network: Any  # the backbone, or a published encoder that is called like it
    tokenizer: Tokenizer
    recipe: Recipe
    training: dict[str, Any]
    ngrams: NgramTable = field(default_factory=dict)
    drafter: Drafter | None = None


def runner_for(network: Transformer, compile: bool, block_size: int | None = None) -> Runner:
    """The runner that suits the network's device."""
    device = network.embedding.device
    if compile and not isinstance(network, Transformer):
        raise ValueError("compile=True is for our own backbone, and this encoder is run by transformers")
    if not compile and isinstance(network, Transformer) and gains_from_packing(network):
        # On Intel's processors the BLAS multiplies by one vector faster than oneDNN does; on AMD's it is slower.
        return Runner(packed_copy(network), block_size, network if "Intel" in processor_name() else None)
    tuned = GraphRunner if device.type == "cuda" else CompiledRunner
    return (tuned if compile else Runner)(network.pack() if device.type == "cpu" else network, block_size)


def int8_runner(parts: Parts, block_size: int | None) -> Runner:
    network = parts.network
    if not isinstance(network, Transformer) or network.config.timed or network.config.learned_positions:
        raise ValueError("dtype='int8' is for Llama-shaped models: not an encoder, SEDD, or one with learned positions")
    require_extra("onnxruntime", "dtype='int8' needs")
    from .int8.runner import Int8Runner

    if parts.drafter:  # it reads the states of the whole prompt, so no opening is skipped
        return Int8Runner(network, taps=parts.drafter.config.taps)
    return Int8Runner(network, block_size, parts.tokenizer.opening if parts.recipe.causal else ())


def decoders_view(runner: Runner, recipe: Recipe, tokenizer: Tokenizer) -> Any:
    """The network with the protocol that its objective's decoders know."""
    if recipe.objective == "sedd":
        noise = ScoreNoise(recipe.noise, tokenizer.end_id + 1, tokenizer.mask_id)
        return ScoreModel(runner.denoise, noise, runner.context)
    if recipe.task and recipe.in_place:
        return GridDenoiser(runner.denoise, task(recipe.task).cells, tokenizer, runner.context)
    return Shifted(runner) if recipe.shifted else runner


class Model:
    """A network with its tokenizer. Get one from `load` or `train`."""

    def __init__(self, parts: Parts, device: torch.device, compile: bool = False, int8: bool = False) -> None:
        self.tokenizer, self.recipe, self.training = parts.tokenizer, parts.recipe, parts.training
        self.network, self.drafter = parts.network, parts.drafter
        self.device, self.dtype = device, torch.int8 if int8 else parts.network.embedding.dtype
        self.task = task(self.recipe.task) if self.recipe.task else None
        aligned = self.recipe.block_size if self.recipe.objective == "block" else None
        self._runner = int8_runner(parts, aligned) if int8 else runner_for(self.network, compile, aligned)
        self._view = decoders_view(self._runner, self.recipe, self.tokenizer)
        if parts.drafter:
            self._view = WithDrafter(self._runner, self.network, parts.drafter)
        longest_answer = parts.training.get("data", {}).get("longest_answer", 0)
        self._requests = Requests(self.tokenizer, self.task, self.recipe.in_place, longest_answer)
        drafter_block = parts.drafter.config.block_size if parts.drafter else 0
        self._abilities = Abilities(self.recipe, parts.ngrams, drafter_block, from_pairs=bool(longest_answer))

    def __repr__(self) -> str:
        count = sum(weight.numel() for weight in self.network.parameters())
        origin = [f"from {self.recipe.pretrained}"] * bool(self.recipe.pretrained)
        origin += [f"trained on {self.training['data']['source']}"] if self.training else []
        origin += [f"with adapters of rank {self.recipe.lora}"] if self.recipe.lora else []
        origin += ["with a drafter"] * bool(self.drafter)
        return f"Model({self.recipe.objective}, {count / 1e6:.2f}M parameters, {', '.join(origin)})"

    @property
    def decoders(self) -> tuple[str, ...]:
        """The names of the decoders that this model can use."""
        return self._abilities.names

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
        """The ids that `generate` reads for this prompt."""
        return self._requests.encoded(self.task.prepare(prompt) if self.task and isinstance(prompt, str) else prompt)

    def decoder(self, name: str | None = None, *, effort: str | None = None, **settings: Any) -> Decoder:
        """The decoder of this name (or the default one), set up for this model, with any `settings` changed."""
        require_effort(effort)
        if name is None and effort is None and self.recipe.task in BY_TASK:
            effort = "high"
        return self._abilities.named(name, effort, **settings)

    def constraint(self, regex: str | None = None, schema: Mapping[str, Any] | None = None) -> Constraint | None:
        """The automaton over this model's tokens that `generate` uses. The latest few are kept."""
        return self._requests.constraint(regex, schema)

    def _choose(
        self, decoder: str | Decoder | None, effort: str | None, sliding_window: bool = False, constrained: bool = False
    ) -> Decoder:
        require_effort(effort)
        if constrained and decoder is None and self._abilities.default in ("speculative", "tweedie"):
            decoder = "diffusion"
        if (
            constrained
            and effort
            and decoder == "diffusion"
            and (self.recipe.objective, self.recipe.noise) == ("sedd", "absorbing")
        ):
            return self.decoder(
                decoder, threshold=usual_threshold(effort)
            )  # its usual levels count steps of tau-leaping
        named = decoder is None or isinstance(decoder, str)
        chosen = self.decoder(decoder, effort=effort) if named else self._abilities.adapted(decoder)  # type: ignore[arg-type]
        if effort and not (self.task and self.task.writes_working):
            if isinstance(chosen, Causal):
                warn_caller("effort changes nothing here: this decoder writes the AR mode's own text", EffortWarning)
            elif not named or decoder == "remasking":
                warn_caller("effort changes nothing here: this decoder keeps its own settings", EffortWarning)
        if not isinstance(sliding_window, bool):
            raise ValueError(f"sliding_window must be True or False, not {sliding_window!r}; see dlm.SlidingWindow")
        chosen = SlidingWindow(chosen) if sliding_window and not isinstance(chosen, SlidingWindow) else chosen
        if isinstance(chosen, SlidingWindow) and self._requests.replies:
            raise ValueError("a task's prompt would slide out of the window; use a text model, such as 'python'")
        return chosen

    def _passes(self, decoder: Decoder, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        """In int8, PyTorch keeps to one thread: its idle ones would spin on the cores that the next pass needs."""
        passes = run_passes(self._view, decoder, rows, sampler)
        while True:
            with one_thread() if self.dtype == torch.int8 else nullcontext():
                if next(passes, FINISHED) is FINISHED:
                    return
            yield

    def _run(self, decoder: Decoder, rows: list[Row], sampler: Sampler) -> list[Generation]:
        for _ in self._passes(decoder, rows, sampler):
            pass
        return [Generation.of(row, self.tokenizer, self.task.spacing if self.task else ()) for row in rows]

    @overload
    def generate(
        self, prompt: str | Messages = ..., max_new_tokens: int | None = ..., **options: Any
    ) -> Generation: ...
    @overload
    def generate(self, prompt: Prompts, max_new_tokens: int | None = ..., **options: Any) -> list[Generation]: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: Prompt | Prompts = "",
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        decoder: str | Decoder | None = None,
        effort: str | None = None,
        sliding_window: bool = False,
        regex: str | None = None,
        schema: Mapping[str, Any] | None = None,
        chat: bool | None = None,
    ) -> Generation | list[Generation]:
        """Continue a text, or answer a prompt or messages. A list of prompts is one batch, and gives a list."""
        constraint = self._requests.constraint(regex, schema)
        chosen = self._choose(decoder, effort, sliding_window, constrained=constraint is not None)
        sampler = Sampler(temperature, top_p, seed, self.tokenizer.mask_id)
        many = isinstance(prompt, list | tuple) and not is_conversation(prompt)
        prompts = prompt if many else [prompt]
        rows = self._requests.to_answer(prompts, max_new_tokens, longest_text(self._view, chosen), effort, chat)
        results = self._run(chosen, constrain(rows, chosen, constraint), sampler)
        return results if many else results[0]

    def stream(
        self,
        prompt: Prompt = "",
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        decoder: str | Decoder | None = None,
        effort: str | None = None,
        sliding_window: bool = False,
        regex: str | None = None,
        schema: Mapping[str, Any] | None = None,
        chat: bool | None = None,
    ) -> Iterator[str]:
        """The whole current text after each pass, with ░ for open positions. The last item is `generate`'s text."""
        constraint = self._requests.constraint(regex, schema)
        chosen = self._choose(decoder, effort, sliding_window, constrained=constraint is not None)
        sampler = Sampler(temperature, top_p, seed, self.tokenizer.mask_id)
        (row,) = self._requests.to_answer([prompt], max_new_tokens, longest_text(self._view, chosen), effort, chat)
        passes = self._passes(chosen, constrain([row], chosen, constraint), sampler)
        return (draft_text([*row.tokens, *row.drafts[-1].pending], self.tokenizer, before=row.prompt) for _ in passes)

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
        if self.recipe.objective not in ("mdlm", "sedd") or self._requests.replies:
            raise ValueError("infill needs a text model that sees both sides of a gap, such as 'python-mdlm'")
        require_count("min_new_tokens", min_new_tokens)
        require_count("max_new_tokens", max_new_tokens, smallest=min_new_tokens)
        chosen, sampler = self._choose(decoder, None), Sampler(temperature, top_p, seed, self.tokenizer.mask_id)
        if isinstance(chosen, SlidingWindow):
            raise ValueError("infill cannot use a sliding window")
        shortest = min_new_tokens if suffix and self.recipe.noise == "absorbing" else max_new_tokens
        rows = self._requests.to_fill(prefix, suffix, range(shortest, max_new_tokens + 1), self._runner.context)
        results = self._run(chosen, rows, sampler)
        if len(rows) == 1:
            return results[0]
        return Generation.of(likeliest(self._view, rows, self.tokenizer.mask_id), self.tokenizer)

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
        chosen = self._choose(decoder or "editing", None)
        if isinstance(chosen, Causal | SlidingWindow):
            raise ValueError("this decoder cannot start from a draft; use 'editing', 'remasking' or 'diffusion'")
        many = isinstance(prompt, list | tuple)
        if many and not (isinstance(draft, list | tuple) and len(draft) == len(prompt)):
            raise ValueError(f"{len(prompt)} prompts need a list of as many drafts")
        prompts, drafts = (prompt, draft) if isinstance(prompt, list | tuple) else ([prompt], [draft])
        rows = self._requests.to_revise(prompts, drafts, self._runner.context, None)
        results = self._run(chosen, rows, Sampler(temperature, top_p, seed, self.tokenizer.mask_id))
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
