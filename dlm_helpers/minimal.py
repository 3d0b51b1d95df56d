"""Masked diffusion in one file: a network, its loss, a training loop and a sampler. Copy it anywhere.

    python minimal.py book.txt --steps 300

The idea (MDLM, arXiv 2406.07524): hide a random share t of a text's tokens behind a mask, and train a network to
predict them from the rest. To write, start from masks alone, and in each pass unmask the most confident predictions.

Notation: x0 is clean text and xt noisy text. Shapes are B sequences, L tokens, and a vocabulary of V.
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


def rotate(x: Tensor) -> Tensor:
    """Apply rotary positions (RoPE): rotate pairs of channels of x (..., L, K) by angles that grow with position."""
    length, width = x.shape[-2:]
    frequencies = 1000.0 ** -torch.linspace(0, 1, width // 2, device=x.device)
    angles = torch.arange(length, device=x.device)[:, None] * frequencies
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)


class Layer(nn.Module):
    """An ordinary transformer layer, but with no causal mask: every token sees both sides."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = rearrange(qkv, "b l (three h k) -> three b h l k", three=3, h=self.heads)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v)
        x = x + self.attention_out(rearrange(mixed, "b h l k -> b l (h k)"))
        return x + self.mlp(x)


def make_denoiser(width: int = 128, layers: int = 3, heads: int = 4) -> nn.Module:
    """Return a network from xt (B, L) to the logits of x0 (B, L, V). It needs no time input: it can count masks."""
    return nn.Sequential(
        nn.Embedding(VOCAB_SIZE + 1, width),
        *(Layer(width, heads) for _ in range(layers)),
        nn.LayerNorm(width),
        nn.Linear(width, VOCAB_SIZE),
    )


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


def train(network: nn.Module, tokens: Tensor, steps: int, length: int = 64, batch_size: int = 32) -> None:
    """Train the network on random windows of `tokens`, which is one long text."""
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=steps)
    windows = tokens.unfold(0, length, 1)
    for step in range(1, steps + 1):
        x0 = windows[torch.randint(len(windows), (batch_size,))]
        # One t from each equal slice of (0, 1], which makes the loss less noisy than independent draws do.
        t = (torch.arange(1, batch_size + 1) - torch.rand(())) / batch_size
        loss = diffusion_loss(network, x0, t.to(x0.device))
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0 or step == steps:
            print(f"step {step}: {loss.item():.2f} nats a byte")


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
