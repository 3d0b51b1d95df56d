"""Masked diffusion in one file: a network, its loss, a training loop and a sampler. Copy it anywhere.

    python minimal.py book.txt --steps 300

The idea (MDLM, arXiv 2406.07524): hide a random share t of a text's tokens behind a mask, and train a network to
predict them from the rest. To write, start from masks alone, and in each pass unmask the most confident predictions.

Notation: x0 is clean text and xt noisy text. Shapes are B sequences, L tokens, a vocabulary of V, and H heads of
width D.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

VOCAB_SIZE = 256  # a token is a byte
MASK = VOCAB_SIZE  # one more id, which the network reads and never predicts

Network = Callable[[Tensor], Tensor]  # ids (B, L) -> logits (B, L, V)
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries, keys and values (B, H, L, D) -> their mix (B, H, L, D)


def rotate(x: Tensor, positions: Tensor, base: float = 100.0) -> Tensor:
    """Apply rotary positions (RoPE): rotate pairs of channels of x (..., L, D) by angles that grow with position."""
    first, second = x.chunk(2, dim=-1)
    half = first.shape[-1]
    angles = (positions[:, None] * base ** -(torch.arange(half) / half)).to(x.device)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)


def full_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend with no causal mask, so that every token sees both sides."""
    positions = torch.arange(query.shape[-2])
    return F.scaled_dot_product_attention(rotate(query, positions), rotate(key, positions), value)


class Layer(nn.Module):
    """An ordinary transformer layer, as in Llama: attention, and then a gated MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate_up = nn.Linear(width, 2 * (8 * width // 3), bias=False)
        self.down = nn.Linear(8 * width // 3, width, bias=False)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        query, key, value = rearrange(qkv, "b l (three h d) -> three b h l d", three=3, h=self.heads)
        x = x + self.attention_out(rearrange(attend(query, key, value), "b h l d -> b l (h d)"))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Denoiser(nn.Module):
    """Maps xt (B, L) to the logits of x0 (B, L, V). Given the visible tokens, x0 does not depend on t."""

    def __init__(self, vocab_size: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size + 1, width)  # the last row is the mask's
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, xt: Tensor, attend: Attend = full_attention) -> Tensor:
        x = self.embed(xt)
        for layer in self.layers:
            x = layer(x, attend)
        return self.head(self.norm(x))


def make_denoiser(width: int = 128, layers: int = 3, heads: int = 4) -> Denoiser:
    """Return a denoiser for bytes, with random weights."""
    return Denoiser(VOCAB_SIZE, width, layers, heads)


def add_noise(x0: Tensor, t: Tensor) -> Tensor:
    """Run the forward process: mask each token of x0 (B, L) with its sequence's probability t (B,)."""
    masked = torch.rand(x0.shape, device=x0.device) < t[:, None]
    return x0.masked_fill(masked, MASK)


def diffusion_loss(network: Network, x0: Tensor, t: Tensor) -> Tensor:
    """Return  1 / t * sum over masked i of -log p(x0[i] | xt),  in nats per token of x0 (B, L).

    Its mean over t (B,), uniform on (0, 1], is the negative ELBO: an upper bound on -log p(x0).
    """
    xt = add_noise(x0, t)
    logits = rearrange(network(xt), "b l v -> b v l")
    losses = F.cross_entropy(logits, x0, reduction="none")
    return (losses * (xt == MASK) / t[:, None]).mean()


def train(
    network: nn.Module,
    tokens: Tensor,
    steps: int,
    length: int = 64,
    batch_size: int = 16,
    loss_of: Callable[..., Tensor] = diffusion_loss,
) -> None:
    """Train the network on random windows of `tokens`, which is one long text, by `loss_of(network, x0, t)`."""
    optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=steps)
    windows = tokens.unfold(0, length, 1)
    losses = []
    for step in range(1, steps + 1):
        x0 = windows[torch.randint(len(windows), (batch_size,))]
        # One t from each equal slice of (0, 1], which makes the loss less noisy than independent draws do.
        t = (torch.arange(1, batch_size + 1) - torch.rand(())) / batch_size
        loss = loss_of(network, x0, t.to(x0.device))
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)  # a rare mask at a tiny t has a huge weight
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if step % max(steps // 5, 50) == 0 or step == steps:
            print(f"step {step}: {sum(losses) / len(losses):.2f} nats a byte")
            losses.clear()


@torch.no_grad()
def sample(network: Network, xt: Tensor, threshold: float = 0.9, temperature: float = 1.0) -> tuple[Tensor, int]:
    """Run the reverse process: fill the masks of xt (L,), wherever they are. Return the text and the number of passes.

    Tokens that one pass reveals are drawn independently, and may clash. So a pass reveals only the masks whose
    likeliest token reaches `threshold` (after Fast-dLLM, arXiv 2505.22618), and always the most confident one.
    """
    passes = 0
    while (masked := xt == MASK).any():
        logits = network(xt[None])[0]
        confidence = logits.softmax(-1).amax(-1).masked_fill(~masked, -1.0)
        reveal = confidence >= threshold
        reveal[confidence.argmax()] = True
        if temperature == 0:
            guesses = logits.argmax(-1)
        else:
            guesses = torch.distributions.Categorical(logits=logits / temperature).sample()
        xt = torch.where(reveal, guesses, xt)
        passes += 1
    return xt, passes


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a masked diffusion model on a text, and print samples.")
    parser.add_argument("file", type=Path, help="text in UTF-8")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--length", type=int, default=64, help="the bytes in a sequence")
    arguments = parser.parse_args()
    if not arguments.file.is_file() or arguments.file.stat().st_size < arguments.length:
        parser.error(f"{arguments.file} is not a file of at least {arguments.length} bytes")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.tensor(list(arguments.file.read_bytes()), device=device)
    network = make_denoiser().to(device)
    train(network, tokens, arguments.steps, arguments.length)

    blank = torch.full((arguments.length,), MASK, device=device)
    for _ in range(4):
        text, passes = sample(network, blank, temperature=0.7)
        print(f"{passes} passes: {bytes(text.tolist()).decode(errors='replace')!r}")


if __name__ == "__main__":
    main()
