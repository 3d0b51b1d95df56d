"""The backbone and its KV cache. This folder needs only torch, and works when copied alone."""

from .backbone import Transformer
from .config import TransformerConfig
from .fast.compiled import CompiledRunner
from .fast.graphs import GraphRunner
from .llama import llama_config, llama_weights
from .session import Runner

__all__ = [
    "CompiledRunner",
    "GraphRunner",
    "Runner",
    "Transformer",
    "TransformerConfig",
    "llama_config",
    "llama_weights",
]
