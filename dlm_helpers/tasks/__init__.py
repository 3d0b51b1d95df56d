"""Tasks whose answers can be checked. All but `calls` are synthetic."""

from .apps import Apps
from .arithmetic import Arithmetic
from .base import Example, Task
from .calls import Calls
from .programs import Programs
from .sandbox import run_function
from .story import Story
from .sudoku import SmallSudoku, Sudoku
from .support import Support

__all__ = ["Example", "Task", "run_function", "task"]

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Programs, Sudoku, SmallSudoku, Arithmetic, Apps, Support, Story, Calls)
}


def task(name: str) -> Task:
    """The task of this name: its examples and its checker."""
    if name not in TASKS:
        raise ValueError(f"there is no task {name!r}; the tasks are: {', '.join(TASKS)}")
    return TASKS[name]()
