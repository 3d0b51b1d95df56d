"""What every notebook does with its parameters: choose sizes by preset, get its models, and save its results."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from matplotlib.figure import Figure
from PIL import Image

from . import course, minimal
from .common.devices import hardware, resolve_device
from .common.files import new_run_folder
from .common.functions import load_function
from .common.hub import import_tqdm_quietly
from .common.shipped import CHECKPOINTS, DRAFTED_CHECKPOINTS, FIGURES, NOTEBOOKS, PRESETS
from .display import Animation, use_style
from .measure.rows import ROWS_SUFFIX, data_hash, write_rows
from .model import Model, train_drafter
from .model.loading import load
from .model.training import train
from .training.recipes import DRAFTER_STEPS, RECIPES, stages_of

T = TypeVar("T")


def describe_training(objective: str, task: str | None) -> str:
    return f"objective={objective!r} on {f'the {task} task' if task else 'text'}"


class NotebookRun:
    """Holds a notebook's preset, device, seed and output folder. Further `parameters` are saved with its rows."""

    def __init__(
        self, name: str, preset: str, device: str | None, seed: int, output_dir: str | None, **parameters: Any
    ) -> None:
        if preset not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
        self.name = name
        self.preset = preset
        self.device = resolve_device(device)
        self.seed = seed
        beside_notebooks = Path("..") if Path.cwd().resolve() == NOTEBOOKS else Path()
        self.folder = Path(output_dir).expanduser() if output_dir else beside_notebooks / new_run_folder(name)
        if self.folder.resolve() == FIGURES:
            raise ValueError(
                "output_dir is the committed figures folder; `dlm run --publish` is the way to replace those"
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self._rows: dict[str, dict[str, Any]] = {}
        self._columns = {"notebook": name, "preset": preset, "seed": seed}
        self._columns |= {f"parameter_{key}": value for key, value in parameters.items()}
        self._columns |= {f"hardware_{key}": value for key, value in hardware(self.device).items()}
        (self.folder / f"{name}{ROWS_SUFFIX}").unlink(missing_ok=True)
        use_style()
        import_tqdm_quietly()

    def pick(self, quick: T, default: T, full: T) -> T:
        """Return the value for this run's preset."""
        return {"quick": quick, "default": default, "full": full}[self.preset]

    def model(self, name: str, instead: str | None = None) -> Model:
        """Load the user's checkpoint `instead`, or else the shipped one, which the `full` preset retrains."""
        if instead:
            return self.checkpoint(instead, RECIPES[name].objective, RECIPES[name].task)
        if self.preset != "full":
            return load(name, self.device, dtype="float32")
        start = None
        for stage in stages_of(name):
            out = self.folder / stage
            model = train(stage, start=start, out=out, device=self.device, seed=self.seed + RECIPES[stage].seed)
            start = out
        return model

    def plain_model(self, instead: str | None = None) -> minimal.Denoiser:
        """Return notebook 03's denoiser, with the weights `instead` or the shipped ones, which `full` retrains."""
        torch.manual_seed(self.seed)
        if instead or self.preset != "full":
            return course.load_plain(instead or course.PLAIN_WEIGHTS)
        network = minimal.make_denoiser(**course.PLAIN_SHAPE)
        minimal.train(network, course.encode(course.english()[0]), course.PLAIN_STEPS)
        return network

    def folder_of(self, name: str) -> Path:
        """Return the folder of the shipped checkpoint or, at the `full` preset, of one retrained by its recipe."""
        if self.preset != "full":
            return CHECKPOINTS / name
        self.model(name)
        return self.folder / stages_of(name)[-1]

    def adapted(self, name: str) -> Model | None:
        """Load shipped adapters on their base model, in int8 on a CPU. Return None if the base is unavailable."""
        checkpoint = DRAFTED_CHECKPOINTS.get(name, name)
        dtype = "int8" if self.device.type == "cpu" else "float32"
        if self.preset != "full":
            return self.published(name, dtype=dtype)
        if not self.published(str(RECIPES[stages_of(checkpoint)[0]].pretrained)):
            return None
        folder = self.folder_of(checkpoint)
        if name == checkpoint:
            return self.published(str(folder), dtype=dtype)
        drafter = self.folder / f"{name}-drafter"
        train_drafter(folder, steps=DRAFTER_STEPS[name], out=drafter, device=self.device, seed=self.seed)
        return self.published(str(folder), str(drafter), dtype)

    def checkpoint(self, source: str, objective: str, task: str | None = None) -> Model:
        """Load a user's checkpoint, and raise unless it has the objective and task that the notebook is about."""
        model = load(source, self.device, dtype="float32")
        recipe = model.recipe
        if (recipe.objective, recipe.task) != (objective, task):
            needed, found = describe_training(objective, task), describe_training(recipe.objective, recipe.task)
            raise ValueError(f"this notebook needs a model trained with {needed}, but {source} has {found}")
        return model

    def published(self, name: str, drafter: str | None = None, dtype: str = "float32") -> Model | None:
        """Load a model that needs a download, or print why not and return None.

        If `$DLM_REQUIRE_DOWNLOADS` is set, a model that is unavailable is an error.
        """
        try:
            return load(name, "cpu" if dtype == "int8" else self.device, dtype=dtype, drafter=drafter)
        except (ConnectionError, ModuleNotFoundError) as error:
            if os.environ.get("DLM_REQUIRE_DOWNLOADS"):
                raise
            print(f"Skipped, with all that needs it: {error}")
            return None

    def function(self, reference: str | None, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function that a parameter names as `my.py:name`, or `otherwise` if it names none."""
        return load_function(reference) if reference else otherwise

    def record(self, metrics: Mapping[str, Any], data: object, **conditions: Any) -> None:
        """Write a tidy row for each metric, which is a number or an interval, measured on `data` under `conditions`.

        Running a cell again replaces its rows.
        """
        for metric, measured in metrics.items():
            value, low, high = measured if isinstance(measured, list | tuple) else (measured, None, None)
            row = {**conditions, "metric": metric, "value": float(value), "low": low, "high": high}
            self._rows[repr((metric, conditions))] = row | {"data_sha256": data_hash(data)} | self._columns
        write_rows(self.folder / f"{self.name}{ROWS_SUFFIX}", self._rows.values())

    def save(self, label: str, picture: Figure | Image.Image | Animation, numbers: Any) -> None:
        """Write the picture as PNG (an animation as GIF too), beside the JSON of its numbers."""
        stem = self.folder / f"{self.name}_{label}"
        record = {"preset": self.preset, "seed": self.seed, "hardware": hardware(self.device), "numbers": numbers}
        Path(f"{stem}.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        if isinstance(picture, Animation):
            Path(f"{stem}.gif").write_bytes(picture.gif)
            picture = picture.still
        if isinstance(picture, Figure):
            picture.savefig(f"{stem}.png")
        else:
            picture.save(f"{stem}.png", optimize=True)


def attempt(check: Callable[[T], object], answer: T) -> None:
    """Mark an exercise. A wrong answer fails one of the check's assertions, and a blank one stops nothing."""
    try:
        check(answer)
    except NotImplementedError:
        print("Not solved yet.")
    else:
        print("Correct.")
