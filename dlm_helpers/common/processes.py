"""The one launcher for child processes."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

CALL = """
import json, pkgutil, sys
result = pkgutil.resolve_name(sys.argv[1])(**json.load(sys.stdin))
print("\\n" + json.dumps(result))
"""


def run_child(
    command: Sequence[object], given: str = "", seconds: float | None = None, environment: Mapping[str, str] = {}
) -> subprocess.CompletedProcess[str]:
    """Run a command with `given` as its input, and capture its output. After `seconds`, raise `TimeoutError`."""
    try:
        return subprocess.run(
            list(map(str, command)),
            input=given,
            capture_output=True,
            timeout=seconds,
            env={**os.environ, **environment},
            encoding="utf-8",
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"ran for more than {seconds} s") from None


def call_in_child(function: Callable[..., Any], environment: Mapping[str, str] = {}, **arguments: Any) -> Any:
    """Call one of this package's functions in a new interpreter. Its arguments and its result travel as JSON."""
    command = [sys.executable, "-c", CALL, f"{function.__module__}:{function.__name__}"]
    done = run_child(command, json.dumps(arguments), environment=environment)
    if done.returncode:
        raise ChildProcessError(f"{function.__name__} failed in a new process: {done.stderr[-400:]}")
    return json.loads(done.stdout.splitlines()[-1])


def run_attached(command: Sequence[str]) -> int:
    """Run a command on this terminal, and return its exit status. Ctrl-C is left for the child to handle."""
    with subprocess.Popen(command) as child:
        while True:
            with suppress(KeyboardInterrupt):
                return child.wait()
