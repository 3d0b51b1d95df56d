"""Sampling answers from a network in training, and scoring the passes that wrote them, for post-training losses.

Shapes: P passes, K positions in a block, M open positions in all of them, V predicted ids.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.base import Ability, Decoder
from ..decoding.causal import Autoregressive
from ..decoding.denoising import USUAL_BLOCK, Diffusion
from ..decoding.loop import run_passes, start_rows
from ..decoding.record import Row
from ..decoding.rules import highest, reveal_odds, soft_threshold
from ..decoding.sampling import Sampler
from ..diffusion.batch import Batch, Network
from ..diffusion.joint import joint_attention, shifted_logits
from ..text.tokenizer import Tokenizer
from ..transformer.adapters import Adapted
from ..transformer.session import Runner, Shifted
from .data import padded_batch
from .recipe import Recipe
from .state import Progress

UNRECORDED = -1  # a position after the end token, which the last pass may have filled to no effect
SOFTNESS = 0.5  # of the `soft_threshold` rule
REPLAYED_POSITIONS = 512  # for each answer. A longer trajectory has a sample of its passes run again


class Pass(NamedTuple):
    """Holds one block of an answer before and after a denoising pass."""

    start: int  # the position of its block
    before: list[int]
    after: list[int]
    final: list[int]  # what the answer has there in the end
    open: list[bool]  # the masks that it could reveal


def whole_answer(row: Row) -> list[int]:
    """Return a row's tokens, with its end token if it wrote one."""
    return row.tokens + ([row.end_id] if row.finish_reason == "stop" and row.end_id is not None else [])


def passes_of(row: Row, size: int, mask_id: int) -> Iterator[Pass]:
    """Yield the passes that wrote a row, on blocks of `size`. A draft that awaits verification counts as masks."""
    answer = whole_answer(row)
    settled = 0
    before = [mask_id] * size
    for draft in row.drafts:
        pending = [] if draft.unverified else list(draft.pending)
        last = draft is row.drafts[-1]
        after = answer[settled:] + [UNRECORDED] * size if last else answer[settled : draft.settled] + pending
        ends = [at for at, token in enumerate(before) if token == row.end_id]
        reach = min([row.budget - settled, *ends])
        yield Pass(
            start=len(row.prompt) + settled,
            before=before,
            after=(after + [mask_id] * size)[:size],
            final=(answer[settled:] + answer[-1:] * size)[:size],
            open=[token == mask_id and at < reach for at, token in enumerate(before)],
        )
        settled = draft.settled
        before = (pending + [mask_id] * size)[:size]


class Trajectories(NamedTuple):
    """Holds the passes that wrote some answers, or a sample of each answer's passes, as tensors."""

    rows: Sequence[Row]
    owner: Tensor  # (P,) the index of each pass's row, in rising order
    weight: Tensor  # (P,) how many of that row's passes it stands for
    start: Tensor  # (P,)
    before: Tensor  # (P, K), and so are the rest
    after: Tensor
    final: Tensor
    open: Tensor

    @classmethod
    def of(
        cls, rows: Sequence[Row], size: int, mask_id: int, most: int, generator: torch.Generator, device: torch.device
    ) -> "Trajectories":
        """Collect at most `most` passes of each row, drawn uniformly."""
        found = []
        for index, row in enumerate(rows):
            passes = list(passes_of(row, size, mask_id))
            chosen = torch.randperm(len(passes), generator=generator)[:most].sort().values.tolist()
            found += [(index, len(passes) / len(chosen), *passes[at]) for at in chosen]
        return cls(rows, *(torch.tensor(column, device=device) for column in zip(*found, strict=True)))

    def spread(self, values: Tensor, otherwise: float = 0.0) -> Tensor:
        """Place values (M,) at the open positions of a tensor (P, K)."""
        return values.new_full(self.open.shape, otherwise).masked_scatter(self.open, values)

    def totals(self, values: Tensor) -> Tensor:
        """Return an unbiased estimate (rows,) of the sum of values (P, K) over all of each row's passes."""
        return values.new_zeros(len(self.rows)).index_add(0, self.owner, self.weight * values.sum(1))


def padded(texts: list[list[int]], device: torch.device) -> Tensor:
    width = max(map(len, texts))
    return torch.tensor([text + [0] * (width - len(text)) for text in texts], device=device)


def joint_logits(network: Network, found: Trajectories, shifted: bool) -> Tensor:
    """Return a joint model's logits (M, V). As in its loss, an answer's passes are blocks beside one clean copy."""
    device = found.start.device
    clean = padded([row.prompt + row.tokens for row in found.rows], device)
    counts = found.owner.bincount()
    used = torch.arange(int(counts.max()), device=device) < counts[:, None]  # (B, N)

    def by_row(values: Tensor, padding: int) -> Tensor:
        """Regroup (P, ...) as (B, N, ...): the N passes of each of B rows."""
        return values.new_full((*used.shape, *values.shape[1:]), padding).index_put((used,), values)

    B, L = clean.shape
    K = found.before.shape[1]
    starts = by_row(found.start, 1)
    blocks = starts[..., None] + torch.arange(K, device=device)
    positions = torch.cat([torch.arange(L, device=device).expand(B, -1), blocks.flatten(1)], 1)
    tokens = torch.cat([clean, by_row(found.before, 0).flatten(1)], 1)
    sees = joint_attention(L, starts, torch.full_like(starts, K), K)
    asked = by_row(found.open, 0).flatten(1)
    if shifted:
        return shifted_logits(network, tokens, sees, positions, asked, starts)
    return network(tokens, sees, positions, F.pad(asked, (L, 0)))


def canvas_logits(network: Network, found: Trajectories, mask_id: int) -> Tensor:
    """Return the logits (M, V) under full attention, where each pass is a sequence with masks up to the budget."""
    device = found.start.device
    canvases = []
    for index, start, block in zip(found.owner.tolist(), found.start.tolist(), found.before.tolist(), strict=True):
        row = found.rows[index]
        canvas = (row.prompt + row.tokens)[:start] + block + [mask_id] * row.budget
        canvases.append(canvas[: len(row.prompt) + row.budget])
    tokens = padded(canvases, device)
    lengths = torch.tensor(list(map(len, canvases)), device=device)
    present = torch.arange(tokens.shape[1], device=device) < lengths[:, None]
    sequence, offset = found.open.nonzero().T
    asked = torch.zeros_like(present)
    asked[sequence, found.start[sequence] + offset] = True
    return network(tokens, present[:, None, None, :], select=asked)


def prompts_of(batch: Batch) -> list[list[int]]:
    """Return the tokens of each row before its first scored one."""
    firsts = batch.scored.int().argmax(1).tolist()
    return [ids[:first] for ids, first in zip(batch.x0.tolist(), firsts, strict=True)]


class Policy:
    """Writes answers with a network in training, and gives their log-likelihood. A loss gets one as `policy`."""

    def __init__(self, network: Any, recipe: Recipe, tokenizer: Tokenizer, budget: int, progress: Progress) -> None:
        """Allow answers of up to `budget` tokens. The compute that decoding takes is added to `progress`."""
        if recipe.self_conditioning or recipe.network:  # a replayed pass would lack the state that the answer had
            raise ValueError("learning from a model's own answers cannot be combined with self_conditioning or network")
        if recipe.timed or recipe.in_place or recipe.method.attention == "block" or recipe.method.takes("rollout"):
            raise ValueError("only an 'ar', 'joint' or 'mdlm' model can learn from its own answers, and not on a grid")
        self.network = network
        self.recipe = recipe
        self.tokenizer = tokenizer
        self.budget = budget
        self.progress = progress
        self.denoises = Ability.MASKS in recipe.abilities
        self.block_size = USUAL_BLOCK if recipe.full_attention else recipe.block_size

    def runner(self) -> Any:
        """Return a runner over the current weights, for a decoder."""
        runner = Runner(self.network.merged() if isinstance(self.network, Adapted) else self.network)
        return Shifted(runner) if self.recipe.shifted else runner

    def sampler(self, temperature: float = 0.0, seed: int = 0) -> Sampler:
        return Sampler(temperature, 1.0, seed, self.tokenizer.mask_id, self.tokenizer.spelled_ids)

    def write(
        self,
        prompts: Sequence[list[int]],
        decoder: Decoder,
        temperature: float,
        generator: torch.Generator,
        runner: Any = None,
    ) -> list[Row]:
        """Write an answer to each prompt with `decoder`, on this network or on another model's `runner`."""
        budgets = [min(self.budget, self.recipe.context - len(prompt)) for prompt in prompts]
        rows = start_rows(prompts, budgets, self.recipe.context, self.tokenizer.end_id)
        sampler = self.sampler(temperature, seed=int(torch.randint(2**62, (), generator=generator)))
        counted = self.progress.positions
        with torch.autocast(self.network.embedding.device.type, enabled=False):  # a cache has the weights' precision
            for _ in run_passes(runner or self.runner(), decoder, rows, sampler):
                pass
        # A sampled token counts as a third of a trained one, since it needs no backward pass.
        self.progress.positions = counted + sum(self.positions_read(row, decoder) for row in rows) // 3
        return rows

    def positions_read(self, row: Row, decoder: Decoder) -> int:
        """Return the number of tokens that went through the network to write a row."""
        if self.recipe.full_attention:
            return row.passes * (len(row.prompt) + row.budget)
        block = self.block_size if Ability.MASKS in decoder.needs else 0
        return len(row.prompt) + len(row.tokens) + row.passes * block

    def text(self, row: Row) -> str:
        return self.tokenizer.decode(row.tokens)

    def batch_of(self, rows: Sequence[Row]) -> Batch:
        """Return written answers as a training batch."""
        batch = padded_batch([(row.prompt, whole_answer(row)) for row in rows], self.tokenizer)
        return batch.to(self.network.embedding.device)

    def replay(
        self, rows: Sequence[Row], generator: torch.Generator, most: int | None = None
    ) -> tuple[Trajectories, Tensor]:
        """Rerun at most `most` passes of each answer. Return them, and their logits (M, V) with a gradient."""
        mask_id = self.tokenizer.mask_id
        width = max(len(row.prompt) + row.budget for row in rows) if self.recipe.full_attention else self.block_size
        most = most or max(1, REPLAYED_POSITIONS // width)
        found = Trajectories.of(rows, self.block_size, mask_id, most, generator, self.network.embedding.device)
        if self.recipe.full_attention:
            return found, canvas_logits(self.network, found, mask_id)
        return found, joint_logits(self.network, found, self.recipe.shifted)

    def sample(
        self, prompts: Sequence[list[int]], temperature: float, threshold: float, generator: torch.Generator
    ) -> list[Row]:
        """Draw answers for `log_likelihood`: by diffusion with a soft threshold, or left to right if it is AR."""
        if not self.denoises:
            return self.write(prompts, Autoregressive(), temperature, generator)
        rule = soft_threshold(threshold, SOFTNESS)
        decoder = Diffusion(block_size=self.block_size, cache=self.recipe.causal, rule=rule)
        return self.write(prompts, decoder, temperature, generator)

    def token_log_probs(self, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        log_p = (self.sampler().without_mask(logits.float()) / temperature).log_softmax(-1)
        return log_p.gather(1, tokens[:, None])[:, 0]

    def log_likelihood(
        self, rows: Sequence[Row], temperature: float, threshold: float, generator: torch.Generator
    ) -> Tensor:
        """Return the log-probability (rows,) of all that `sample` chose: the tokens, and when to reveal each."""
        if not self.denoises:
            batch = self.batch_of(rows)
            logits = self.network(batch.x0, "causal", select=batch.scored.roll(-1, 1))
            log_p = self.token_log_probs(logits, batch.x0[batch.scored], temperature)
            return log_p.new_zeros(batch.x0.shape).masked_scatter(batch.scored, log_p).sum(1)

        found, logits = self.replay(rows, generator)
        recorded = found.open & (found.after != UNRECORDED)
        left_masked = found.after == self.tokenizer.mask_id
        revealed = recorded & ~left_masked
        drawn = found.after.where(revealed, 0)[found.open]
        tokens = found.spread(self.token_log_probs(logits, drawn, temperature)).where(revealed, 0.0)

        odds = found.spread(reveal_odds(self.sampler().without_mask(logits), threshold, SOFTNESS))
        most_confident = highest(odds, found.open & ~left_masked, 1)  # it is always revealed
        reveal_log_p = F.logsigmoid(odds.where(revealed, -odds)).where(recorded & ~most_confident, 0.0)
        return found.totals(tokens + reveal_log_p)
