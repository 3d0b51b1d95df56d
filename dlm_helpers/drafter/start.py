"""Starting from a trained drafter, which may be that of a smaller model with the same tokens.

What a drafter knows of language is in its layers. Only its projections belong to one model, and least squares
fits new ones. Answers from a large model are dear, so this lends it what a small one's cheap answers taught.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..common.files import read_json
from ..pretrained.published import Published, load_published
from ..transformer import Transformer
from .data import Traces
from .files import DRAFTER_CONFIG, DRAFTER_WEIGHTS, load_drafter
from .network import Drafter, standardized
from .session import TappedSession

PAIRED_ROWS = 256  # the texts that both models read
RIDGE = 0.05  # for each sample, of standardized inputs
PROJECTIONS = ("from_states", "from_token", "from_guess", "to_token")


def least_squares(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The matrix M for which `inputs @ M.T` is nearest to `outputs`."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(RIDGE * len(inputs))
    return torch.linalg.solve(gram, inputs.T @ outputs).T


def spellings(model: Published) -> str:
    return model.tokenizer.show(range(model.tokenizer.spelled_ids))


class Start:
    """The drafter in `folder`, and the model that it was trained for, which is on the hub or at `model_at`."""

    def __init__(self, folder: Path, target: Published, model_at: str | os.PathLike[str] | None) -> None:
        stored = read_json(folder / DRAFTER_CONFIG)
        self.same_model = stored["target"]["fingerprint"] == target.fingerprint
        device = target.network.embedding.device
        name = stored["target"]["name"]
        if not (self.same_model or model_at or "/" in name):
            raise ValueError(f"the drafter in {folder} is for another model: give {name}'s folder as start_model")
        self.model = target if self.same_model else load_published(model_at or name, device, torch.float32)
        if spellings(self.model) != spellings(target):
            raise ValueError(f"the drafter in {folder} is for {self.model.name}, whose tokens are not {target.name}'s")
        self.drafter = load_drafter(folder, self.model).to(device)
        assert isinstance(self.model.network, Transformer)
        self.network = self.model.network
        self.drafter.borrow(self.network.embedding, self.network.output_weight)
        self.record = {key: stored[key] for key in ("target", "recipe", "training", "start") if key in stored}
        self.hash = hashlib.sha256((folder / DRAFTER_WEIGHTS).read_bytes()).hexdigest()

    def require_shape(self, width: int, layers: int) -> None:
        own = self.drafter.config
        if (width, layers) != (own.width, own.layers):
            raise ValueError(f"the start has width={own.width} and layers={own.layers}, not {width} and {layers}")

    def paired_states(self, files: Sequence[Traces]) -> tuple[Tensor, Tensor]:
        """The new model's states and the old one's, at the same tokens of the same texts."""
        every_row = [(traces, row) for traces in files for row in range(len(traces.states))]
        new, old = [], []
        for traces, row in every_row[:: -(-len(every_row) // PAIRED_ROWS)]:
            text = [token for token in traces.following[row].tolist() if token >= 0][:-1]
            session = TappedSession(self.network, self.drafter.config.taps, 1, len(text) + 1)
            session([[self.model.tokenizer.start_id, *text]], [0])  # a trace lacks its first token
            new.append(traces.states[row, 1 : len(text) + 1])
            old.append(session.states[0][1:])
        return torch.cat(new).to(old[0]), torch.cat(old)

    def fit_projections(self, new: Drafter, files: Sequence[Traces]) -> None:
        old = self.drafter
        tokens = new.shortlist
        for name in ("from_token", "from_guess"):
            getattr(new, name).copy_(least_squares(new.embed(tokens), old.embed(tokens) @ getattr(old, name).T))
        outputs = standardized(self.network.output_weight[tokens].float()) @ old.to_token.T
        new.to_token.copy_(least_squares(new.shortlisted, outputs))
        new_states, old_states = self.paired_states(files)
        new.from_states.copy_(least_squares(new.scaled(new_states), old.scaled(old_states) @ old.from_states.T))

    @torch.no_grad()
    def lend(self, new: Drafter, files: Sequence[Traces]) -> None:
        """`new` keeps its own shortlist, and may have a longer block or gain a sequential head."""
        old = self.drafter
        weights = old.state_dict()
        weights["slots"] = old.slots[:, torch.arange(new.config.block_size).clamp_max(old.config.block_size - 1)]
        own = ["shortlist", "bias", *(() if self.same_model else ("state_moments", *PROJECTIONS))]
        new.load_state_dict({name: each for name, each in weights.items() if name not in own}, strict=False)
        kept = torch.isin(old.shortlist, new.shortlist)
        new.bias[:-1][torch.isin(new.shortlist, old.shortlist)] = old.bias[:-1][kept]
        new.bias[-1] = old.bias[-1]
        if not self.same_model:
            self.fit_projections(new, files)
