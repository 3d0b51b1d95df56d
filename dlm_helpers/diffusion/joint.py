"""The joint objective: one network learns to predict the next token, and to denoise a block that follows any prefix."""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from .batch import Batch, Network
from .objectives import TokenLoss, add_wrong_tokens, mask_k_of_n, token_losses

LEAST_WEIGHT = 0.05  # added to `survival`, so that a position after a certain error is still trained


def joint_attention(length: int, starts: Tensor, sizes: Tensor, block_size: int) -> Tensor:
    """Return the attention mask (B, 1, T, T) for a clean text and then N noisy blocks: T = length + N block_size.

    The clean text is causal. A noisy block sees its own first `sizes` (B, N) tokens, and the clean tokens before its
    entry in `starts` (B, N).
    """
    B, N = starts.shape
    clean = torch.arange(length, device=starts.device)
    noisy = torch.arange(N * block_size, device=starts.device)
    block = noisy // block_size
    offset = noisy % block_size
    sees = torch.zeros(B, length + len(noisy), length + len(noisy), dtype=torch.bool, device=starts.device)
    sees[:, :length, :length] = clean[:, None] >= clean
    sees[:, length:, :length] = clean < starts[:, block, None]
    sees[:, length:, length:] = (block[:, None] == block) & (offset < sizes[:, block])[:, None, :]
    return sees[:, None]


def draw_blocks(batch: Batch, count: int, block_size: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Choose `count` noisy blocks a row: their starts (B, N), sizes (B, N) and masks (B, N, block_size).

    The mix follows what decoding meets: often the very start of the answer, usually a fully masked block, and
    sometimes a shorter one.
    """
    B = len(batch.x0)
    device = batch.x0.device
    where, shorten, size, whole, rate = torch.rand(5, B, count, generator=generator).to(device)
    first = batch.scored.int().argmax(1, keepdim=True)
    span = batch.scored.sum(1, keepdim=True)
    lead = block_size // 2
    spread = (torch.arange(count, device=device) + where) / count
    starts = first + ((spread * (span + lead)).long() - lead).clamp_min(0)
    sizes = torch.where(shorten < 0.15, 1 + (size * block_size).long(), block_size)
    rate = torch.where(whole < 0.6, 1.0, rate)
    masked = torch.rand(B, count, block_size, generator=generator).to(device) < rate[..., None]
    return starts, sizes, masked


def survival(losses: Tensor) -> Tensor:
    """Return (..., K): the probability that all earlier tokens of a block are sampled right, from its losses."""
    return (losses - losses.cumsum(-1)).exp()


def joint_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    block_size: int = 8,
    blocks: int = 8,
    diffusion_weight: float = 0.3,
    wrong_tokens: float = 0.0,
    shifted: bool = False,
    token_loss: TokenLoss = token_losses,
    in_order: bool = False,
) -> Tensor:
    """Return  next-token loss + diffusion_weight * denoising loss,  from one pass over a text and noisy blocks.

    Each term is a mean cross-entropy: over the clean text, and over the masks of `blocks` blocks at random offsets.
    With `wrong_tokens`, the blocks also hold errors, and their visible positions carry a loss too.
    With `shifted`, a noisy position predicts the one after it, as a clean one does.
    With `in_order`, each loss is weighted by its `survival`: a decoder that accepts a prefix has no use for what
    follows an error.
    """
    batch = batch.with_first_token_given()
    x0 = batch.x0
    B, L = x0.shape
    starts, sizes, masked = draw_blocks(batch, blocks, block_size, generator)
    offsets = torch.arange(block_size, device=x0.device)
    positions = rearrange(starts[..., None] + offsets, "b n k -> b (n k)")
    masked = rearrange(masked, "b n k -> b (n k)")
    in_block = rearrange(offsets < sizes[..., None], "b n k -> b (n k)")
    last = (batch.present.sum(1, keepdim=True) - 1).clamp_min(0)
    targets = x0.gather(1, positions.minimum(last))  # a finished text repeats its end token
    known = ((positions <= last) | (targets == batch.end_id)) & (last > 0)
    xt = targets.masked_fill(masked | ~known, batch.mask_id)
    live = known & in_block
    sees = joint_attention(L, starts, sizes, block_size)
    all_positions = torch.cat([repeat(torch.arange(L, device=x0.device), "l -> b l", b=B), positions], 1)

    def predict(rows: slice, asked: Tensor) -> Tensor:
        tokens = torch.cat([x0, xt], 1)
        if shifted:
            return shifted_logits(network, tokens[rows], sees[rows], all_positions[rows], asked, starts[rows])
        select = F.pad(asked, (L, 0))
        return network(tokens[rows], sees[rows], all_positions[rows], select)

    if wrong_tokens:
        xt = add_wrong_tokens(predict, batch, xt, live, wrong_tokens, block_size, generator)
    asked = live if wrong_tokens else live & masked
    if shifted:  # a block's first token is predicted by the clean token before it, in the next-token loss
        asked = (asked & (offsets > 0).repeat(blocks)).roll(-1, 1)
        targets = targets.roll(-1, 1)
    select = torch.cat([batch.scored.roll(-1, 1), asked], 1)
    logits = network(torch.cat([x0, xt], 1), sees, all_positions, select)
    wanted = torch.cat([x0.roll(-1, 1), targets], 1)[select]
    noisy = select.nonzero()[:, 1] >= L
    next_token = token_losses(logits[~noisy], wanted[~noisy], batch.mask_id).sum() / (~noisy).sum().clamp_min(1)
    losses = token_loss(logits[noisy], wanted[noisy], batch.mask_id)
    if in_order:
        plain = token_losses(logits[noisy].detach(), wanted[noisy], batch.mask_id)
        by_block = plain.new_zeros(asked.shape).masked_scatter(asked, plain).view(B, blocks, block_size)
        losses = losses * (LEAST_WEIGHT + survival(by_block).flatten(1)[asked])
    denoising = losses.sum() / noisy.sum().clamp_min(1)
    return next_token + diffusion_weight * denoising


def shifted_logits(
    network: Network, tokens: Tensor, sees: Tensor, positions: Tensor, masked: Tensor, starts: Tensor
) -> Tensor:
    """Return (N, V): for each `masked` (B, blocks * K) position, the logits at the token before it, noisy or clean."""
    B, T = tokens.shape
    before = torch.arange(T - masked.shape[1] - 1, T - 1, device=tokens.device).repeat(B, 1)
    before[:, :: masked.shape[1] // starts.shape[1]] = starts - 1
    wanted = (before + T * torch.arange(B, device=tokens.device)[:, None])[masked]  # among all B * T tokens
    select = torch.zeros(B * T, dtype=torch.bool, device=tokens.device).index_fill(0, wanted, True)
    return network(tokens, sees, positions, select.view(B, T))[select.cumsum(0)[wanted] - 1]


def joint_bound(
    network: Network, batch: Batch, generator: torch.Generator, block_size: int, draws: int = 1, shifted: bool = False
) -> Tensor:
    """Return (B,): an estimate of the diffusion mode's negative ELBO, with blocks that tile the scored tokens.

    After a finished text, the last block is filled with its end token.
    """
    batch = batch.with_first_token_given()
    x0 = batch.x0
    B, L = x0.shape
    device = x0.device
    first = batch.scored.int().argmax(1, keepdim=True)
    span = batch.scored.sum(1, keepdim=True)
    starts = first + torch.arange(0, int(span.max()), block_size, device=device)
    last = first + span - 1
    tiles = starts[..., None] + torch.arange(block_size, device=device)
    targets = x0.gather(1, tiles.flatten(1).minimum(last))
    live = (starts <= last)[..., None] & ((tiles <= last[..., None]) | (targets.view_as(tiles) == batch.end_id))
    sees = joint_attention(L, starts, live.sum(-1).clamp_min(1), block_size)
    positions = torch.cat([torch.arange(L, device=device).expand(B, -1), tiles.flatten(1)], 1)
    offsets = torch.rand(starts.shape, generator=generator)
    total = torch.zeros(B, device=device)
    for draw in range(draws):
        masked, weight = mask_k_of_n(live, (draw + offsets) / draws, torch.rand(live.shape, generator=generator))
        masked = masked.flatten(1)
        weight = weight.repeat_interleave(block_size, 1)
        tokens = torch.cat([x0, targets.masked_fill(masked, batch.mask_id)], 1)
        if shifted:
            logits = shifted_logits(network, tokens, sees, positions, masked, starts)
        else:
            logits = network(tokens, sees, positions, F.pad(masked, (L, 0)))
        losses = token_losses(logits, targets[masked], batch.mask_id)
        total += (weight * losses.new_zeros(masked.shape).masked_scatter(masked, losses)).sum(1)
    return total / draws
