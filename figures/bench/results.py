"""The files that `dlm bench` writes: one for each kind of hardware."""

import json
import os
import re
from pathlib import Path
from typing import Any

from dlm_helpers.common.files import write_atomically
from dlm_helpers.common.shipped import FIGURES

from .llama_cpp import QUANTIZATIONS

FORMAT = 1
Results = dict[str, Any]  # the format, the hardware, and the parts by name


def machine_name(hardware: dict[str, Any]) -> str:
    if hardware["device"] == "cpu":
        return f"{hardware['processor']}, {hardware['threads']} {'threads' if hardware['threads'] > 1 else 'thread'}"
    return f"{hardware['processor']}, mps" if hardware["device"] == "mps" else str(hardware["device"])


def result_path(out: Path, hardware: dict[str, Any]) -> Path:
    """Return `out` if it is a .json file, or else the file in that folder that is named for the hardware."""
    if out.suffix.lower() == ".json" and not out.is_dir():
        return out
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", machine_name(hardware).lower()))
    return out / f"bench-{'-'.join(words)}.json"


def migrate(parts: dict[str, Any]) -> None:
    """Bring parts that earlier versions wrote to the present layout, in place. No measurement is dropped."""
    if calls := parts.get("calls"):
        calls.setdefault("declined", {})
        for row in calls["rows"].values():
            row.setdefault("same_as_twin", None)
    drafted = parts.get("pretrained")
    if drafted and "dtype" not in drafted:  # it ran in fp32, and kept one rate for all its prompts
        drafted["dtype"] = "fp32"
        for row in (*drafted["greedy"]["rows"].values(), *drafted["sampled"]["rows"].values()):
            row["rates"] = {"all": row["tokens_per_second"]}
        if "llama_cpp" in drafted:
            drafted["llama_cpp_unquantized"] = drafted.pop("llama_cpp")
    for name in ("calls", "pretrained", "pretrained_large"):
        if tuned := parts.get(name, {}).get("llama_cpp"):
            for kind in QUANTIZATIONS:
                tuned[kind].setdefault("max_ngram_size", 2)  # llama-cpp-python's default, before it was tuned


def read_results(path: str | os.PathLike[str]) -> Results:
    """Return a result file's contents, in the present layout."""
    try:
        results = json.loads(Path(path).expanduser().read_bytes())
        if (version := results["format"]) <= FORMAT:
            machine_name(results["hardware"])
            migrate(results["parts"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a result file of `dlm bench`") from None
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, and this version reads up to {FORMAT}; upgrade dlm_helpers")
    return dict(results)


def open_results(path: Path, hardware: dict[str, Any]) -> Results:
    """Return the results that new parts will be added to. Refuse a file that was measured on another set-up."""
    if not path.exists():
        return {"format": FORMAT, "hardware": hardware, "parts": {}}
    results = read_results(path)
    if changed := [key for key, value in hardware.items() if results["hardware"].get(key) != value]:
        raise FileExistsError(
            f"{path} was measured with {changed[0]} {results['hardware'].get(changed[0])}, not {hardware[changed[0]]}; "
            "remove it, or choose another --out"
        )
    return results


def write_results(path: Path, results: Results) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(results, indent=1).encode() + b"\n")


def stored_results() -> dict[str, Results]:
    """Return the committed results, by machine."""
    return {machine_name(each["hardware"]): each for each in map(read_results, sorted(FIGURES.glob("bench-*.json")))}
