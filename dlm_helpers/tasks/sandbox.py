"""Running generated Python: an allow-list on its syntax tree, then a child process with limits on time and memory.

This contains a small model's mistakes. It is not a security boundary against a person who writes hostile code.
"""

import ast
import json
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.processes import run_child

LONGEST_SOURCE = 20_000
BUILTINS = """abs all any bool dict divmod enumerate filter float int len list map max min range reversed round set
    sorted str sum tuple zip""".split()
METHODS = """add append capitalize copy count endswith extend find fromkeys get index insert isalpha isdigit items join
    keys lower lstrip pop remove replace reverse rstrip sort split startswith strip swapcase title upper
    values""".split()
NODES = """Module FunctionDef Lambda arguments arg Return Call keyword Assign AugAssign AnnAssign Expr If For While
    Break Continue Pass Name Constant Attribute Subscript Slice Starred JoinedStr FormattedValue List Tuple Set Dict
    ListComp SetComp DictComp GeneratorExp BinOp UnaryOp BoolOp Compare IfExp comprehension operator unaryop boolop
    cmpop expr_context""".split()
SYNTAX = tuple(getattr(ast, name) for name in NODES)


@dataclass(frozen=True)
class Outcome:
    """Holds the `repr` of each call's value, or the reason why there are none."""

    reprs: list[str] | None = None
    error: str | None = None


def refusal(source: str) -> str | None:
    """Return why `source` may not run, or None if it may."""
    if len(source) > LONGEST_SOURCE:
        return f"longer than {LONGEST_SOURCE} characters"
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"not valid Python: {error}"
    for node in ast.walk(tree):
        if not isinstance(node, SYNTAX):
            return f"{type(node).__name__} is not allowed"
        if isinstance(node, ast.Attribute) and node.attr not in METHODS:
            return f"the attribute {node.attr} is not allowed"
        if isinstance(node, ast.Name) and node.id.startswith("__"):
            return f"the name {node.id} is not allowed"
    return None


def run_function(
    source: str, name: str, calls: list[dict[str, Any]], seconds: float = 5.0, megabytes: int = 256
) -> Outcome:
    """Define the function `name` from `source` in a fresh interpreter, and call it with each set of keywords."""
    if not isinstance(source, str):
        raise ValueError(f"expected the answer as text, not {type(source).__name__}")
    if reason := refusal(source):
        return Outcome(error=reason)
    request = {"source": source, "name": name, "calls": calls, "builtins": BUILTINS}
    child = Path(__file__).with_name("sandbox_child.py")
    command = [sys.executable, "-I", "-S", child, seconds, megabytes]
    try:
        done = run_child(command, json.dumps(request), seconds)
    except TimeoutError as error:
        return Outcome(error=str(error))
    if done.returncode == 1:  # the child reports the generated code's errors itself, so this one is ours
        raise RuntimeError(f"the sandbox failed: {done.stderr}")
    if done.returncode:
        return Outcome(error=f"stopped by a limit on time or memory (exit status {done.returncode})")
    return Outcome(**json.loads(done.stdout))
