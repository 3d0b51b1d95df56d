"""The shape of the package, and the names that it has promised."""

import ast
import importlib
import pkgutil
import re
import sys

import pytest
from helpers import run_python

import dlm_helpers as dlm
from dlm_helpers.common.shipped import PACKAGE, ROOT
from dlm_helpers.training.objectives import BUILT_IN

SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
REFERENCE = (PACKAGE / "README.md").read_text(encoding="utf-8")


def find(module, name):
    scope = {}
    exec(f"from {module} import {name} as found", scope)
    return scope["found"]


def listed_names():
    """(module, name), from the rows of the reference's tables that begin with a module."""
    rows = re.findall(r"^\| `(dlm_helpers[\w.]*)` \|(.*)$", REFERENCE, re.M)
    return {(module, name) for module, cells in rows for name in re.findall(r"`(\w+)`", cells.split("|")[0])}


def test_imports_point_one_way():
    code = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    done = run_python(code, cwd=ROOT, check=False)
    assert done.returncode == 0 and "3 kept" in done.stdout, done.stdout


@pytest.mark.parametrize("part", ["minimal.py", "diffusion", "transformer", "decoding"])
def test_the_ideas_import_only_torch_einops_and_the_standard_library(part):
    imported = set()
    for path, tree in SOURCES.items():
        if path.relative_to(PACKAGE).parts[0] == part and "int8" not in path.parts:
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    imported |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module)
    outside = {name.partition(".")[0] for name in imported} - set(sys.stdlib_module_names)
    assert "torch" in outside and outside <= {"torch", "einops"}


def test_nothing_tests_an_objectives_name():
    found = [
        f"{path.name}: {ast.unparse(node)}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and "objective" in ast.unparse(node)
        if any(getattr(part, "value", None) in tuple(BUILT_IN) for part in ast.walk(node))
    ]
    assert found == []


def test_every_name_in_the_reference_can_be_imported():
    assert len(listed_names()) > 150
    for module, name in listed_names():
        find(module, name)


def test_the_reference_has_every_name_that_is_exported():
    packages = [
        "dlm_helpers",
        *(each.name for each in pkgutil.iter_modules(dlm.__path__, "dlm_helpers.") if each.ispkg),
    ]
    offered = {
        (package, name) for package in packages for name in getattr(importlib.import_module(package), "__all__", ())
    }
    at_the_top = {name for module, name in listed_names() if module == "dlm_helpers"}
    missing = [each for each in offered - listed_names() if not (each[1] in at_the_top and each[0] in packages)]
    assert sorted(missing) == []
