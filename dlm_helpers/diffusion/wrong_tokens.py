"""Wrong-token training: a denoiser that also meets errors, and is asked about visible positions, learns to edit."""

from collections.abc import Callable

import torch
from torch import Tensor

from .batch import Batch, Network
from .objectives import TokenLoss, add_masks, token_losses
from .schedules import stratified_times

OWN_GUESS_ROWS = 1 / 3  # the share of rows whose errors are the network's own samples
UNMASKED_ROWS = 0.15  # the share of rows with no masks, like the finished drafts that `revise` is given


def fill_in_guesses(logits: Tensor, xt: Tensor, masked: Tensor, block_size: int, generator: torch.Generator) -> Tensor:
    """Sample tokens at a random number of each block's masks, the most confident first, as a hasty decoder would."""
    p = logits.softmax(-1, dtype=torch.float32)
    draws = torch.rand(len(p), 1, generator=generator).to(p.device)
    guesses = xt.masked_scatter(masked, (p.cumsum(-1) < draws).sum(-1).clamp_max(p.shape[-1] - 1))
    confidence = p.new_zeros(xt.shape).masked_scatter(masked, p.amax(-1)).view(-1, block_size)
    share = 1.25 * torch.rand(len(confidence), 1, generator=generator).to(p.device)  # a fifth are filled completely
    chosen = confidence.argsort(1, True).argsort(1) < share * masked.view(-1, block_size).sum(1, keepdim=True)
    return torch.where(chosen.view_as(xt), guesses, xt)


def add_wrong_tokens(
    predict: Callable[[slice, Tensor], Tensor],
    batch: Batch,
    xt: Tensor,
    live: Tensor,
    most: float,
    block_size: int,
    generator: torch.Generator,
) -> Tensor:
    """Return xt with errors where `live` (B, L) is True: the network's own samples, or else random tokens.

    A third of the rows get samples, from the logits (N, V) that `predict(rows, masked)` gives at their masks. In each
    other row, up to the share `most` of the visible tokens are replaced by tokens from elsewhere in the batch.
    """
    own = slice(round(len(xt) * OWN_GUESS_ROWS))
    masked = xt == batch.mask_id
    pool = batch.x0[batch.scored]
    if not len(pool):
        return xt
    rate = most * torch.rand(len(xt), 1, generator=generator) ** 2
    replace, which = torch.rand(2, *xt.shape, generator=generator)
    strays = pool[(which.double() * len(pool)).long().to(xt.device)]
    noisy = torch.where((replace < rate).to(xt.device) & live & ~masked, strays, xt)
    if own.stop:
        with torch.no_grad():
            asked = (masked & live)[own]
            noisy[own] = fill_in_guesses(predict(own, asked), xt[own], asked, block_size, generator)
    return noisy


def editing_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    wrong_tokens: float = 0.3,
    token_loss: TokenLoss = token_losses,
) -> Tensor:
    """Return the mean of -log p(x0[i] | xt) over all scored i, masked or not, where xt also has wrong tokens.

    Unlike MDLM's loss, it is not an ELBO.
    """
    rate = (stratified_times(len(batch.x0), generator) - UNMASKED_ROWS) / (1 - UNMASKED_ROWS)
    xt, _ = add_masks(batch, rate, generator)
    sees = batch.full_attention

    def predict(rows: slice, asked: Tensor) -> Tensor:
        return network(xt[rows], sees if isinstance(sees, str) else sees[rows], select=asked)

    noisy = add_wrong_tokens(predict, batch, xt, batch.scored, wrong_tokens, xt.shape[1], generator)
    losses = token_loss(network(noisy, sees, select=batch.scored), batch.x0[batch.scored], batch.mask_id)
    return losses.sum() / batch.scored.sum().clamp_min(1)
