"""Downloads a published model's files, and reads its weights without running any code that comes with them."""

import glob
import sys
from contextlib import nullcontext
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..common.files import read_json
from ..common.hub import require_extra

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_EXTRAS = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
FILES = [CONFIG, "generation_config.json", WEIGHTS, INDEX, *TOKENIZERS, *TOKENIZER_EXTRAS, *TEMPLATES]


def cached_model(name: str, revision: str | None) -> Path | None:
    """Return a model's folder in the hub's cache, if its weights and its tokenizer are there. It makes no request."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(config := try_to_load_from_cache(name, CONFIG, revision=revision), str):
        return None
    folder = Path(config).parent
    has_tokenizer = any((folder / file).is_file() for file in TOKENIZERS)
    return folder if has_tokenizer and all((folder / file).is_file() for file in weight_files(folder)) else None


def download(name: str, files: list[str], revision: str | None = None) -> Path:
    """Fetch files into the hub's cache, and return their folder."""
    require_extra()
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    try:
        weights = (file for file in files if file.endswith("safetensors"))
        cached = any(isinstance(try_to_load_from_cache(name, file), str) for file in weights)
        show_progress = files != [CONFIG] and not cached and sys.stderr.isatty()
        with nullcontext() if show_progress else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except Exception as error:  # the client raises its own errors and its HTTP library's
        reason = str(error).strip().partition("\n")[0][:200]
        raise ConnectionError(
            f"{name!r} is not a folder, and could not be downloaded from the Hugging Face hub. Check the name, the "
            f"network, and your access if the model is gated. ({type(error).__name__}: {reason})"
        ) from None


def is_published(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and "model_type" in read_json(folder / CONFIG)


def weight_files(folder: Path) -> list[str]:
    """List the files of weights. As in `transformers`, one whole file is preferred to an index of shards."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ValueError(f"{folder / INDEX} is damaged: it has no weight_map of file names")
    return sorted({Path(name).name for name in shards.values()})


def download_model(name: str, revision: str | None) -> Path:
    """Fetch a model's configuration, tokenizer and safetensors weights, and return their folder."""
    folder = download(name, FILES, revision)
    if (shards := weight_files(folder)) == [WEIGHTS]:
        return folder
    return download(name, [glob.escape(shard) for shard in shards if shard.endswith(".safetensors")], revision)


class Weights:
    """Reads tensors from one file or from several shards. A file is mapped only while it is in use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = dict[str, Path]()
        for path in (folder / name for name in weight_files(folder)):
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
