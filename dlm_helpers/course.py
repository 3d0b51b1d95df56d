"""The plain model that notebook 03 builds and later notebooks extend: its text, its weights, and their export."""

import re
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from . import minimal
from .common.shipped import ROOT
from .transformer import Transformer, TransformerConfig

PLAIN_WEIGHTS = ROOT / "data" / "plain.safetensors"
PLAIN_SHAPE = {"width": 96, "layers": 3, "heads": 4}
PLAIN_STEPS = 20_000  # of `minimal.train`, for the shipped weights


def english() -> tuple[str, str]:
    """Return training and held-out text: the prose paragraphs of the language reference that comes with Python.

    A paragraph's hash decides its side, so other versions of Python hold out the same ones.
    """
    paragraphs = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    # Prose is long, starts with a capital and ends as a sentence does. That leaves out headings, tables and code.
    prose = sorted(each for each in paragraphs if re.fullmatch(r"[A-Z].{60,}[.:]", each) and ">>>" not in each)
    sides: tuple[list[str], list[str]] = ([], [])
    for paragraph in prose:
        plain = " ".join(re.sub(r'[^ -~]|["*]', "", paragraph).split())  # ASCII, without the manual's markup
        sides[zlib.crc32(plain.encode()) % 10 == 0].append(plain)
    return " ".join(sides[0]), " ".join(sides[1])


def encode(text: str) -> Tensor:
    """Return a text's bytes as ids (L,), with the mask for each ░."""
    pieces = [[minimal.MASK] if letter == "░" else letter.encode() for letter in text]
    return torch.tensor([token for piece in pieces for token in piece], dtype=torch.long)


def spell(ids: Tensor | list[int]) -> str:
    """Return the text of ids (L,), with ░ for each mask."""
    pieces = ["░".encode() if token == minimal.MASK else bytes([int(token)]) for token in ids]
    return b"".join(pieces).decode(errors="replace")


def load_plain(path: str | Path = PLAIN_WEIGHTS) -> minimal.Denoiser:
    """Return notebook 03's denoiser, with the shipped weights or with those that a run of that notebook saved."""
    network = minimal.make_denoiser(**PLAIN_SHAPE)
    try:
        network.load_state_dict(load_file(Path(path).expanduser()))
    except (RuntimeError, SafetensorError) as error:
        raise ValueError(f"{path} does not hold the weights of notebook 03's denoiser, with {PLAIN_SHAPE}") from error
    return network


def as_backbone(plain: minimal.Denoiser) -> Transformer:
    """Copy a plain denoiser's weights into the package's network, so that its cached decoders can run them."""
    weights = {name.removesuffix(".weight"): tensor for name, tensor in plain.state_dict().items()}
    for ours, theirs in (("embed", "embedding"), ("norm", "final_norm"), ("head", "output")):
        weights[theirs] = weights.pop(ours)
    vocab_size, width = weights["embedding"].shape
    heads = cast(minimal.Layer, plain.layers[0]).heads
    config = TransformerConfig(
        vocab_size=vocab_size,
        width=width,
        layers=len(plain.layers),
        heads=heads,
        kv_heads=heads,
        mlp_width=weights["layers.0.down"].shape[1],
        rope_theta=100.0,  # the base of `minimal.rotate`
        input_only=1,
        untied=True,
    )
    backbone = Transformer(config, seed=None)
    backbone.load_state_dict(weights)
    return backbone.requires_grad_(False)
