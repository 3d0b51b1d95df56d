"""A published model's files: fetching them, and reading them without running any code that comes with them."""

import json
import re
import sys
import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
FILES = [
    *(CONFIG, "generation_config.json", WEIGHTS, INDEX, "model-*.safetensors", "chat_template.jinja"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
]


def settle_progress_bars() -> None:
    """Hugging Face's libraries import this, which in a notebook with no widgets warns about them."""
    with warnings.catch_warnings(action="ignore"):
        import tqdm.auto  # noqa: F401


def require_extra(package: str = "transformers", who: str = "published models need") -> None:
    settle_progress_bars()
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{who} {package}: install the extra, as in pip install '.[pretrained]'", name=package
        )


def is_hub_name(source: object) -> bool:
    """A string such as `owner/model`, unless there is a folder `owner` here: a mistyped path stays on this machine."""
    named = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source, re.ASCII)
    return bool(named and not Path(named[1]).is_dir())


def download(name: str, files: list[str], revision: str | None = None) -> Path:
    """The folder in the hub's cache. With no network, an earlier download serves."""
    require_extra()
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    try:
        fetched = any(isinstance(try_to_load_from_cache(name, file), str) for file in (WEIGHTS, INDEX))
        watched = WEIGHTS in files and not fetched and sys.stderr.isatty()
        with nullcontext() if watched else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except Exception as error:  # the client raises its own errors and its HTTP library's
        reason = str(error).strip().partition("\n")[0][:200]
        raise ConnectionError(
            f"{name!r} is not a folder, and could not be downloaded from the Hugging Face hub. Check the name, the "
            f"network, and your access if the model is gated. ({type(error).__name__}: {reason})"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it does not hold a JSON object")
    return content


def is_published(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and "model_type" in read_json(folder / CONFIG)


class Weights:
    """The tensors of one file or of several shards. Each is mapped only while it is in use."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, dict[str, Path]()
        shards = read_json(folder / INDEX).get("weight_map") if (folder / INDEX).exists() else {"": WEIGHTS}
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise ValueError(f"{folder / INDEX} is damaged: it has no weight_map of file names")
        for path in sorted({folder / Path(name).name for name in shards.values()}):
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing. Only safetensors weights are read, never a pickle.")
            try:
                with safe_open(path, "pt") as file:
                    self.files |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or cut short: {error}") from None

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.files:
            raise ValueError(f"the weights in {self.folder} lack the tensor {name}")
        with safe_open(self.files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"{self.files[name]}: {name} is {tuple(tensor.shape)}, but {CONFIG} implies {shape}")
        return tensor
