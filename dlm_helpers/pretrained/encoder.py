"""Wraps a masked language model of `transformers`, such as ModernBERT, so that it is called as our backbone is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.hub import require_extra

ENCODERS = ("modernbert", "bert", "roberta", "xlm-roberta", "distilbert")
UNLIKELY = -30.0  # a finite logit, so that a text with an unknown character still has a score


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    settings: dict[str, Any]  # its own config.json
    vocab_size: int
    context: int
    closing_id: int  # such as [SEP]: the encoder has always seen it after a text
    never: list[int]  # ids that it does not write


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the reports and progress bars that `transformers` prints when it loads a model."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


class Encoder(nn.Module):
    """Runs a masked language model. It never uses dropout, so that a training run resumes exactly.

    With no `folder`, the weights are left unset.
    """

    full_attention = True
    block_size = None

    def __init__(self, config: EncoderConfig, folder: Path | None = None) -> None:
        require_extra()
        from transformers import AutoConfig, AutoModelForMaskedLM
        from transformers.initialization import no_init_weights

        super().__init__()
        self.config = config
        own = AutoConfig.for_model(**config.settings)
        options = {"dtype": torch.float32, "trust_remote_code": False}
        with quietly(), torch.random.fork_rng(devices=[]):
            if folder is None:
                with no_init_weights():
                    self.model = AutoModelForMaskedLM.from_config(own, **options).eval()
                self.model.tie_weights()
                return
            self.model, report = AutoModelForMaskedLM.from_pretrained(
                folder,
                config=own,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        if wrong := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
            raise ValueError(f"the weights in {folder} lack {min(wrong)}, or its shape differs from config.json's")

    @property
    def embedding(self) -> Tensor:
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight

    def train(self, mode: bool = True) -> "Encoder":
        self.training = mode
        return self

    def pack(self) -> "Encoder":
        return self

    def forward(
        self,
        tokens: Tensor,
        attention: str | Tensor = "full",
        positions: None = None,
        select: Tensor | None = None,
        t: None = None,
    ) -> Tensor:
        """Map tokens (B, L) to logits (B, L, V), or (N, V) where `select` is True. An attention mask hides padding."""
        if positions is not None or (attention != "full" if isinstance(attention, str) else attention.shape[2] > 1):
            raise ValueError("an encoder has only full attention, and its own positions")
        B, L = tokens.shape
        config = self.config
        lengths = tokens.new_full((B, 1), L) if isinstance(attention, str) else attention[:, 0].sum(-1)
        columns = torch.arange(L + 1, device=tokens.device)
        closed = F.pad(tokens, (0, 1)).masked_fill(columns == lengths, config.closing_id)

        def keep_selected(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
            return (inputs[0][:, :L] if select is None else inputs[0][:, :L][select],)

        with self.model.get_output_embeddings().register_forward_pre_hook(keep_selected):
            logits: Tensor = self.model(input_ids=closed, attention_mask=(columns <= lengths).long()).logits
        return logits.index_fill(-1, torch.tensor(config.never, device=tokens.device), UNLIKELY)
