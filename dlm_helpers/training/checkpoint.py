"""A checkpoint: a folder of safetensors and JSON, with no pickle. `data/README.md` gives the format."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..common.files import read_tensors, write_atomically
from ..common.settings import NotRegistered
from ..decoding.ngrams import NgramTable
from ..pretrained.encoder import Encoder, EncoderConfig
from ..pretrained.published import Base, with_mask
from ..pretrained.template import ChatTemplate
from ..pretrained.tokenizer import PublishedTokenizer, SpecialIds
from ..tasks.base import task
from ..text.tokenizer import Tokenizer
from ..transformer.adapters import adapter_shapes, merge
from ..transformer.backbone import Transformer
from ..transformer.config import TransformerConfig
from .networks import CustomConfig, CustomNetwork
from .recipe import Recipe

Stored = TypeVar("Stored")
NetworkConfig = TransformerConfig | EncoderConfig | CustomConfig

FORMAT = 1
# Keys that were added within this format. Their defaults are what a checkpoint without them was trained with.
OPTIONAL_KEYS = {"untied", "qkv_bias", "shifted", "rope_stretch", "pretrained", "positions", "accumulate"}
OPTIONAL_KEYS |= {"lora", "start", "ar_steps", "config", "qk_norm", "head_dim", "keep", "sequential", "in_order"}
OPTIONAL_KEYS |= {"pointer", "tool_source", "self_conditioning", "rollout", "mask_share", "network"}
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
NGRAMS = "ngrams.safetensors"
RESUME = "resume.safetensors"
NO_PROMPTS = torch.empty(0, dtype=torch.long)
PROMPTS = "prompts"  # the name of one of a run's private tensors; the others are its n-grams


def empty_network(config: NetworkConfig) -> Transformer | Encoder | CustomNetwork:
    if isinstance(config, CustomConfig):
        return CustomNetwork(config)
    return Encoder(config) if isinstance(config, EncoderConfig) else Transformer(config, seed=None)


@dataclass(frozen=True)
class Checkpoint:
    """Holds a trained model as it is stored: its weights, tokenizer, recipe and record of training."""

    config: NetworkConfig
    weights: dict[str, Tensor]
    tokenizer: Tokenizer
    ngrams: NgramTable
    recipe: Recipe
    training: dict[str, Any]  # the data's source and hash, the time taken, and the held-out curve
    base: Base | None = None  # with one, `weights` are only the adapters
    prompts: Tensor = NO_PROMPTS  # the `prompt_key` of all that it, or a run before it, was trained on

    @property
    def fingerprint(self) -> str:
        """Hash all the stored weights, with any base's fingerprint. Merged weights would depend on the processor."""
        digest = hashlib.sha256(self.base.fingerprint.encode() if self.base else b"")
        for name in sorted(self.weights):
            digest.update(self.weights[name].to("cpu", torch.float16).contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def network(self) -> Transformer | Encoder | CustomNetwork:
        """Build the frozen network, with any adapters merged into their base."""
        if self.base:
            published = self.base.load(torch.device("cpu"))
            if published.causal:
                published = with_mask(published, shifted=self.recipe.full_attention)
            assert isinstance(published.network, Transformer)
            return merge(published.network, self.weights, self.tokenizer.mask_id)
        network = empty_network(self.config)
        network.load_state_dict(self.weights)
        return network.requires_grad_(False).eval()


def total_positions(training: dict[str, Any]) -> int:
    """Return a model's compute, including that of the runs that it started from."""
    return int(training.get("positions", 0) + training.get("earlier_positions", 0))


def pack_ngrams(table: NgramTable, vocab_size: int) -> dict[str, Tensor]:
    """Return a table as one tensor for each context length, whose rows are a context and its next token."""
    rows: dict[str, list[tuple[int, ...]]] = {}
    for context, token in table.items():
        rows.setdefault(str(len(context)), []).append((*context, token))
    dtype = torch.int16 if vocab_size <= 2**15 else torch.int32
    return {size: torch.tensor(entries, dtype=dtype) for size, entries in rows.items()}


def has_public_data(recipe: Recipe) -> bool:
    """Return whether a recipe trains on this package's own data, whose n-grams may be shared."""
    return type(task(recipe.task)).__module__.startswith("dlm_helpers.") if recipe.task else recipe.file is None


def private_tensors(folder: Path) -> dict[str, Tensor]:
    """Return a run's prompt hashes and n-grams. A model that was shared without its resume file has none."""
    try:
        with safe_open(folder / RESUME, "pt") as file:
            names = [name for name in file.keys() if name.startswith("private/")]  # noqa: SIM118
            return {name.removeprefix("private/"): file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError):  # the model is whole without it
        return {}


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Replace each file atomically, the configuration last. A run's shapes never change, so any mix of saves loads."""
    weights = {
        name: tensor.to("cpu", torch.float16 if tensor.is_floating_point() else None, copy=True)
        for name, tensor in checkpoint.weights.items()
    }
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise FloatingPointError(f"the weights are not finite in fp16, so {folder} was left as it was")
    recipe = asdict(checkpoint.recipe.as_stored())
    config = {"format": FORMAT, "network": asdict(checkpoint.config), "recipe": recipe, "training": checkpoint.training}
    if isinstance(checkpoint.tokenizer, PublishedTokenizer):
        config["special_ids"] = asdict(checkpoint.tokenizer.ids)
        if checkpoint.tokenizer.template:
            config["chat_template"] = asdict(checkpoint.tokenizer.template)
    folder.mkdir(parents=True, exist_ok=True)
    if checkpoint.base:
        config["base"] = asdict(checkpoint.base)
    else:
        write_atomically(folder / TOKENIZER, checkpoint.tokenizer.to_json().encode())
    if has_public_data(checkpoint.recipe):
        ngrams = pack_ngrams(checkpoint.ngrams, checkpoint.config.vocab_size)
        write_atomically(folder / NGRAMS, safetensors.torch.save(ngrams))
    write_atomically(folder / WEIGHTS, safetensors.torch.save(weights))
    write_atomically(folder / CONFIG, json.dumps(config, indent=1).encode() + b"\n")


def newer_format(version: object, path: Path, newest: int = FORMAT) -> ValueError:
    return ValueError(f"{path} has format {version!r}, and this version reads format {newest}: upgrade dlm_helpers")


def from_fields(kind: type[Stored], stored: dict[str, Any]) -> Stored:
    """Build a dataclass from stored keys. A missing one is an error, since its default may not suit the weights."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: stored[name] for name in names if name in stored or name not in OPTIONAL_KEYS})


class StoredConfig(NamedTuple):
    """Holds the parsed contents of `config.json`."""

    network: NetworkConfig
    recipe: Recipe
    training: dict[str, Any]
    ids: SpecialIds | None
    template: ChatTemplate | None
    base: Base | None


def read_config(path: Path) -> StoredConfig:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not a checkpoint: it has no {path.name}")
    try:
        config = json.loads(path.read_bytes())
        if config["format"] == FORMAT:
            network = config["network"]
            recipe = config["recipe"]
            kind: Any = (
                EncoderConfig if "settings" in network else CustomConfig if "kind" in network else TransformerConfig
            )
            ids = from_fields(SpecialIds, config["special_ids"]) if recipe.get("pretrained") else None
            template = from_fields(ChatTemplate, config["chat_template"]) if "chat_template" in config else None
            base = from_fields(Base, config["base"]) if recipe.get("lora") else None
            shape = from_fields(kind, network)
            return StoredConfig(shape, from_fields(Recipe, recipe), config["training"], ids, template, base)
    except NotRegistered as error:
        raise NotRegistered(f"{path} needs code of yours, which has not been run: {error}") from None
    except KeyError as error:
        raise ValueError(f"{path} lacks the key {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    raise newer_format(config["format"], path)


def shapes_of(network: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in network.state_dict().items()}


def expected_shapes(config: StoredConfig) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        network = empty_network(config.network)
    if config.recipe.lora and isinstance(network, Transformer):
        return adapter_shapes(network, config.recipe.lora)
    return shapes_of(network)


def read_weights(path: Path, expected: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Read weights, and raise an error unless they are finite and have the `expected` names and shapes."""
    weights, _ = read_tensors(path)
    for name in sorted(expected.keys() | weights.keys()):
        if name not in weights or name not in expected:
            raise ValueError(f"{path} {'has the unexpected' if name in weights else 'lacks the'} tensor {name}")
        if weights[name].shape != expected[name]:
            raise ValueError(f"{path}: {name} is {tuple(weights[name].shape)}, but {CONFIG} implies {expected[name]}")
        if not weights[name].isfinite().all():
            raise ValueError(f"{path}: {name} holds values that are not finite")
    return weights


def read_tokenizer(path: Path, config: StoredConfig) -> Tokenizer:
    raw = path.read_bytes()
    try:
        source = raw.decode("utf-8-sig")
        tokenizer = (
            PublishedTokenizer(source, config.ids, config.template) if config.ids else Tokenizer.from_json(source)
        )
    except Exception as error:  # tokenizers raises a bare Exception
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if tokenizer.vocab_size != config.network.vocab_size:
        raise ValueError(f"{path} has {tokenizer.vocab_size} ids, but the network has {config.network.vocab_size}")
    return tokenizer


def load_checkpoint(folder: Path, base_at: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Read the checkpoint in `folder`. `base_at` says where the base model of its adapters has moved to."""
    config = read_config(folder / CONFIG)
    weights = read_weights(folder / WEIGHTS, expected_shapes(config))
    base = config.base.moved_to(base_at) if config.base and base_at else config.base
    if base and config.ids:
        tokenizer: Tokenizer = PublishedTokenizer(base.tokenizer_json(), config.ids, config.template)
    else:
        tokenizer = read_tokenizer(folder / TOKENIZER, config)
    private = private_tensors(folder)
    prompts = private.pop(PROMPTS, NO_PROMPTS)
    has_file = has_public_data(config.recipe) or (folder / NGRAMS).exists()
    packed = read_tensors(folder / NGRAMS)[0] if has_file else private
    ngrams = {tuple(row[:-1]): row[-1] for rows in packed.values() for row in rows.tolist()}
    return Checkpoint(config.network, weights, tokenizer, ngrams, config.recipe, config.training, base, prompts)
