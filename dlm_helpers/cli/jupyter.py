"""Executing and opening the notebooks with this environment's own kernel."""

import ast
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from ..common.files import write_atomically
from ..common.processes import run_attached
from ..common.shipped import FIGURES, IN_CHECKOUT, NOTEBOOKS, PACKAGE, ROOT

LONGEST_SOCKET_FOLDER = 90  # bytes; a socket's whole path has about 104


def find_notebooks(wanted: Sequence[str]) -> list[Path]:
    """Return the notebooks given by number (`7`, `07`), name or path, or all shipped ones if `wanted` is empty."""
    shipped = sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
    found = []
    for name in wanted:
        matches = [path for path in shipped if name.zfill(2) in (path.name[:2], path.stem, path.name)]
        if not matches and not (name.endswith(".ipynb") and Path(name).expanduser().is_file()):
            raise ValueError(f"there is no notebook {name!r}; there are: {', '.join(path.stem for path in shipped)}")
        found.append(matches[0] if matches else Path(name).expanduser())
    return found or shipped


def defaults_of(notebook: Path) -> dict[str, Any]:
    """Return the names in the notebook's `parameters` cell, each with its value, or None if that is not a literal."""
    cells = [cell for cell in nbformat.read(notebook, 4).cells if "parameters" in cell.metadata.get("tags", ())]
    defaults = {}
    for node in (node for cell in cells for node in ast.parse(cell.source).body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            try:
                defaults[ast.unparse(target)] = ast.literal_eval(node.value)
            except ValueError:
                defaults[ast.unparse(target)] = None
    return defaults


def parse_parameter(default: Any, name: str, text: str) -> Any:
    """Convert `text` to the type of the parameter's default, so that the prompt `2024` stays a string."""
    if default is None or isinstance(default, str):
        return text
    try:
        if isinstance(default, bool):
            return {"true": True, "false": False}[text.lower()]
        return type(default)(text if isinstance(default, int | float) else json.loads(text))
    except (KeyError, TypeError, ValueError):
        kind = "true or false" if isinstance(default, bool) else f"of type {type(default).__name__}"
        raise ValueError(f"the parameter {name} must be {kind}, not {text!r}") from None


@contextmanager
def own_kernel() -> Iterator[None]:
    """Put a `python3` kernel for this interpreter ahead of any other that is installed."""
    before = os.environ.get("JUPYTER_PATH")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = Path(folder, "kernels", "python3", "kernel.json")
        spec.parent.mkdir(parents=True)
        spec.write_text(json.dumps({"argv": command, "display_name": "Python 3", "language": "python"}))
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, (folder, before)))
        try:
            yield
        finally:
            del os.environ["JUPYTER_PATH"]
            os.environ.update({} if before is None else {"JUPYTER_PATH": before})


def execute(notebook: Path, target: Path, parameters: dict[str, Any]) -> None:
    """Run a notebook into `target`. Its kernel uses private socket files where it can, and not open ports."""
    bar = {"desc": notebook.stem, "leave": False} if sys.stderr.isatty() else False
    with tempfile.TemporaryDirectory() as folder:
        fits = os.name == "posix" and len(os.fsencode(folder)) < LONGEST_SOCKET_FOLDER
        config = Config(KernelManager=Config(transport="ipc", ip=str(Path(folder, "kernel")))) if fits else Config()
        papermill.execute_notebook(notebook, target, parameters, kernel_name="python3", progress_bar=bar, config=config)


def sources_hash(notebook: Any) -> str:
    return hashlib.sha256(json.dumps([cell.source for cell in notebook.cells]).encode()).hexdigest()


def mark_as_run(target: Path) -> None:
    """Record the hash of an executed notebook's cells, so that a later edit can be seen."""
    notebook = nbformat.read(target, 4)
    notebook.metadata.setdefault("papermill", {})["sources"] = sources_hash(notebook)
    write_atomically(target, nbformat.writes(notebook).encode())


def is_untouched_run(target: Path) -> bool:
    """Return whether `target` is an executed notebook whose cells have not been edited since."""
    try:
        notebook = nbformat.read(target, 4)
    except (ValueError, AttributeError, nbformat.ValidationError):
        return False
    return bool(notebook.metadata.get("papermill", {}).get("sources") == sources_hash(notebook))


def run_notebooks(notebooks: Sequence[Path], given: dict[str, str], preset: str | None, out: Path) -> list[Path]:
    """Execute each notebook into `out`, from the current folder. Return those that failed, which are saved too."""
    defaults = {notebook: defaults_of(notebook) for notebook in notebooks}
    known = list(dict.fromkeys(name for names in defaults.values() for name in names))
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"there is no parameter {unknown[0]!r}; there are: {', '.join(known)}")
    if out.resolve() in (NOTEBOOKS, FIGURES, *(notebook.resolve().parent for notebook in notebooks)):
        raise ValueError(f"--out {out} would overwrite the originals; choose another folder, or use --publish")
    for target in (out / notebook.name for notebook in notebooks):
        if target.exists() and not is_untouched_run(target):
            raise FileExistsError(
                f"{target} is not an earlier run's notebook, or has been edited, so it is never replaced; "
                "choose another --out"
            )
    plans = {}
    for notebook, names in defaults.items():
        texts = {"output_dir": str(out / notebook.stem), **({"preset": preset} if preset else {}), **given}
        plans[notebook] = {
            name: parse_parameter(names[name], name, text) for name, text in texts.items() if name in names
        }

    out.mkdir(parents=True, exist_ok=True)
    failed = []
    with own_kernel():
        for notebook, parameters in plans.items():
            began = time.perf_counter()
            target = out / notebook.name
            try:
                execute(notebook, target, parameters)
                print(f"{target} ({time.perf_counter() - began:.0f} s)", flush=True)
            except papermill.PapermillExecutionError as error:
                print(f"{target} failed: {error.ename}: {error.evalue}", file=sys.stderr)
                failed.append(notebook)
            except DeadKernelError:
                print(f"{target} failed: its kernel died, perhaps for lack of memory", file=sys.stderr)
                failed.append(notebook)
            finally:
                if target.exists():
                    mark_as_run(target)
    return failed


def tidy_outputs(outputs: list[Any], execution_count: int) -> list[Any]:
    """Return a cell's outputs as they are committed: streams joined, and each picture in one format."""
    tidied: list[Any] = []
    for output in outputs:
        if "image/png" in output.get("data", {}):
            output.data.pop("image/jpeg", None)  # Pillow's lossy copy of the same picture
        if output.output_type == "execute_result":
            output.execution_count = execution_count
        if output.output_type == "stream":
            if tidied and tidied[-1].get("name") == output.name:
                output.text = tidied.pop().text + output.text
            output.text = re.sub(r"[^\n]*\r(?=[^\n])", "", output.text)  # a progress bar's last state only
        tidied.append(output)
    return tidied


def publish(executed: Path) -> None:
    """Replace a committed notebook and its figures with a finished run's, less the run's own bookkeeping."""
    notebook = nbformat.read(executed, 4)
    notebook.metadata.pop("papermill", None)
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.get("tags", ())]
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        cell.execution_count = count
        cell.outputs = tidy_outputs(cell.outputs, count)
    write_atomically(NOTEBOOKS / executed.name, (nbformat.writes(notebook) + "\n").encode())
    for stale in FIGURES.glob(f"{executed.name[:2]}_*"):
        stale.unlink()
    for figure in executed.with_suffix("").glob(f"{executed.name[:2]}_*"):
        if figure.suffix in (".png", ".gif", ".json"):
            shutil.copyfile(figure, FIGURES / figure.name)


def lab_folder() -> Path:
    """Return the checkout or, for an installed package, a copy in `./dlm-notebooks`. No file there is replaced."""
    if IN_CHECKOUT:
        return ROOT
    copy = Path("dlm-notebooks")
    files = {
        copy / "dlm_helpers" / "README.md": PACKAGE / "README.md",
        copy / "data" / "README.md": ROOT / "data" / "README.md",
    }
    files |= {copy / path.relative_to(ROOT): path for folder in (NOTEBOOKS, FIGURES) for path in folder.glob("*.*")}
    for target, source in files.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    return copy.resolve()


def open_lab(arguments: Sequence[str]) -> int:
    tour = f"--LabApp.default_url=/lab/tree/notebooks/{find_notebooks(['00'])[0].name}"
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={lab_folder()}", tour, *arguments]
    with own_kernel():
        return run_attached(command)
