"""The test split of a user's data, as cases to answer and as text to score."""

import bz2
import lzma
import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from ..diffusion.joint import joint_bound
from ..model import Model
from ..records.columns import Pair
from ..records.splits import SplitData
from ..training.data import Rows, batches_of, generator_for, windows
from ..training.pairs import answer_batch
from ..training.scoring import row_nats
from .intervals import Interval, ratio_interval

T = TypeVar("T")
MOST_PAIRS, MOST_PIECES, PIECE = 1000, 64, 2048  # a piece of text is in characters
NEW_TOKENS, DRAWS = 96, 4


def offer(sample: list[T], item: T, seen: int, size: int, rng: random.Random) -> None:
    """Reservoir sampling: `sample` stays a uniform draw of `size` from the `seen` items so far."""
    if len(sample) < size:
        sample.append(item)
    elif (at := rng.randrange(seen)) < size:
        sample[at] = item


@dataclass(frozen=True)
class HeldOut:
    pairs: list[Pair]  # a random sample of the test split,
    texts: list[str]  # which has one of these two kinds
    commonest_answer: str = ""  # in a sample of the training split
    repeats: int = 0  # of a test prompt, which would narrow the intervals falsely
    validation: "HeldOut | None" = None  # the same sample of that split, to tune on

    @classmethod
    def of(cls, data: SplitData, seed: int) -> "HeldOut":
        rng, seen, asked = random.Random(seed), Counter[str](), Counter[int]()
        samples: dict[str, list[Any]] = {"train": [], "validation": [], "test": []}
        for split, item in data:
            if split == "test" and isinstance(item, Pair):
                asked[key := hash(item.turns)] += 1
                if asked[key] > 1:
                    continue
            parts = (
                [item] if isinstance(item, Pair) else [item[0][at : at + PIECE] for at in range(0, len(item[0]), PIECE)]
            )
            for part in parts:
                seen[split] += 1
                offer(samples[split], part, seen[split], MOST_PAIRS if data.pairs else MOST_PIECES, rng)
        data.require("test", len(test := samples["test"]))
        rng.shuffle(test)
        if not data.pairs:
            return cls([], test, validation=cls([], samples["validation"]))
        answers = Counter(pair.answer for pair in samples["train"])
        commonest = max(answers, key=answers.__getitem__, default="")
        return cls(test, [], commonest, asked.total() - len(asked), cls(samples["validation"], []))

    def text_prompts(self, model: Model, count: int) -> list[str]:
        """The openings of windows of the text. A short text gives fewer than `count`."""
        tokenizer, length = model.tokenizer, min(56, model.network.config.context // 3)
        encoded = map(tokenizer.encode, self.texts)
        openings = [ids[at : at + length] for ids in encoded for at in range(0, len(ids), length)]
        return [tokenizer.decode(ids) for ids in random.Random(0).sample(openings, min(count, len(openings)))]

    def compressed_bits_per_byte(self) -> float:
        """The better of two general compressors, which have seen no training text."""
        raw = "".join(self.texts).encode()
        return 8 * min(len(compress(raw)) for compress in (bz2.compress, lzma.compress)) / len(raw)


def pair_row(model: Model, pair: Pair) -> tuple[list[int], list[int]]:
    return model.encode_prompt(pair.prompt), [*model.tokenizer.encode(pair.answer), model.tokenizer.end_id]


def text_rows(model: Model, texts: list[str]) -> Rows:
    context = min(model.network.config.context, 1024)
    return [row for text in texts for row in windows(model.tokenizer.encode(text), model.tokenizer, context)]


@torch.no_grad()
def held_out_bits(model: Model, rows: Rows, as_diffusion: bool) -> Interval:
    """Bits for each scored byte: exact in the AR mode, and otherwise a bound."""
    recipe, tokenizer, generator = model.recipe, model.tokenizer, generator_for("held out")
    nats = partial(row_nats, recipe=recipe)
    if as_diffusion and recipe.objective == "joint":
        nats = partial(joint_bound, block_size=recipe.block_size, shifted=recipe.shifted)
    batches = batches_of(rows, tokenizer)
    if budget := not recipe.causal and model.training.get("data", {}).get("longest_answer"):
        batches = [answer_batch([row], recipe, tokenizer, budget) for row in rows]
    each = torch.cat([nats(model.network, batch=b.to(model.device), generator=generator, draws=DRAWS) for b in batches])
    return ratio_interval((each / math.log(2)).tolist(), [tokenizer.count_bytes(scored) for _, scored in rows])
