"""The contestants of a race: their labels, and how each is tuned first."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..decoding.base import Ability, Decoder, Settings
from ..decoding.branching import NgramTree
from ..model.generation import Generation
from ..model.model import Model
from .race import Entry, race, tokens_per_second

TWIN = "AR twin"
NGRAM = "AR twin + n-gram drafts"
OWN_AR = "its own AR mode"
OWN_NGRAM = "its own AR mode + n-gram drafts"
OWN_NGRAM_TREE = "its own AR mode + n-grams in a tree"
DIFFUSION = "diffusion alone"
SPECULATIVE = "speculative"
OVERLAPPED = "speculative, overlapped"
LABELS = {"autoregressive": OWN_AR, "ngram": OWN_NGRAM, "diffusion": DIFFUSION, "overlapped": OVERLAPPED}
LABELS |= {"tree": "speculative, in a tree", "lookup": "its own AR mode + prompt lookup"}

Chosen = Sequence[str | Decoder] | Mapping[str, str | Decoder]  # names or objects, perhaps by label
Quality = Callable[[list[Generation]], float]  # of the answers to the tuning prompts; higher is better


@dataclass(frozen=True)
class Contestant:
    """Pairs a model with a decoder, as an entry for `race`."""

    model: Model
    decoder: Decoder
    name: str | None = None  # if it was asked for by name. Only then may it be tuned

    @classmethod
    def of(cls, model: Model, decoder: str | Decoder) -> "Contestant":
        if isinstance(decoder, str):
            return cls(model, model.decoder(None if decoder == model.default_decoder else decoder), decoder)
        return cls(model, model.decoder(decoder))

    @property
    def is_rival(self) -> bool:
        """Return whether it decodes without diffusion."""
        return self.decoder.needs == {Ability.NEXT_TOKEN}

    @property
    def is_drafter_alone(self) -> bool:
        return self.decoder.needs == {Ability.WHOLE_DRAFTS}

    def with_settings(self, **settings: Any) -> "Contestant":
        return replace(self, decoder=self.model.decoder(self.decoder, **settings))

    def __call__(self, prompt: Any, **options: Any) -> Any:
        return self.model.generate(prompt, decoder=self.decoder, **options)


def by_label(decoders: Chosen) -> dict[str, str | Decoder]:
    if isinstance(decoders, Mapping):
        return dict(decoders)
    if isinstance(decoders, str) or not isinstance(decoders, Sequence):
        raise ValueError(f"decoders must be a list of names and decoder objects, not {decoders!r}")
    labelled = {}
    for decoder in decoders:
        label = LABELS.get(decoder, decoder) if isinstance(decoder, str) else type(decoder).__name__
        numbered = (label if count == 1 else f"{label} {count}" for count in itertools.count(1))
        labelled[next(each for each in numbered if each not in labelled)] = decoder
    return labelled


def ngram_tree(model: Model) -> Contestant:
    """Return the baseline for a drafter: the same tree of drafts, filled from n-grams."""
    return Contestant(model, model.decoder(NgramTree()), "n-grams in a tree")


def line_up(model: Model, twin: Model | None = None, decoders: Chosen | None = None) -> dict[str, Contestant]:
    """Return the baseline, and then the model's `decoders` or all that it has. With a twin, "ngram" is the twin's."""
    if twin is None and not model.recipe.causal:
        raise ValueError("this model has no AR mode to compare with; give its twin, which dlm.train_twins trains")
    if twin is not None and not twin.recipe.causal:
        raise ValueError(f"a twin must be autoregressive, and this one has objective={twin.recipe.objective!r}")
    baseline, drafting = (TWIN, NGRAM) if twin else (OWN_AR, OWN_NGRAM)
    entries = {baseline: Contestant.of(twin or model, "autoregressive")}
    if decoders is None:
        entries[drafting] = Contestant.of(twin or model, "ngram")
        entries |= {OWN_NGRAM_TREE: ngram_tree(model)} if model.drafter else {}
    for label, decoder in by_label(model.decoders if decoders is None else decoders).items():
        if decoders is not None and decoder == "ngram":
            entries[drafting if label == OWN_NGRAM else label] = Contestant.of(twin or model, decoder)
        elif label not in entries:
            entries[label] = Contestant.of(model, decoder)
    return entries


def warm_up_for(model: Model, prompts: int, otherwise: int = 2) -> int:
    """Return how many prompts to warm up on: all of them under CUDA graphs, which are captured for each shape."""
    return prompts if model.compiled and model.device.type == "cuda" else otherwise


def fastest(
    grid: Sequence[Settings],
    entry_for: Callable[..., Entry],
    prompts: Sequence[Any],
    warm_up: int,
    options: Settings,
    quality: Quality | None = None,
) -> Settings:
    """Return the fastest settings of a grid, among those within a hundredth of the best `quality` if that is given."""
    entries = {str(index): entry_for(**settings) for index, settings in enumerate(grid)}
    results = race(entries, prompts, warm_up=warm_up, **options)
    if quality:
        scores = {name: quality(outputs) for name, outputs in results.items()}
        best = max(scores.values())
        results = {name: outputs for name, outputs in results.items() if scores[name] >= best - 0.01 * abs(best)}
    return grid[int(max(results, key=lambda name: tokens_per_second(results[name])))]


def tuned_settings(entry: Contestant, prompts: Sequence[Any], options: Settings, quality: Quality | None) -> Settings:
    """Return the best settings of the decoder's grid. A lossy decoder is tuned only if there is a `quality`."""
    decoder = entry.decoder
    grid = decoder.tuning_grid(entry.model.traits, sampled=bool(options.get("temperature")))
    if not (entry.name and grid and prompts and (decoder.lossless or quality)):
        return {}
    warm_up = warm_up_for(entry.model, len(prompts), otherwise=1)
    return fastest(grid, entry.with_settings, prompts, warm_up, options, None if decoder.lossless else quality)
