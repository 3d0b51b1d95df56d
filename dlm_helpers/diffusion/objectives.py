"""The autoregressive and masked diffusion (MDLM) objectives.

A `_loss` maps (network, batch, generator) to nats per scored token. A `_bound` estimates each sequence's negative ELBO,
which is an upper bound on -log p(scored tokens | given tokens).
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Batch, Network
from .schedules import Schedule, linear, mask_rate_and_weight, stratified_times, times_for_draws

TokenLoss = Callable[[Tensor, Tensor, int], Tensor]  # the signature of `token_losses`, which is the default


def token_losses(logits: Tensor, targets: Tensor, mask_id: int) -> Tensor:
    """Return (N,): -log p(target) for logits (N, V) and targets (N,), where p gives the mask no probability."""
    logits = logits.float()
    if mask_id < logits.shape[-1]:
        logits = logits.index_fill(-1, torch.tensor([mask_id], device=logits.device), -torch.inf)
    return F.cross_entropy(logits, targets, reduction="none")


def ar_loss(network: Network, batch: Batch, generator: torch.Generator | None = None) -> Tensor:
    """Return the next-token loss: the mean over scored i of -log p(x0[i] | x0[:i])."""
    batch = batch.with_first_token_given()
    logits = network(batch.x0, "causal", select=batch.scored.roll(-1, 1))
    return token_losses(logits, batch.x0[batch.scored], batch.mask_id).sum() / batch.scored.sum().clamp_min(1)


def add_masks(batch: Batch, rate: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Mask each scored token with its row's probability `rate` (B,). Return xt and where it is masked, (B, L)."""
    draws = torch.rand(batch.x0.shape[::-1], generator=generator).T  # column by column: padding changes no draw
    masked = (draws < rate[:, None]).to(batch.x0.device) & batch.scored
    return batch.x0.masked_fill(masked, batch.mask_id), masked


def mask_k_of_n(scored: Tensor, t: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Mask k = floor(t n) + 1 of the n tokens that are `scored` (..., L): those lowest in `order`, on [0, 1).

    Return where they are (..., L), and the ELBO's weight n / k (...).
    """
    n = scored.sum(-1)
    k = (t.float().to(n.device) * n).long().minimum(n - 1).clamp_min(0) + 1
    ranks = order.to(n.device).masked_fill(~scored, 2.0).argsort(-1).argsort(-1)
    return (ranks < k[..., None]) & scored, n / k


def masked_losses(
    network: Network, batch: Batch, xt: Tensor, masked: Tensor, token_loss: TokenLoss = token_losses
) -> Tensor:
    """Return (B, L): -log p(x0[i] | xt) under full attention where xt is masked, and zero elsewhere."""
    logits = network(xt, batch.full_attention, select=masked)
    losses = token_loss(logits, batch.x0[masked], batch.mask_id)
    return losses.new_zeros(xt.shape).masked_scatter(masked, losses)


def mdlm_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    schedule: Schedule = linear,
    token_loss: TokenLoss = token_losses,
) -> Tensor:
    """Return one draw of MDLM's negative ELBO, in nats per scored token.

    The negative ELBO is  E_t [ -a'(t) / (1 - a(t)) * sum over masked i of -log p(x0[i] | xt) ].
    """
    t = stratified_times(len(batch.x0), generator)
    rate, weight = mask_rate_and_weight(schedule, t)
    xt, masked = add_masks(batch, rate, generator)
    row_losses = masked_losses(network, batch, xt, masked, token_loss).sum(1)
    return (weight.float().to(xt.device) * row_losses).sum() / batch.scored.sum().clamp_min(1)


def ar_nll(network: Network, batch: Batch) -> Tensor:
    """Return (B,): the exact negative log-likelihood -log p(scored tokens | given tokens), by the chain rule."""
    batch = batch.with_first_token_given()
    logits = network(batch.x0, "causal", select=batch.scored.roll(-1, 1))
    losses = token_losses(logits, batch.x0[batch.scored], batch.mask_id)
    return losses.new_zeros(batch.x0.shape).masked_scatter(batch.scored, losses).sum(1)


def mdlm_bound(network: Network, batch: Batch, generator: torch.Generator, draws: int = 1) -> Tensor:
    """Return (B,): an unbiased estimate of MDLM's negative ELBO, averaged over `draws`.

    With t integrated out, the bound on n tokens is  E_k [ n/k * sum of the losses at k random masks ]  for k uniform on
    1..n. That has the training loss's mean, whatever the schedule, and far less variance.
    """
    total = torch.zeros(len(batch.x0), device=batch.x0.device)
    for t in times_for_draws(len(batch.x0), draws, generator):
        order = torch.rand(batch.x0.shape, generator=generator)
        masked, weight = mask_k_of_n(batch.scored, t, order)
        xt = batch.x0.masked_fill(masked, batch.mask_id)
        total += weight * masked_losses(network, batch, xt, masked).sum(1)
    return total / draws


def certainty_forcing(
    logits: Tensor, targets: Tensor, mask_id: int, weight: float = 1.0, temperature: float = 0.5
) -> Tensor:
    """Return (N,): the cross-entropy, plus `weight` times the entropy at `temperature` where the argmax is right."""
    is_mask = torch.arange(logits.shape[-1], device=logits.device) == mask_id
    log_p = (logits.float() / temperature).masked_fill(is_mask, -1e9).log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    right = log_p.argmax(-1) == targets
    return token_losses(logits, targets, mask_id) + weight * entropy * right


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
