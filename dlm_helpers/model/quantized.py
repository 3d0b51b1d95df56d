"""Quantizing a model once. Later starts map its int8 weights from the cache, and leave its floats unread."""

import platform
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..common.cache import cached_folder, hash_files
from ..common.devices import processor_flags
from ..common.files import read_tensors, write_tensors
from ..common.hub import require_extra
from ..pretrained.published import whole_fingerprint
from ..transformer.backbone import Transformer
from .runners import Parts

EMBEDDINGS = "embeddings.safetensors"


def weights_key(parts: Parts) -> object:
    """Return the weights' cache key. A published model's files are hashed; a checkpoint's fingerprint suffices."""
    return parts.fingerprint, hash_files(parts.files), parts.network.config


def processor_kind() -> object:
    """Return the instruction sets or, where the system does not list them, try the kernels that they decide."""
    if flags := processor_flags():
        return platform.machine(), sorted(flags)
    from ..transformer.fast.int8.operators import signed_weights_saturate

    return platform.machine(), signed_weights_saturate()


def int8_parts(load_on: Callable[[torch.device], Parts]) -> Parts:
    """Return a model's parts for the int8 path. `load_on` loads them on a device; on "meta" it loads no weights."""
    require_extra("onnxruntime", "dtype='int8' needs")
    import onnxruntime

    from ..transformer.fast.int8.runner import save_quantized

    parts = load_on(torch.device("meta"))
    network = parts.network
    if not isinstance(network, Transformer) or network.config.timed or network.config.learned_positions:
        raise ValueError(
            "dtype='int8' is for Llama-shaped models: not an encoder, SEDD, one with learned positions, or one with a "
            "network of its own"
        )
    if network.state_width:
        raise ValueError("dtype='int8' cannot be combined with self_conditioning")
    key = weights_key(parts)

    def load_floats() -> Any:
        if weights_key(found := load_on(torch.device("cpu"))) != key:
            raise ValueError(f"the weights of {parts.name} have changed on disk since it was loaded; load it again")
        return found.network

    def write(folder: Path) -> None:
        floats = load_floats()
        save_quantized(floats, folder)
        embeddings = {name: each for name, each in floats.named_parameters() if name in ("embedding", "output")}
        write_tensors(folder / EMBEDDINGS, embeddings, {"whole": whole_fingerprint(floats)})

    if not (folder := cached_folder((key, onnxruntime.__version__, processor_kind()), write)):
        return replace(parts, network=load_floats())
    embeddings, record = read_tensors(folder / EMBEDDINGS, copy=False)
    network.load_state_dict(embeddings, strict=False, assign=True)
    return replace(parts, int8_folder=folder, whole_fingerprint=record["whole"], load_floats=load_floats)
