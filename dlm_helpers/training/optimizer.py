"""Muon for the layers' matrices, AdamW for the rest, and the learning-rate schedule."""

import torch
from torch import Tensor, nn

ADAMW_RATE_SHARE = 0.6  # of Muon's learning rate


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push all singular values of a stack towards 1 by Newton-Schulz iteration, with Keller Jordan's coefficients."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(dtype)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """The Muon optimizer in any `dtype`. PyTorch's iterates in bf16, which is slow on a CPU without bf16 units."""

    def __init__(self, matrices: list[torch.nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            momentum = group["momentum"]
            for weight in weights:
                if "average" not in self.state[weight]:
                    self.state[weight]["average"] = torch.zeros_like(weight)
            averages = [self.state[each]["average"] for each in weights]
            gradients = [each.grad for each in weights]
            torch._foreach_lerp_(averages, gradients, 1 - momentum)
            ahead = torch._foreach_lerp(gradients, averages, momentum)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            for shape in {weight.shape for weight in weights}:  # one stack for each shape saves most of the calls
                alike = [index for index, weight in enumerate(weights) if weight.shape == shape]
                updates = orthogonalize(torch.stack([ahead[index] for index in alike]), self.dtype).float().contiguous()
                rate = group["lr"] * max(1, shape[0] / shape[1]) ** 0.5
                torch._foreach_add_([weights[index] for index in alike], updates.unbind(), alpha=-rate)


class Optimizer:
    """Combines Muon and AdamW, and gives their state as one flat dictionary of tensors."""

    def __init__(
        self,
        network: nn.Module,
        matrices: list[nn.Parameter],
        learning_rate: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        """Give Muon the `matrices`, and AdamW the rest. With no matrices, AdamW runs at the full rate."""
        others = [weight for weight in network.parameters() if not any(weight is matrix for matrix in matrices)]
        rest = [
            {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": weight_decay},
            {"params": [weight for weight in others if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        first = next(network.parameters())
        fused = first.is_cuda or (first.is_cpu and not matrices)
        self.parts: dict[str, torch.optim.Optimizer] = {
            **({"muon": Muon(matrices, learning_rate, weight_decay, dtype)} if matrices else {}),
            "adamw": torch.optim.AdamW(rest, betas=(0.9, 0.98), fused=fused or None),
        }
        self.peak_rates = {"muon": learning_rate, "adamw": learning_rate * (ADAMW_RATE_SHARE if matrices else 1)}

    def step(self, rate_share: float) -> None:
        for name, optimizer in self.parts.items():
            for group in optimizer.param_groups:
                group["lr"] = self.peak_rates[name] * rate_share
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}.{index}.{key}": tensor
            for name, optimizer in self.parts.items()
            for index, state in optimizer.state_dict()["state"].items()
            for key, tensor in state.items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        saved = {name: optimizer.state_dict() for name, optimizer in self.parts.items()}
        for label, tensor in tensors.items():
            name, index, key = label.split(".")
            saved[name]["state"].setdefault(int(index), {})[key] = tensor
        for name, optimizer in self.parts.items():
            optimizer.load_state_dict(saved[name])


def rate_share(step: int, progress: float) -> float:
    """Return the share of the peak learning rate: 30 steps of warm-up, a plateau, then linear decay for 70%."""
    return min((step + 1) / 30, 1.0, (1 - progress) / 0.7 + 0.01)
