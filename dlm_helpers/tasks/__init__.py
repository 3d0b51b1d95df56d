"""Tasks whose answers can be checked. All but `calls` and `calls_or_none` are synthetic."""

from .apps import Apps
from .arithmetic import Arithmetic
from .base import Example, Task, register_task, split_by, task
from .calls import Calls, CallsOrNone
from .hard_sudoku import HardSudoku
from .programs import Programs
from .sandbox import run_function
from .story import Story
from .sudoku import SmallSudoku, Sudoku
from .support import Support

__all__ = ["Example", "Task", "run_function", "split_by", "task"]

for kind in (Programs, Sudoku, HardSudoku, SmallSudoku, Arithmetic, Apps, Support, Story, Calls, CallsOrNone):
    register_task(kind)
