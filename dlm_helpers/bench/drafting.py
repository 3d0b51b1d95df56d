"""A published chat model with its drafter, against prompt lookup and `transformers`."""

import statistics
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from ..decoding.ngrams import NgramDrafter
from ..decoding.verify import verify_greedy
from ..drafter.prompts import held_out_requests
from ..measure.intervals import Interval, ratio_interval
from ..measure.lineup import OWN_AR, Contestant, line_up
from ..measure.prompts import continuations
from ..measure.quality import repeated_share
from ..measure.race import Entry, race, speed_table
from ..model import Model
from ..model.generation import Generation
from ..model.loading import load
from ..text import stdlib_corpus
from ..training.recipes import CHAT_MODEL
from .contest import TRANSFORMERS, outside_peers
from .peers import prompt_ids

PLAIN = "cached AR"
LOOKUP = "AR + prompt lookup"
DRAFTED = "speculative, with the drafter"
NEW_TOKENS = 64
SOURCE_PROMPTS = 8
SAMPLED = 24


def asked(request: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": request}]


def held_out_prompts(model: Model) -> list[tuple[str, Any]]:
    """(kind, prompt), with the kinds taking turns. A request is a list of messages, and source code is a string."""
    by_kind: dict[str, list[Any]] = {kind: list(map(asked, each)) for kind, each in held_out_requests().items()}
    by_kind["source"] = [text for text, _ in continuations(stdlib_corpus().test, model.tokenizer, SOURCE_PROMPTS)]
    turns = zip_longest(*by_kind.values())
    return [(kind, prompt) for turn in turns for kind, prompt in zip(by_kind, turn, strict=True) if prompt]


def our_entries(model: Model) -> dict[str, Entry]:
    """A string is text to continue, even for a chat model."""

    def answer(entry: Contestant, prompt: Any, **options: Any) -> Any:
        return entry(prompt, chat=not isinstance(prompt, str), **options)

    entries = line_up(model, decoders={LOOKUP: model.decoder("ngram", draft_length=7), DRAFTED: "speculative"})
    return {PLAIN if label == OWN_AR else label: partial(answer, entry) for label, entry in entries.items()}


def tokens_per_pass(outputs: Sequence[Generation]) -> Interval:
    return ratio_interval([len(out.tokens) for out in outputs], [out.passes for out in outputs])


def fewest_lookup_passes(prompt: list[int], answer: list[int]) -> int:
    """The passes in which prompt lookup writes a greedy answer, if a draft may have any length."""
    drafter = NgramDrafter({}, longest=8)
    done = 0
    passes = 0
    while done < len(answer):
        draft = drafter.draft(prompt + answer[:done], len(answer) - done - 1)
        done = done + len(verify_greedy([draft], [answer[done:]])[0])
        passes = passes + 1
    return passes


def summary(results: dict[str, list[Generation]], kinds: Sequence[str]) -> dict[str, Any]:
    rows = speed_table(results, PLAIN)
    for label, outputs in results.items():
        groups = {kind: [out for out, its in zip(outputs, kinds, strict=True) if its == kind] for kind in kinds}
        rows[label]["by_kind"] = {kind: tokens_per_pass(group) for kind, group in ({"all": outputs} | groups).items()}
    return {"rows": rows, "repeated": statistics.fmean(repeated_share(out.tokens) for out in results[PLAIN])}


def bench_pretrained(device: str | None, count: int | None = None) -> dict[str, Any]:
    """Greedy against everyone, and sampled against our own rivals, since greedy text that loops is easy to draft."""
    model = load(CHAT_MODEL, device, dtype="float32")
    kinds, prompts = zip(*held_out_prompts(model)[:count], strict=True)
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "temperature": 0.0}
    ours = our_entries(model)
    peers, record = outside_peers(model)
    greedy = race(ours | peers, prompts, warm_up=1, **options)
    sampled = race(ours, prompts[:SAMPLED], warm_up=0, max_new_tokens=NEW_TOKENS, temperature=0.7)
    report = {"model": CHAT_MODEL, "prompts": len(prompts), "max_new_tokens": NEW_TOKENS, **record}
    report |= {"greedy": summary(greedy, kinds), "sampled": summary(sampled, kinds[:SAMPLED])}
    for label, outputs in greedy.items():
        pairs = zip(outputs, greedy[TRANSFORMERS], strict=True)
        report["greedy"]["rows"][label]["identical"] = sum(out.tokens == theirs.tokens for out, theirs in pairs)
    answers = [out.tokens for out in greedy[PLAIN]]
    passes = [
        fewest_lookup_passes(prompt_ids(model, each), answer) for each, answer in zip(prompts, answers, strict=True)
    ]
    return report | {"lookup_ceiling": sum(map(len, answers)) / sum(passes)}
