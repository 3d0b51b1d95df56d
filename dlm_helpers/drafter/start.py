"""Starting from a trained drafter, which may be that of a smaller model with the same tokens.

What a drafter knows of language is in its layers. Only its projections belong to one model, and least squares
fits new ones. Answers from a large model are dear, so this lends it what a small one's cheap answers taught.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..common.files import read_json
from .data import Traces
from .distillation import DrafterRecipe
from .files import DRAFTER_CONFIG, DRAFTER_WEIGHTS, Target, is_for, load_drafter
from .network import Drafter, standardized
from .runner import TappedSession

PAIRED_ROWS = 256  # the texts that both models read
RIDGE = 0.05  # for each sample, of standardized inputs
Source = str | os.PathLike[str]
PROJECTIONS = ("from_states", "from_token", "from_guess", "to_token")


def least_squares(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The matrix M for which `inputs @ M.T` is nearest to `outputs`."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(RIDGE * len(inputs))
    return torch.linalg.solve(gram, inputs.T @ outputs).T


def spellings(model: Target) -> str:
    return model.tokenizer.show(range(model.tokenizer.spelled_ids))


class Start:
    """The drafter in `folder`, and the model that it was trained for, which is on the hub or at `model_at`."""

    def __init__(self, folder: Path, target: Target, model_at: Source | None, load: Callable[[Source], Target]) -> None:
        stored = read_json(folder / DRAFTER_CONFIG)
        self.same_model = is_for(stored["target"], target)
        device = target.network.embedding.device
        name = stored["target"]["name"]
        if not (self.same_model or model_at or "/" in name):
            raise ValueError(f"the drafter in {folder} is for another model: give {name}'s folder as start_model")
        self.model = target if self.same_model else load(model_at or name)
        if spellings(self.model) != spellings(target):
            raise ValueError(f"the drafter in {folder} is for {self.model.name}, whose tokens are not {target.name}'s")
        self.drafter = load_drafter(folder, self.model).to(device)
        self.network = self.model.network
        self.drafter.borrow(self.network.embedding, self.network.output_weight)
        self.record = {key: stored[key] for key in ("target", "recipe", "training", "start") if key in stored}
        self.hash = hashlib.sha256((folder / DRAFTER_WEIGHTS).read_bytes()).hexdigest()

    def require_shape(self, recipe: DrafterRecipe) -> None:
        own = self.drafter.config
        if bool(own.taps) != recipe.states:
            raise ValueError(f"the start has states={bool(own.taps)}, and this drafter has states={recipe.states}")
        if (recipe.width, recipe.layers) != (own.width, own.layers):
            raise ValueError(
                f"the start has width={own.width} and layers={own.layers}, not {recipe.width} and {recipe.layers}"
            )

    def paired_states(self, rows: Sequence[Traces]) -> tuple[Tensor, Tensor]:
        """Return the new model's states and the old one's, at the same tokens of the same texts."""
        new, old = [], []
        for row in rows[:: -(-len(rows) // PAIRED_ROWS)]:
            text = row.following[:-1].tolist()
            session = TappedSession(self.network, self.drafter.config.taps, 1, len(text) + 1)
            session([[self.model.tokenizer.start_id, *text]], [0])  # a trace lacks its first token
            new.append(row.states[1:])
            old.append(session.states[0][1:])
        return torch.cat(new).to(old[0]), torch.cat(old)

    def fit_projections(self, new: Drafter, rows: Sequence[Traces]) -> None:
        old = self.drafter
        tokens = new.shortlist
        for name in ("from_token", "from_guess"):
            getattr(new, name).copy_(least_squares(new.embed(tokens), old.embed(tokens) @ getattr(old, name).T))
        outputs = standardized(self.network.output_weight[tokens].float()) @ old.to_token.T
        new.to_token.copy_(least_squares(new.shortlisted, outputs))
        if new.from_states is not None and old.from_states is not None:
            new_states, old_states = self.paired_states(rows)
            new.from_states.copy_(least_squares(new.scaled(new_states), old.scaled(old_states) @ old.from_states.T))

    @torch.no_grad()
    def lend(self, new: Drafter, rows: Sequence[Traces]) -> None:
        """`new` keeps its own shortlist, and may have a longer block or gain a sequential head or a pointer."""
        old = self.drafter
        weights = old.state_dict()
        weights["slots"] = old.slots[:, torch.arange(new.config.block_size).clamp_max(old.config.block_size - 1)]
        own = ["shortlist", "bias", *(() if self.same_model else ("state_moments", *PROJECTIONS))]
        new.load_state_dict({name: each for name, each in weights.items() if name not in own}, strict=False)
        kept = torch.isin(old.shortlist, new.shortlist)
        new.bias[:-1][torch.isin(new.shortlist, old.shortlist)] = old.bias[:-1][kept]
        new.bias[-1] = old.bias[-1]
        if not self.same_model:
            self.fit_projections(new, rows)
