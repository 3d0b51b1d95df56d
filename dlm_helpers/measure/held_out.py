"""The test split of a user's data, as cases to answer and as text to score."""

import bz2
import lzma
import math
import random
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ..model import Model
from ..records.rows import Pair
from ..records.splits import SplitData, prompt_key
from ..tasks.base import SPLITS
from ..training.data import Rows, batches_of, seeded_generator, windows
from ..training.pairs import answer_batch
from .intervals import Interval, ratio_interval

T = TypeVar("T")
Turns = tuple[tuple[str, str], ...]
MOST_PAIRS = 1000
MOST_PIECES = 64
PRIMING_PIECES = 360  # with the test text, they fit one block of bzip2
PIECE = 2048  # characters
NEW_TOKENS = 96


def offer(sample: list[T], item: T, seen: int, size: int, rng: random.Random) -> bool:
    """Offer an item to a reservoir sample of `size` from the `seen` items so far, and return whether it is taken."""
    if len(sample) < size:
        sample.append(item)
    elif (at := rng.randrange(seen)) < size:
        sample[at] = item
    else:
        return False
    return True


@dataclass(frozen=True)
class HeldOut:
    """Holds a random sample of the test split, and what its baselines need from the training split."""

    pairs: list[Pair]  # a random sample of the test split, with each prompt once; empty for plain text
    texts: list[str]  # a random sample of pieces of the test text; empty for pairs
    commonest_answer: str = ""  # in a sample of the training split
    repeats: int = 0  # how many test pairs repeat a prompt, and so add a reference and not a case
    validation: "HeldOut | None" = None  # a sample of the validation split, to tune on
    references: dict[Turns, list[str]] = field(default_factory=dict)  # every answer that a held-out prompt has
    answers_are_labels: bool = False  # whether training has only a few different ones
    trained_on: int = 0  # how many test cases were left out, because a model was trained on them
    primer: str = ""  # a sample of the training text

    @classmethod
    def of(cls, data: SplitData, seed: int, count: int = 0, trained: Container[int] = ()) -> "HeldOut":
        """Sample text, or up to max(`count`, `MOST_PAIRS`) pairs. Cases with a key in `trained` are left out."""
        rng = random.Random(seed)
        size = max(count, MOST_PAIRS) if data.pairs else MOST_PIECES
        seen = Counter[str]()
        repeats = Counter[str]()
        asked: set[tuple[str, int]] = set()
        samples: dict[str, list[Any]] = {split: [] for split in SPLITS}
        references: dict[Turns, list[str]] = {}
        for split, item in data:
            if split != "train" and prompt_key(item) in trained:
                seen[f"trained {split}"] += 1
                continue
            parts: list[Any] = [item]
            if not isinstance(item, Pair):
                parts = [item[0][at : at + PIECE] for at in range(0, len(item[0]), PIECE)]
            elif split != "train":
                if (key := (split, hash(item.turns))) in asked:
                    repeats[split] += 1
                    if item.turns in references and item.answer not in references[item.turns]:
                        references[item.turns].append(item.answer)
                    continue
                asked.add(key)
            for part in parts:
                seen[split] += 1
                limit = PRIMING_PIECES if split == "train" and not data.pairs else size
                if offer(samples[split], part, seen[split], limit, rng) and data.pairs and split != "train":
                    references[part.turns] = [part.answer]
        if seen["trained test"] and not samples["test"]:
            raise ValueError(f"the model was trained on all the test cases of {data.data.name}; give others as test=")
        data.require("test", len(test := samples["test"]))
        rng.shuffle(test)
        if not data.pairs:
            validation = cls([], samples["validation"])
            return cls(
                [], test, validation=validation, trained_on=seen["trained test"], primer="".join(samples["train"])
            )
        answers = Counter(pair.answer for pair in samples["train"])
        commonest = max(answers, key=answers.__getitem__, default="")
        are_labels = len(answers) <= answers.total() / 5
        validation = cls(samples["validation"], [])
        return cls(test, [], commonest, repeats["test"], validation, references, are_labels, seen["trained test"])

    def text_prompts(self, model: Model, count: int) -> list[str]:
        """Return the openings of windows of the text. A short text gives fewer than `count`."""
        tokenizer = model.tokenizer
        length = min(56, model.runner.context // 3)
        encoded = map(tokenizer.encode, self.texts)
        openings = [ids[at : at + length] for ids in encoded for at in range(0, len(ids), length)]
        return [tokenizer.decode(ids) for ids in random.Random(0).sample(openings, min(count, len(openings)))]

    def compressed_bits_per_byte(self) -> float:
        """Return the test text's bits per byte under the better of bzip2 and LZMA, primed with training text."""
        primer, raw = self.primer.encode(), "".join(self.texts).encode()
        added = (len(compress(primer + raw)) - len(compress(primer)) for compress in (bz2.compress, lzma.compress))
        return 8 * min(added) / len(raw)


def pair_row(model: Model, pair: Pair) -> tuple[list[int], list[int]]:
    if model.tokenizer.chats:
        return model.tokenizer.encode_pair(pair.messages)
    return model.encode_prompt(pair.prompt), model.tokenizer.encode_answer(pair.messages)


def text_rows(model: Model, texts: list[str]) -> Rows:
    context = min(model.runner.context, 1024)
    return [row for text in texts for row in windows(model.tokenizer.encode(text), model.tokenizer, context)]


@torch.no_grad()
def held_out_bits(model: Model, rows: Rows, as_diffusion: bool, draws: int) -> Interval:
    """Return the bits for each scored byte, which are exact in the AR mode and otherwise an upper bound."""
    recipe = model.recipe
    tokenizer = model.tokenizer
    generator = seeded_generator("held out")
    method = recipe.method
    nats = recipe.with_settings(method.diffusion_bound if as_diffusion and method.diffusion_bound else method.bound)
    batches = batches_of(rows, tokenizer)
    if budget := not recipe.causal and model.training.get("data", {}).get("longest_answer"):
        batches = [answer_batch([row], recipe, tokenizer, budget) for row in rows]
    each = torch.cat([nats(model.network, b.to(model.device), generator, draws=draws) for b in batches])
    bits, low, high = ratio_interval(
        (each / math.log(2)).tolist(), [tokenizer.count_bytes(scored) for _, scored in rows]
    )
    return bits, max(low, 0.0), high
