"""Block diffusion (BD3-LM): blocks of K positions follow one another causally, and each is denoised as in MDLM."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .batch import Batch, Network
from .objectives import TokenLoss, mask_k_of_n, token_losses


def block_attention(length: int, block_size: int, device: torch.device | str = "cpu") -> Tensor:
    """Return the attention mask (2L, 2L) for a clean text and then a noisy copy. True lets a row see a column.

    Each token sees its own block in its own copy, and the clean copy of every earlier block.
    """
    block = torch.arange(length, device=device) // block_size
    own = block[:, None] == block
    earlier = block[:, None] > block
    from_clean = torch.cat([own | earlier, torch.zeros_like(own)], 1)
    from_noisy = torch.cat([earlier, own], 1)
    return torch.cat([from_clean, from_noisy])


def mask_blocks(batch: Batch, t: Tensor, block_size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Mask k of each block's n scored tokens at the times t (B, blocks). Return where, and n / k, both (B, L)."""
    B, L = batch.x0.shape
    scored = rearrange(F.pad(batch.scored, (0, -L % block_size)), "b (n k) -> b n k", k=block_size)
    order = torch.rand(scored.shape[1], B, block_size, generator=generator).transpose(0, 1)
    masked, weight = mask_k_of_n(scored, t, order)
    return masked.flatten(1)[:, :L], weight.repeat_interleave(block_size, 1)[:, :L]


def block_nats(
    network: Network,
    batch: Batch,
    masked: Tensor,
    weight: Tensor,
    block_size: int,
    token_loss: TokenLoss = token_losses,
) -> Tensor:
    """Return (B,): the sum over `masked` i of  weight[i] * -log p(x0[i] | its noisy block, earlier clean blocks).

    `masked` and `weight` are (B, L). One pass over a clean and a noisy copy scores every block.
    """
    x0 = batch.x0
    L = x0.shape[1]
    sees = block_attention(L, block_size, x0.device)[None, None]
    if not (present := batch.present).all():
        sees = sees & (present.repeat(1, 2)[:, None, None, :] | torch.eye(2 * L, dtype=torch.bool, device=x0.device))
    tokens = torch.cat([x0, x0.masked_fill(masked, batch.mask_id)], 1)
    positions = torch.arange(L, device=x0.device).repeat(1, 2)
    losses = token_loss(network(tokens, sees, positions, F.pad(masked, (L, 0))), x0[masked], batch.mask_id)
    return (weight * losses.new_zeros(x0.shape).masked_scatter(masked, losses)).sum(1)


def block_bound(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    block_size: int,
    draws: int = 1,
    token_loss: TokenLoss = token_losses,
) -> Tensor:
    """Return (B,): an unbiased estimate of the negative ELBO, which is the sum of each block's MDLM bound."""
    B, L = batch.x0.shape
    noise = torch.Generator().manual_seed(int(torch.randint(2**62, (), generator=generator)))  # padding changes no draw
    offsets = torch.rand(-(-L // block_size), B, generator=generator).T
    total = torch.zeros(B, device=batch.x0.device)
    for draw in range(draws):
        masked, weight = mask_blocks(batch, (draw + offsets) / draws, block_size, noise)
        total = total + block_nats(network, batch, masked, weight, block_size, token_loss)
    return total / draws


def block_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    block_size: int = 8,
    token_loss: TokenLoss = token_losses,
) -> Tensor:
    """Return one draw of the block negative ELBO, in nats per scored token."""
    nats = block_bound(network, batch, generator, block_size, token_loss=token_loss)
    return nats.sum() / batch.scored.sum().clamp_min(1)
