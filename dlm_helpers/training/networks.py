"""Networks other than our backbone: their registry, and the wrapper through which they train, save and decode."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..common.settings import NotRegistered
from ..diffusion.batch import as_network
from .sudoku_network import SudokuNetwork

NETWORKS: dict[str, type[nn.Module]] = {SudokuNetwork.__name__: SudokuNetwork}


def register_network(kind: type[nn.Module]) -> None:
    """Let recipes and checkpoints name this class of network. It replaces any of yours with the same name.

    It is built as `kind(vocab_size)`, and maps ids (B, L) to logits (B, L, V) under full attention. If it has a
    `state_width` S, it maps ids and a state (B, L, S) to logits and the next state. An answer's first state is zeros,
    and such a network trains with `self_conditioning` by default. Muon trains the matrices in its attribute `layers`,
    if it has one, and AdamW the rest.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise ValueError(f"a network must be a subclass of nn.Module, which is given the vocab_size, not {kind!r}")
    if kind.__name__ == SudokuNetwork.__name__ and kind is not SudokuNetwork:
        raise ValueError(f"{kind.__name__} is the name of a shipped network; choose another")
    NETWORKS[kind.__name__] = kind


def find_network(name: Any) -> type[nn.Module]:
    if not isinstance(name, str):
        raise ValueError("a Recipe takes the name of a registered network; dlm.train also takes the class itself")
    if name not in NETWORKS:
        raise NotRegistered(f"there is no network {name!r}. dlm.register_network adds one")
    return NETWORKS[name]


@dataclass(frozen=True, kw_only=True)
class CustomConfig:
    kind: str  # its name in NETWORKS
    vocab_size: int
    context: int
    outputs: int  # the ids that it may write, which come first


class CustomNetwork(nn.Module):
    """Calls a registered network as our backbone is called. Its weights are those of `module`."""

    full_attention = True
    block_size = None

    def __init__(self, config: CustomConfig, seed: int = 0) -> None:
        super().__init__()
        self.config = config
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.module = find_network(config.kind)(config.vocab_size)
        self.state_width: int = getattr(self.module, "state_width", 0)

    @property
    def embedding(self) -> Tensor:
        """Return a stand-in (V, D) that has the network's device and precision, and a width to estimate memory by."""
        return next(self.parameters()).new_empty(()).expand(self.config.vocab_size, max(self.state_width, 128))

    @property
    def layers(self) -> nn.Module:
        """Return the module whose matrices Muon trains: the network's `layers`, if it has that attribute."""
        layers = getattr(self.module, "layers", None)
        return layers if isinstance(layers, nn.Module) else nn.ModuleList()

    def pack(self) -> "CustomNetwork":
        return self

    def forward(
        self,
        tokens: Tensor,
        attention: str | Tensor = "full",
        positions: None = None,
        select: Tensor | None = None,
        t: None = None,
        state: Tensor | None = None,
    ) -> Any:
        """Return the logits, and with a `state` also the next one, as `Transformer` does."""
        given = self.embedding.new_zeros(*tokens.shape, self.state_width) if state is None else state
        network: Any = as_network(self.module)
        logits, new = network(tokens, attention, positions, select, t, given)
        logits = logits[..., : self.config.outputs]
        return logits if state is None else (logits, new)
