"""The table of decoders by name, and the choice of one for a model and a request."""

from collections.abc import Sequence
from typing import Any

from ..decoding.base import Ability, Decoder, Traits, require_decoder
from ..decoding.branching import DraftedTree, DraftTree, PromptLookup
from ..decoding.causal import Autoregressive, Drafted, DrafterAlone, NgramDrafting, Overlapped, Speculative
from ..decoding.denoising import USUAL_BLOCK, Diffusion
from ..decoding.editing import Editing, Remasking
from ..decoding.leaping import TauLeaping
from ..decoding.refining import Refining
from ..decoding.window import SlidingWindow
from ..training.objectives import objectives_where
from .effort import EffortWarning, effort_decoder, effort_level, require_effort
from .request import Request, warn_caller
from .runners import Parts

OPEN_DRAFT = 8  # the draft length for open-ended text, where a longer draft is seldom accepted
WHOLE_DRAFT = 64  # the draft length for a drafter of whole answers
DECODERS: dict[str, tuple[Decoder, ...]] = {  # a name means the first of its decoders that a model can use
    "speculative": (Drafted(), Speculative()),
    "overlapped": (Overlapped(),),
    "tree": (DraftedTree(), DraftTree()),
    "tweedie": (TauLeaping(method="tweedie"),),
    "euler": (TauLeaping(method="euler"),),
    "diffusion": (Diffusion(), TauLeaping(), Refining(), DrafterAlone()),
    "autoregressive": (Autoregressive(),),
    "ngram": (NgramDrafting(),),
    "lookup": (PromptLookup(),),
    "remasking": (Remasking(),),
    "editing": (Editing(),),
    "refining": (Refining(),),
}
BUILT_IN_DECODERS = frozenset(DECODERS)


def register_decoder(name: str, decoder: Decoder) -> None:
    """Name a decoder. Every model that has what it `needs` then offers it, and `compare` races it."""
    if not isinstance(name, str) or name in BUILT_IN_DECODERS:
        raise ValueError(f"a decoder's name must be a string that no built-in one has, not {name!r}")
    DECODERS[name] = (require_decoder(decoder),)


def traits_of(parts: Parts) -> Traits:
    recipe = parts.recipe
    own_task = parts.task
    drafter = parts.drafter.config if parts.drafter else None
    from_pairs = bool(parts.training.get("data", {}).get("longest_answer"))
    deterministic = bool(own_task and not own_task.temperature)
    if own_task and recipe.in_place:
        block_size = own_task.max_new_tokens
    else:
        block_size = USUAL_BLOCK if recipe.full_attention else recipe.block_size
    abilities = recipe.abilities
    draft_length = block_size if deterministic or from_pairs else min(block_size, OPEN_DRAFT)
    if drafter:
        abilities |= {Ability.DRAFTER} if drafter.taps else {Ability.DRAFTER, Ability.WHOLE_DRAFTS}
        draft_length = drafter.block_size if drafter.taps else WHOLE_DRAFT
    return Traits(
        abilities=abilities,
        attention=recipe.method.attention,
        block_size=block_size,
        draft_length=draft_length,
        ngrams=parts.ngrams,
        answers=bool(own_task or from_pairs),
        deterministic=deterministic,
        allows_stale_cache=Ability.ANY_CANVAS in recipe.abilities
        and not (recipe.in_place or recipe.pretrained or recipe.self_conditioning or recipe.network),
        in_order=recipe.reveals_in_order,
    )


class Decoders:
    """Chooses among the decoders that one model can use."""

    def __init__(self, parts: Parts) -> None:
        self.recipe = recipe = parts.recipe
        self.traits = traits = traits_of(parts)
        self.task = parts.task
        self.first = "tree" if Ability.DRAFTER in traits.abilities else recipe.method.decoder
        self.default = self.first
        if self.task and recipe.method.has_both_modes and Ability.DRAFTER not in traits.abilities:
            self.default = self.task.default_decoder or ("diffusion" if traits.deterministic else self.first)

    def can_use(self, decoder: Decoder) -> bool:
        return decoder.needs <= self.traits.abilities

    @property
    def names(self) -> tuple[str, ...]:
        usable = [name for name, decoders in DECODERS.items() if any(map(self.can_use, decoders))]
        return tuple(sorted(usable, key=lambda name: name != self.first))

    def refusal(self, label: str, decoders: Sequence[Decoder]) -> ValueError:
        lacking = (" and ".join(sorted(decoder.needs - self.traits.abilities)) for decoder in decoders)
        own = self.recipe.method
        able = objectives_where(
            lambda other: other is not own and any(each.needs <= set(other.abilities) for each in decoders)
        )
        return ValueError(
            f"this model (objective={self.recipe.objective!r}) cannot use the {label} decoder, which needs "
            f"{', or else '.join(lacking)}. It has: {', '.join(self.names)}."
            + (f" One trained with {able} could." if able else "")
        )

    def fitted(self, given: Any) -> Decoder:
        """Check a decoder object against this model, and fill in the settings that it leaves open."""
        decoder = require_decoder(given).fitted_to(self.traits)
        if not self.can_use(decoder):
            raise self.refusal(type(decoder).__name__, [decoder])
        return decoder

    def named(self, name: str, effort: str | None = None, constrained: bool = False) -> Decoder:
        if name not in DECODERS:
            raise ValueError(f"decoder must be one of {', '.join(DECODERS)}, or a decoder object, not {name!r}")
        decoder = next(filter(self.can_use, DECODERS[name]), None)
        if decoder is None:
            raise self.refusal(name, DECODERS[name])
        decoder = decoder.with_settings(**decoder.usual_settings(self.traits))
        if isinstance(decoder, Refining) and self.task and self.task.effort_levels:
            effort = effort or "high"
        # Effort decides which kind "diffusion" is. But SEDD's own sampler may not keep to a constraint.
        own = name == "diffusion" and not isinstance(decoder, DrafterAlone)
        if effort and own and not (constrained and self.recipe.timed):
            decoder = effort_decoder(self.recipe, effort)
        elif effort:
            decoder = decoder.with_settings(**decoder.effort_settings(effort_level(self.recipe, effort)))
        return self.fitted(decoder)

    def left_to_right(self, given: Any, option: str) -> Any:
        """Return `given`, or else the default decoder for an option that only the AR mode supports."""
        if Ability.NEXT_TOKEN not in self.traits.abilities:
            raise ValueError(f"{option} needs an autoregressive mode, which objective={self.recipe.objective!r} lacks")
        if given is not None:
            return given
        if option == "prediction":
            return "tree" if Ability.DRAFTER in self.traits.abilities else "lookup"
        return self.first if self.named(self.first).keeps_controls else "autoregressive"

    def choose(self, given: Any, effort: str | None = None, constrained: bool = False) -> Decoder:
        """Return the decoder for a name, an object or None. An effort or a constraint makes diffusion the default."""
        require_effort(effort)
        if given is not None:
            return self.named(given, effort, constrained) if isinstance(given, str) else self.fitted(given)
        drafted = Ability.DRAFTER in self.traits.abilities  # its default keeps to constraints, and is lossless
        if effort is None and self.task and self.task.effort_levels and not drafted:
            effort = "high"
        wants_diffusion = (effort or (constrained and not drafted)) and "diffusion" in self.names
        diffusion = "refining" if self.default == "refining" else "diffusion"
        return self.named(diffusion if wants_diffusion else self.default, effort, constrained)

    def allows_grammar(self, request: Request) -> bool:
        """Return whether the request can be decoded from left to right, as a grammar needs."""
        causal = Ability.NEXT_TOKEN in self.traits.abilities
        return causal and (request.decoder is None or self.choose(request.decoder).keeps_controls)

    def for_request(self, request: Request, automaton: bool = False) -> Decoder:
        """Choose a decoder that can do all that is asked. A constraint with no `automaton` needs a grammar."""
        grammar = request.has_form and not automaton
        option = request.for_ar_mode or ("this form" if grammar else None)
        given = self.left_to_right(request.decoder, option) if option else request.decoder
        chosen = self.choose(given, request.effort, automaton)
        if request.effort and not (self.task and self.task.writes_working):
            named = given is None or isinstance(given, str)
            if chosen.lossless:
                warn_caller("effort changes nothing here: this decoder writes the AR mode's own text", EffortWarning)
            elif not (named and chosen.effort_settings(effort_level(self.recipe, request.effort))):
                warn_caller("effort changes nothing here: this decoder keeps its own settings", EffortWarning)
        if request.sliding_window and not chosen.slides:
            chosen = SlidingWindow(chosen)
        name = type(chosen).__name__
        if chosen.slides and self.traits.answers:
            raise ValueError("a task's prompt would slide out of the window; use a text model, such as 'python'")
        if option and not chosen.keeps_controls:
            raise ValueError(f"{option} needs a decoder that writes the AR mode's text, which {name} does not")
        if grammar and not chosen.keeps_constraints:
            raise ValueError(f"{name} cannot keep to a regex, a schema or tools")
        if request.prediction and not chosen.takes_predictions:
            warn_caller(f"{name} does not draft from a prediction; 'lookup', 'tree' and 'ngram' do", UserWarning)
        return chosen
