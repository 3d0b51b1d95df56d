"""Telling a Hugging Face hub name from a path, and preparing to import Hugging Face's libraries."""

import re
import warnings
from importlib.util import find_spec
from pathlib import Path

USUAL_FOLDER = re.compile(
    r"(run|dataset|model|checkpoint|ckpt|drafter|out|output|result|experiment|input|file|doc|text|download)s?"
    r"|data|corpus|weights|saved|train|test|tmp|temp",
    re.I,
)
FILE_SUFFIX = re.compile(
    r"\.(csv|tsv|xlsx?|(nd)?json(l|lines)?|parquet|txt|md|py|html?|gz|bz2|xz|zip|safetensors)$", re.I
)


def import_tqdm_quietly() -> None:
    """Import `tqdm.auto` silently. Hugging Face's libraries import it, and it warns in a notebook with no widgets."""
    with warnings.catch_warnings(action="ignore"):
        import tqdm.auto  # noqa: F401


def require_extra(package: str = "transformers", who: str = "published models need", extra: str = "pretrained") -> None:
    """Raise unless `package`, which that `extra` installs, can be imported. `who` opens the message."""
    import_tqdm_quietly()
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"{who} {package}: install the extra, as in pip install '.[{extra}]'", name=package)


def is_hub_name(source: object) -> bool:
    """Return whether this is a string such as `owner/model` that does not look like a path, which must not be sent."""
    named = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)", source, re.ASCII)
    if not named:
        return False
    return not (Path(named[1]).is_dir() or USUAL_FOLDER.fullmatch(named[1]) or FILE_SUFFIX.search(named[2]))
