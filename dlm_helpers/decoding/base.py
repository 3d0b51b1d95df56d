"""What every decoder is: a generator of passes, which says itself what it needs of a model and what it offers."""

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
    """What a model can do for a decoder."""

    NEXT_TOKEN = "an autoregressive mode"
    MASKS = "a denoiser of masks"
    ANY_CANVAS = "full attention with no time input"
    SCORES = "SEDD's scores"
    EDITS = "training with wrong_tokens above 0"
    DRAFTER = "a drafter from dlm.train_drafter"
    WHOLE_DRAFTS = "a drafter of whole answers"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a decoder may know of a trained model, to suit its settings to it."""

    abilities: frozenset[Ability]
    attention: str  # over finished text: "causal", "block" or "full"
    block_size: int  # of the noisy blocks that it was trained on
    draft_length: int  # the longest that is likely to pay
    ngrams: NgramTable  # counted from its training text
    answers: bool  # whether it answers prompts, and does not continue text
    settled: bool  # whether a prompt decides nearly every token of its answer
    allows_stale_cache: bool
    in_order: bool = False  # whether it should reveal a block from the left


class Effort(NamedTuple):
    """One level of the effort dial."""

    threshold: float  # the confidence that reveals a mask
    reviews: int | None  # the passes that only edit; None turns editing off
    steps: int  # of a sampler that works to a schedule


class Decoder:
    """Subclass it as a frozen dataclass, whose fields are its settings, and write `passes`."""

    needs: ClassVar[frozenset[Ability]] = frozenset()
    lossless: ClassVar[bool] = False  # whether its text is the AR mode's own
    revises: ClassVar[bool] = True  # whether it can start from a draft
    keeps_constraints: ClassVar[bool] = False
    keeps_first_tokens: ClassVar[bool] = False  # whether it heeds `Row.first_tokens`, as `feed` and the readers do
    keeps_controls: ClassVar[bool] = False  # whether it heeds a row's grammar, penalty and logprobs, as `feed` does
    takes_predictions: ClassVar[bool] = False  # whether it drafts from `Row.prediction`
    slides: ClassVar[bool] = False  # whether its text may be longer than the context

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        """Advance the rows until all are finished, and yield after every pass of the network."""
        raise NotImplementedError

    def usual_settings(self, traits: Traits) -> Settings:
        """Those that a model gives it when it is asked for by name."""
        return {}

    def effort_settings(self, effort: Effort) -> Settings:
        """Empty if effort changes nothing."""
        return {}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        """The settings to try on validation prompts, before a race."""
        return []

    def fitted_to(self, traits: Traits) -> "Decoder":
        """With whatever it leaves to the model filled in."""
        return self

    def with_settings(self, **settings: Any) -> Self:
        if unknown := settings.keys() - vars(self).keys():
            known = ", ".join(vars(self)) or "none"
            raise ValueError(f"{type(self).__name__} has no setting {min(unknown)!r}; it has: {known}")
        return replace(self, **settings) if settings else self  # type: ignore[type-var]


class Lossless(Decoder):
    """The AR mode has the last word on every token."""

    needs = frozenset({Ability.NEXT_TOKEN})
    lossless = True
    keeps_constraints = True
    keeps_controls = True
    keeps_first_tokens = True
    revises = False


class Borrowed(Decoder):
    """Any other object that has `passes`."""

    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder
        vars(self).update({offer: getattr(decoder, offer, False) for offer in ("keeps_constraints", "slides")})

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        yield from self.decoder.passes(model, rows, sampler)


def as_decoder(decoder: Any) -> Decoder:
    if isinstance(decoder, type) or not hasattr(decoder, "passes"):
        raise ValueError(f"decoder must be a name or a decoder object, such as dlm.Diffusion(), not {decoder!r}")
    return decoder if isinstance(decoder, Decoder) else Borrowed(decoder)
