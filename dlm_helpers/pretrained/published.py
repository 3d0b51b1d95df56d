"""Loads a published model and its tokenizer, and finds it again for the adapters that were trained on it."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..common.cache import cached_folder, hash_files
from ..common.files import read_json
from ..common.hub import is_hub_name, require_extra
from ..common.shipped import cache_folder
from ..text import Tokenizer
from ..transformer import Transformer, TransformerConfig
from .encoder import ENCODERS, Encoder, EncoderConfig, quietly
from .hub import CONFIG, FILES, TOKENIZERS, WEIGHTS, Weights, cached_model, download, download_model
from .layouts import (
    FAMILIES,
    NO_OVERRIDES,
    Family,
    Overrides,
    Settings,
    backbone_config,
    family_of,
    has_own_head,
    named_parts,
    read_backbone,
)
from .template import ChatTemplate
from .tokenizer import PublishedTokenizer, SpecialIds

LARGE = 2e9  # bytes of files, above which weights are not widened to fp32 unless that is asked for
END_OF_TURN = ("<|eot_id|>", "<|im_end|>")  # a diffusion model's configuration may name only the end of a text
ENCODER = Family("encoder", "full")
NO_THINKING = "{%- set enable_thinking = enable_thinking | default(false) %}"


@dataclass(frozen=True)
class Published:
    """Holds a loaded model."""

    name: str
    network: Transformer | Encoder
    tokenizer: PublishedTokenizer
    family: Family
    fingerprint: str  # of a few weights, at any precision. `whole_fingerprint` covers all
    revision: str | None = None  # the hub's commit
    files: frozenset[Path] = frozenset()  # of its weights

    @property
    def causal(self) -> bool:
        return self.family.attention == "causal"


class Configuration(NamedTuple):
    settings: Settings
    family: Family
    shape: TransformerConfig | None  # None for an encoder


def read_settings(folder: Path, name: str, overrides: Overrides = NO_OVERRIDES) -> Configuration:
    """Read a model's config.json, and refuse an architecture or a variant that is not supported."""
    settings = read_json(folder / CONFIG)
    families = (*FAMILIES, *ENCODERS)
    if (family := settings.get("model_type")) not in families:
        raise ValueError(f"{name} has the architecture {family!r}, which is not supported: only {', '.join(families)}")
    if settings.get("quantization_config") or settings.get("quantization"):
        raise ValueError(f"{name} is quantized, which is not supported; use its bf16, fp16 or fp32 weights")
    if family in ENCODERS:
        if overrides != NO_OVERRIDES:
            raise ValueError(f"{name} is an encoder, whose mask, attention and logits are as its files say")
        return Configuration(settings, ENCODER, None)
    if overrides.mask_id is not None:
        settings["mask_token_id"] = int(overrides.mask_id)
    try:
        found = family_of(settings, overrides)
        return Configuration(settings, found, backbone_config(settings, found))
    except ValueError as error:
        raise ValueError(f"cannot use the {CONFIG} of {name}: {error}") from None


def read_hf_tokenizer(folder: Path, family: str) -> Any:
    """Load the tokenizer with `transformers`, which knows its special tokens and its chat templates."""
    import transformers

    # A diffusion model names code of its own, which `AutoTokenizer` would want to run.
    kind = "AutoTokenizer"
    if family in FAMILIES and FAMILIES[family].attention != "causal":
        kind = "Qwen2Tokenizer" if FAMILIES[family].layers.startswith("qwen") else "PreTrainedTokenizerFast"
    if not any((folder / name).is_file() for name in TOKENIZERS):
        raise FileNotFoundError(f"{folder} has no tokenizer.json")
    try:
        with quietly():
            return getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception
        raise ValueError(f"cannot read the tokenizer in {folder}: {str(error).strip()[:200]}") from None


def read_template(hf: Any) -> ChatTemplate | None:
    """Return the default template, with any that is named for tools. A model thinks only if it is asked to."""
    if not hf.chat_template:
        return None
    plain, with_tools = (
        (NO_THINKING if "enable_thinking" in source else "") + source
        for source in (hf.get_chat_template(), hf.get_chat_template(tools=[]))
    )
    return ChatTemplate(plain, dict(hf.special_tokens_map), None if with_tools == plain else with_tools)


def read_mask_id(hf: Any, settings: Settings, vocab_size: int) -> int:
    mask = hf.mask_token_id if settings.get("mask_token_id") is None else settings["mask_token_id"]
    if not isinstance(mask, int):
        raise ValueError("the model's files do not give the id of a mask token; pass it to load, as mask_id=")
    if not 0 <= mask < vocab_size:
        raise ValueError(f"the mask's id is {mask}, but the network has {vocab_size} ids")
    return mask


def convert_tokenizer(folder: Path, settings: Settings, family: Family, vocab_size: int) -> PublishedTokenizer:
    hf = read_hf_tokenizer(folder, settings["model_type"])
    denoises = family.attention != "causal"
    generation = folder / "generation_config.json"
    if family == ENCODER:
        ends = [hf.sep_token_id]
        start = hf.cls_token_id
        mask = hf.mask_token_id
        if hf.chat_template:  # it has learned to end an answer, perhaps by padding it
            ends += [hf.eos_token_id, hf.pad_token_id]
    else:
        ends = []
        for file in (read_json(generation) if generation.exists() else {}, settings):
            named = file.get("eos_token_id")
            ends += named if isinstance(named, list) else [named]
        ends.append(hf.eos_token_id)
        ends += [hf.added_tokens_encoder.get(spelling) for spelling in END_OF_TURN if denoises]
        start = ends[0] if hf.bos_token_id is None else hf.bos_token_id
        mask = read_mask_id(hf, settings, vocab_size) if denoises else vocab_size
    ends = [end for end in dict.fromkeys(ends) if end is not None]
    if not ends or not all(isinstance(each, int) for each in (*ends, start, mask)):
        raise ValueError(f"the files in {folder} do not give the id of {'a mask' if ends else 'an end'} token")
    if len(hf) > vocab_size:
        raise ValueError(f"the tokenizer in {folder} has {len(hf)} ids, but the network has {vocab_size}")
    # Dream's tokenizer adds no start token, but its makers' examples add one by hand.
    starts_text = hf("a").input_ids[:1] == [start] or settings["model_type"] == "Dream"
    ids = SpecialIds(vocab_size=vocab_size, ends=ends, start=start, starts_text=starts_text, mask=mask)
    return PublishedTokenizer(hf.backend_tokenizer.to_str(), ids, read_template(hf))


def read_tokenizer(folder: Path, settings: Settings, family: Family, vocab_size: int) -> PublishedTokenizer:
    """Read a tokenizer through the cache, since `transformers` takes seconds to import all that it needs for one."""
    convert = partial(convert_tokenizer, folder, settings, family, vocab_size)

    def write(entry: Path) -> None:
        tokenizer = convert()
        template = tokenizer.template and asdict(tokenizer.template)
        stored = {"source": tokenizer.to_json(), "ids": asdict(tokenizer.ids), "template": template}
        (entry / "tokenizer.json").write_bytes(json.dumps(stored).encode())

    files = hash_files(path for pattern in FILES if pattern != WEIGHTS for path in folder.glob(pattern))
    if not (entry := cached_folder((files, settings, family, vocab_size, version("transformers")), write)):
        return convert()
    stored = read_json(entry / "tokenizer.json")
    template = stored["template"] and ChatTemplate(**stored["template"])
    return PublishedTokenizer(stored["source"], SpecialIds(**stored["ids"]), template)


def read_encoder_config(folder: Path, settings: Settings) -> tuple[EncoderConfig, PublishedTokenizer]:
    if not all(isinstance(settings.get(key), int) for key in ("vocab_size", "max_position_embeddings")):
        raise ValueError(f"{folder / CONFIG} lacks vocab_size or max_position_embeddings")
    size = settings["vocab_size"]
    tokenizer = read_tokenizer(folder, settings, ENCODER, size)
    reserved = 3 if "roberta" in settings["model_type"] else 1  # the closing token's, and two that RoBERTa skips
    written_ends = tokenizer.ids.ends if tokenizer.chats else ()
    config = EncoderConfig(
        settings={key: value for key, value in settings.items() if key not in ("auto_map", "_name_or_path")},
        vocab_size=size,
        context=settings["max_position_embeddings"] - reserved,
        closing_id=tokenizer.end_id,
        never=[token for token in range(size) if not tokenizer.is_text(token) and token not in written_ends],
    )
    return config, tokenizer


def partial_hash(tensors: Iterable[torch.Tensor]) -> str:
    """Hash the first 64 rows of each tensor, rounded to bf16."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach()[:64].bfloat16().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def find_published(
    source: str | os.PathLike[str], revision: str | None = None, overrides: Overrides = NO_OVERRIDES
) -> tuple[str, Path]:
    """Return a model's name and its folder, downloading it if need be."""
    require_extra()
    if is_hub_name(source):
        name = str(source)
        if cached := cached_model(name, revision):
            return name, cached
        read_settings(download(name, [CONFIG], revision), name, overrides)  # refuse before fetching gigabytes
        return name, download_model(name, revision)
    if not (folder := Path(source).expanduser()).is_dir():
        raise FileNotFoundError(f"{os.fspath(source)!r} is neither a folder nor a hub name, such as 'owner/model'")
    return folder.resolve().name, folder


def read_without_weights(source: str, revision: str | None = None) -> tuple[Tokenizer, int, bool]:
    """Return a model's tokenizer, its context, and whether it is causal."""
    name, folder = find_published(source, revision)
    settings, family, shape = read_settings(folder, name)
    if shape is None:
        config, tokenizer = read_encoder_config(folder, settings)
        return tokenizer, config.context, False
    return read_tokenizer(folder, settings, family, shape.vocab_size), shape.context, family.attention == "causal"


def load_published(
    source: str | os.PathLike[str],
    device: torch.device,
    dtype: torch.dtype,
    keep_large_in_bf16: bool = False,
    revision: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> Published:
    """Load a model from a folder or the hub.

    With `keep_large_in_bf16`, a large model that is stored in half precision gets bf16 in place of fp32.
    """
    name, folder = find_published(source, revision, overrides)
    settings, family, shape = read_settings(folder, name, overrides)
    weights = Weights(folder)
    if shape is None:
        config, tokenizer = read_encoder_config(folder, settings)
        encoder = Encoder(config, folder).requires_grad_(False)
        fingerprint = partial_hash(list(encoder.parameters())[-8:])
        return Published(name, encoder.to(device, dtype), tokenizer, family, fingerprint)
    tokenizer = read_tokenizer(folder, settings, family, shape.vocab_size)
    narrow = settings.get("dtype", settings.get("torch_dtype", "bfloat16")) != "float32"
    if keep_large_in_bf16 and narrow and sum(path.stat().st_size for path in set(weights.files.values())) > LARGE:
        dtype = torch.bfloat16 if dtype == torch.float32 else dtype
    shape = replace(shape, untied=has_own_head(weights, shape))
    network = read_backbone(weights, shape, family.layers, device, dtype)
    commit = folder.name if is_hub_name(source) else None  # the cache names a snapshot after it
    last = list(named_parts(network, family.layers))[-4:]
    fingerprint = partial_hash(weights.read(key, tuple(part.shape)) for key, part in last)
    return Published(name, network, tokenizer, family, fingerprint, commit, frozenset(weights.files.values()))


def with_mask(published: Published, shifted: bool) -> Published:
    """Give a causal model one more id, the mask, whose embedding starts as the mean of the others."""
    old = published.network
    assert isinstance(old, Transformer)
    config = replace(old.config, vocab_size=old.config.vocab_size + 1, input_only=1, shifted=shifted)
    with torch.device("meta"):
        network = Transformer(config, seed=None)
    embedding = torch.cat([old.embedding, old.embedding.mean(0, keepdim=True)])
    network.load_state_dict(old.state_dict() | {"embedding": embedding}, assign=True)
    ids = replace(published.tokenizer.ids, vocab_size=config.vocab_size)
    tokenizer = PublishedTokenizer(published.tokenizer.to_json(), ids, published.tokenizer.template)
    return replace(published, network=network.requires_grad_(False), tokenizer=tokenizer)


@dataclass(frozen=True)
class Base:
    """Identifies the published model under a run's adapters, since the run does not store its weights."""

    name: str  # the hub's name, or the folder's. Some stored runs have the folder's whole path
    revision: str | None  # the hub's commit
    fingerprint: str

    @classmethod
    def of(cls, source: str, published: Published) -> "Base":
        base = cls(source, published.revision, whole_fingerprint(published.network))
        if is_hub_name(source):
            return base
        base.moved_to(source).remember()
        return replace(base, name=published.name)

    @property
    def path_file(self) -> Path:
        """Return the file that says where this machine has the model. A run may be shared, so it holds no path."""
        return cache_folder() / "bases" / hashlib.sha256(self.fingerprint.encode()).hexdigest()[:24]

    def remember(self) -> None:
        with suppress(OSError):  # without it, `load` asks for the folder
            self.path_file.parent.mkdir(parents=True, exist_ok=True)
            self.path_file.write_bytes(os.fsencode(self.name))

    def moved_to(self, source: str | os.PathLike[str]) -> "Base":
        name = source if is_hub_name(source) else Path(source).expanduser().resolve()
        return Base(str(name), None, self.fingerprint)

    def source(self) -> str:
        """Return the hub name or the folder from which the model can be loaded."""
        noted = os.fsdecode(self.path_file.read_bytes()) if self.path_file.is_file() else self.name
        for name in (self.name, noted):
            if is_hub_name(name) or (Path(name).is_absolute() and Path(name).is_dir()):
                return name
        raise FileNotFoundError(f"these adapters need their base model, which is not in {noted}; give base=")

    def tokenizer_json(self) -> str:
        return read_without_weights(self.source(), self.revision)[0].to_json()

    def load(self, device: torch.device) -> Published:
        """Load the model in fp32, so that merging adapters loses nothing, and check its fingerprint."""
        published = load_published(self.source(), device, torch.float32, revision=self.revision)
        if (found := whole_fingerprint(published.network)) != self.fingerprint:
            raise ValueError(
                f"these adapters were trained on another base model: its fingerprint was {self.fingerprint}, and that "
                f"of {self.name} is {found}. Give the right one as base="
            )
        if Path(self.name).is_absolute() and Path(self.name).is_dir():
            self.remember()
        return published


def whole_fingerprint(network: nn.Module) -> str:
    """Hash every weight, rounded to bf16, so that a copy in another precision is the same model."""
    digest = hashlib.sha256()
    for weight in network.parameters():
        digest.update(weight.detach().to("cpu", torch.bfloat16).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
