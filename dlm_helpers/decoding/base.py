"""The base class of decoders. A decoder is a generator of passes, which declares what it needs and supports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple, Self

from .ngrams import NgramTable
from .record import Row
from .sampling import Sampler

LONGEST_BLOCK = 4096  # tokens in a draft or a noisy block
Settings = dict[str, Any]


class Ability(StrEnum):
    """Names something that a decoder may need of a model."""

    NEXT_TOKEN = "an autoregressive mode"
    MASKS = "a denoiser of masks"
    ANY_CANVAS = "full attention with no time input"
    SCORES = "SEDD's scores"
    EDITS = "training with wrong_tokens above 0"
    REFINES = "training with uniform noise"
    DRAFTER = "a drafter from dlm.train_drafter"
    WHOLE_DRAFTS = "a drafter of whole answers"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Describes a trained model, so that a decoder can choose settings that suit it."""

    abilities: frozenset[Ability]
    attention: str  # over finished text: "causal", "block" or "full"
    block_size: int  # of the noisy blocks that it was trained on
    draft_length: int  # the longest draft that is likely to save time
    ngrams: NgramTable  # counted from its training text
    answers: bool  # whether it answers prompts, rather than continuing text
    deterministic: bool  # whether a prompt decides nearly every token of its answer
    allows_stale_cache: bool  # whether `Diffusion.approximate_cache` may be used
    in_order: bool = False  # whether it should reveal a block from the left


class Effort(NamedTuple):
    """Holds the settings of one level of reasoning effort."""

    threshold: float  # the confidence that reveals a mask
    reviews: int | None  # the passes that only edit; None turns editing off
    steps: int  # the passes of SEDD's sampler, or the most in one try at refining
    restarts: int = 0  # the further tries at refining


class Decoder:
    """Turns a model's logits into text. Subclass it as a frozen dataclass of settings, and write `passes`."""

    needs: ClassVar[frozenset[Ability]] = frozenset()
    lossless: ClassVar[bool] = False  # whether its text is the AR mode's own
    revises: ClassVar[bool] = True  # whether it can start from a draft
    keeps_constraints: ClassVar[bool] = False
    keeps_first_tokens: ClassVar[bool] = False  # whether it heals tokens by `Row.first_tokens`, as `feed` does
    keeps_controls: ClassVar[bool] = False  # whether it applies a row's grammar, penalty and logprobs, as `feed` does
    takes_predictions: ClassVar[bool] = False  # whether it drafts from `Row.prediction`
    slides: ClassVar[bool] = False  # whether its text may be longer than the context

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        """Advance the rows until all are finished, and yield after every pass of the network."""
        raise NotImplementedError

    def usual_settings(self, traits: Traits) -> Settings:
        """Return the default settings for this model, which apply when the decoder is chosen by name."""
        return {}

    def effort_settings(self, effort: Effort) -> Settings:
        """Return the settings for a level of effort, or none if effort changes nothing."""
        return {}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        """Return the settings to try on validation prompts before a race."""
        return []

    def fitted_to(self, traits: Traits) -> "Decoder":
        """Return the decoder with every setting that it leaves to the model filled in."""
        return self

    def with_settings(self, **settings: Any) -> Self:
        if unknown := settings.keys() - vars(self).keys():
            known = ", ".join(vars(self)) or "none"
            raise ValueError(f"{type(self).__name__} has no setting {min(unknown)!r}; it has: {known}")
        return replace(self, **settings) if settings else self  # type: ignore[type-var]


class Lossless(Decoder):
    """Verifies every token with the autoregressive (AR) mode, and so writes that mode's own text."""

    needs = frozenset({Ability.NEXT_TOKEN})
    lossless = True
    keeps_constraints = True
    keeps_controls = True
    keeps_first_tokens = True
    revises = False


def require_decoder(decoder: object) -> Decoder:
    if not isinstance(decoder, Decoder):
        raise ValueError(f"decoder must be a name or a decoder object, whose class extends Decoder, not {decoder!r}")
    return decoder
