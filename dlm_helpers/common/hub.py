"""What models and data sets from the Hugging Face hub have in common."""

import re
import warnings
from importlib.util import find_spec
from pathlib import Path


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
