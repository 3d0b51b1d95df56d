"""Loading a model: one of ours, or a published one."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..common.devices import Device, resolve_device, resolve_dtype, wants_int8
from ..common.hub import is_hub_name
from ..common.shipped import CHECKPOINTS, DRAFTED_CHECKPOINTS, DRAFTERS, find_checkpoint
from ..decoding.checks import require_flags
from ..drafter.files import DRAFTER_CONFIG, Target, load_drafter, shipped_drafter
from ..pretrained.hub import is_published
from ..pretrained.layouts import NO_OVERRIDES, Overrides, Pattern
from ..pretrained.published import Published, load_published, whole_fingerprint
from ..training.checkpoint import Checkpoint, empty_network, load_checkpoint
from ..training.defaults import recipe_for
from ..training.recipe import Recipe
from .model import Model
from .quantized import int8_parts
from .runners import Parts

Source = str | os.PathLike[str]
OBJECTIVE_OF = {"causal": "ar", "block": "block", "full": "mdlm"}  # by a published model's attention


def parts_of(stored: Checkpoint, device: torch.device, dtype: torch.dtype) -> Parts:
    if device.type == "meta":
        with device:
            network = empty_network(stored.config).requires_grad_(False)
    else:
        network = stored.network().to(device, dtype)
    return Parts(network, stored.tokenizer, stored.recipe, stored.training, stored.ngrams, prompts=stored.prompts)


def own_parts(folder: Path, device: torch.device, dtype: torch.dtype, base: Source | None) -> Parts:
    if (folder / DRAFTER_CONFIG).exists():
        raise ValueError(f"{folder} holds a drafter: load its model, with drafter= naming this folder")
    stored = load_checkpoint(folder, base)
    return replace(parts_of(stored, device, dtype), name=folder.resolve().name, fingerprint=stored.fingerprint)


def recipe_of(published: Published) -> Recipe:
    family = published.family
    settings: dict[str, Any] = {"objective": OBJECTIVE_OF[family.attention], "pretrained": published.name}
    if family.block_size:
        settings |= {"block_size": family.block_size, "context": max(family.block_size, Recipe.context)}
    return recipe_for(None, settings)


def load_parts(
    source: Source,
    device: torch.device,
    dtype: Any,
    base: Source | None = None,
    revision: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> Parts:
    """Load a model of ours or a published one, without any drafter."""
    if not (is_hub_name(source) or is_published(folder := find_checkpoint(source))):
        if overrides != NO_OVERRIDES:
            raise ValueError(f"mask_id, attention, block_size and shifted are for a published model, not {source}")
        return own_parts(folder, device, resolve_dtype(dtype, device), base)
    published = load_published(source, device, resolve_dtype(dtype, device), dtype is None, revision, overrides)
    if published.family.by_dllm and not overrides.attention:
        raise ValueError(
            f"the dllm project saves its MDLM and BD3LM models alike, so say which {published.name} is: give "
            "attention='full' for an MDLM, or attention='block' for a BD3LM"
        )
    parts = Parts(published.network, published.tokenizer, recipe_of(published), {})
    return replace(parts, name=published.name, fingerprint=published.fingerprint, files=published.files)


def target_of(parts: Parts) -> Target:
    """Describe the model as a drafter's target, which must be causal."""
    if not parts.recipe.causal:
        raise ValueError(f"{parts.name} is not a causal model, so it cannot verify a drafter's drafts")
    known = parts.fingerprint if parts.training else parts.whole_fingerprint
    whole = cache(lambda: known or whole_fingerprint(parts.network))
    return Target(parts.name, parts.network, parts.tokenizer, parts.fingerprint, whole)


def usual_drafter(source: Source, parts: Parts, target: Target | None) -> Path | None:
    """Return the shipped drafter that this name stands for, or that was trained for these published weights."""
    if isinstance(source, str) and source in DRAFTED_CHECKPOINTS:
        return DRAFTERS / source
    return shipped_drafter(target) if target and not parts.training else None


def load(
    source: Source,
    device: Device = None,
    compile: bool = False,
    dtype: str | torch.dtype | None = None,
    drafter: Source | None = None,
    base: Source | None = None,
    *,
    revision: str | None = None,
    mask_id: int | None = None,
    attention: Pattern | None = None,
    block_size: int | None = None,
    shifted: bool | None = None,
) -> Model:
    """Load a shipped checkpoint by name, a folder, or a hub name. `./name`, or any `Path`, always means the folder.

    Args:
        dtype: "float32", "float16", "bfloat16" or "int8". The default is bf16 on a GPU that supports it, fp16 on an
            older one, and otherwise fp32. On a CPU, published half-precision files over 2 GB stay in bf16.
        base: Where the published model under a run's adapters is, if it has moved.
        revision: A branch, tag or commit on the hub. A cached model loads with no request, so give a commit to get a
            newer one. A failed download is a `ConnectionError`.
        attention: "causal", "block" or "full". A diffusion model with a causal family's `model_type` needs it.
        mask_id, block_size: For a published configuration that lacks them. Blocks count from the first token, whereas
            dllm's sampler counts from the prompt's end.
        shifted: Position i is predicted at i - 1. It is refused under block attention.

    A published model's sampling defaults are ignored, and it counts as a base model if its texts do not end as its
    template's answers do. Conversations are rendered as in `transformers`, in prompts and in training, by the
    `tool_use` template if there are tools. If a template has no role for tools, the user reports their results; if it
    drops any other message, that is an error.

    On x86-64, an fp32 model of width 512 or more and up to two billion weights keeps a packed copy, which doubles its
    memory. Later changes to `model.network` reach neither that copy nor a compiled build. Call `.contiguous()` on a
    loaded network's matrices before saving them with `safetensors`.

    The model also has `tokenizer`, `device`, `dtype`, `recipe`, `training`, `task`, `takes_messages`, `takes_history`
    and `runner`. It can be pickled, unless it is compiled or int8.
    """
    overrides = Overrides(mask_id=mask_id, attention=attention, block_size=block_size, shifted=shifted)
    if revision is not None and not (isinstance(revision, str) and revision and is_hub_name(source)):
        raise ValueError(f"revision is a branch, tag or commit of a hub model, not {revision!r} of {source}")
    require_flags(compile=compile)
    int8 = wants_int8(dtype)
    chosen = resolve_device("cpu" if int8 and device is None else device)
    if int8 and (chosen.type != "cpu" or compile):
        raise ValueError("dtype='int8' has kernels of its own for the CPU, so it takes no other device and no compile")
    for name, value in (("drafter", drafter), ("base", base)):
        if value is not None and not isinstance(value, str | os.PathLike):
            raise ValueError(f"{name} must be a folder, not {value!r}")
    if int8:
        # The floats may be loaded much later, when the working directory has changed.
        source_now = source if is_hub_name(source) else find_checkpoint(source).resolve()
        base_now = base if base is None or is_hub_name(base) else Path(base).expanduser().resolve()
        parts = int8_parts(lambda on: load_parts(source_now, on, None, base_now, revision, overrides))
    else:
        parts = load_parts(source, chosen, dtype, base, revision, overrides)
    target = target_of(parts) if parts.recipe.causal else None
    if folder := usual_drafter(source, parts, target) if drafter is None else Path(drafter).expanduser():
        parts = replace(parts, drafter=load_drafter(folder, target or target_of(parts)))
    if base is not None and not parts.recipe.lora:
        raise ValueError(f"base is for a run with adapters, and {source} has none")
    return Model(parts, chosen, compile, int8)


def twin_folder(folder: Source) -> Path:
    path = Path(os.path.abspath(Path(folder).expanduser()))
    return path.with_name(f"{path.name}-ar")


def twin_of(model: Source) -> Source | None:
    """Return the name or folder with "-ar" added, if that model exists."""
    if isinstance(model, str) and (CHECKPOINTS / f"{model}-ar").is_dir() and Path(model).name == model:
        return f"{model}-ar"
    return folder if (folder := twin_folder(model)).is_dir() else None
