"""What it is like to live with a model: its later turns, its later starts, and the server's cost and endurance."""

import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dlm_helpers.common.processes import run_child
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.intervals import ratio_interval
from dlm_helpers.model import Model, load
from dlm_helpers.tasks import task
from dlm_helpers.training.recipes import CHAT_MODEL

from .drafting import LARGE_MODEL, asked
from .public_prompts import mt_bench
from .tables import Column, paragraphs, table

HISTORY_TOKENS = 2000
STARTED_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", LARGE_MODEL)
REPEATS = 3
TIMED_PROMPTS = 40
NEW_TOKENS = 64
REQUESTS = 500
CLIENTS = 8
HANGS_UP = 10  # one request in so many

FIRST_TOKEN = "import dlm_helpers as dlm; next(dlm.load({!r}, dtype='int8').stream('Hello'))"
REPORT = "import time; print(time.time()); print(open('/proc/self/status').read() if sys.platform == 'linux' else '')"


def megabytes_in(status: str, field: str) -> float | None:
    """Return a field of a Linux process's status, such as its peak memory `VmHWM`."""
    found = re.search(rf"{field}:\s*(\d+) kB", status)
    return int(found[1]) * 1024 / 1e6 if found else None


def seconds_to_first_token(model: Model, messages: list[Any]) -> tuple[float, Any]:
    """Return the time until a stream gives its first item, and the whole answer."""
    began = time.perf_counter()
    next(stream := model.stream(messages, 16))
    seconds = time.perf_counter() - began
    list(stream)
    return seconds, stream.generation


def later_turn(model: Model, history_tokens: int) -> Settings:
    """Time a turn that must read a long history, and then the next turn of the same chat."""
    history: list[Any] = []
    texts = iter(mt_bench(80))
    while len(model.encode_prompt(history := history + asked(next(texts)))) < history_tokens:
        history.append({"role": "assistant", "content": next(texts)})
    model.generate("Hello", 4)  # to warm up
    first, later = [], []
    for _ in range(REPEATS):
        model.forget()
        first.append(seconds_to_first_token(model, history))
        later.append(
            seconds_to_first_token(model, [*history, first[-1][1].message, *asked("Can you say that more simply?")])
        )
    return {
        label: {
            "seconds": statistics.median(seconds for seconds, _ in turns),
            "prompt_tokens": turns[0][1].prompt_tokens,
            "cached_tokens": turns[0][1].cached_tokens,
        }
        for label, turns in (("The first turn", first), ("A later turn", later))
    }


def cost_of_process(code: str, cache: str) -> Settings:
    began = time.time()
    done = run_child([sys.executable, "-c", f"import sys; {code}; {REPORT}"], environment={"DLM_CACHE": cache})
    if done.returncode:
        raise ChildProcessError(f"a new process failed: {done.stderr[-400:]}")
    return {"seconds": float(done.stdout.split()[0]) - began, "megabytes": megabytes_in(done.stdout, "VmHWM")}


def starts(name: str) -> Settings:
    """Time new processes up to a model's first token: one with an empty cache, and then some in turn with PyTorch."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        first = cost_of_process(code := FIRST_TOKEN.format(name), cache)
        pairs = [(cost_of_process("import torch", cache), cost_of_process(code, cache)) for _ in range(REPEATS)]
    torch, second = (sorted(runs, key=lambda run: run["seconds"])[REPEATS // 2] for runs in zip(*pairs, strict=True))
    return {
        "first_seconds": first["seconds"],
        "first_megabytes": first["megabytes"],
        "seconds": second["seconds"],
        "over_torch": second["seconds"] / torch["seconds"],
        "megabytes_over_torch": second["megabytes"] and second["megabytes"] - torch["megabytes"],
    }


class Served(NamedTuple):
    """Sends requests to a running `dlm serve`."""

    pid: int
    port: int

    @property
    def megabytes(self) -> float | None:
        status = Path(f"/proc/{self.pid}/status")
        return megabytes_in(status.read_text(), "VmRSS") if status.exists() else None

    def ask(self, prompt: str, stream: bool, hang_up: bool = False, **options: Any) -> str | None:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            body = json.dumps({"messages": asked(prompt), "stream": stream, **options})
            connection.request("POST", "/v1/chat/completions", body)
            if hang_up:  # a stream once it has begun, and any other request while it waits
                if stream:
                    connection.getresponse().close()
                return None
            if not stream:
                return str(json.load(connection.getresponse())["choices"][0]["message"]["content"])
            chunks = (json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {"))
            return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


@contextmanager
def served(name: str) -> Iterator[Served]:
    command = [sys.executable, "-m", "dlm_helpers", "serve", name, "--dtype", "int8", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (found := server.stdout and re.search(r":(\d+)/v1", server.stdout.readline())):
                raise ChildProcessError("the server did not start")
            yield Served(server.pid, int(found[1]))
        finally:
            server.terminate()


@contextmanager
def served_here(model: Model) -> Iterator[Served]:
    """Serve a model from a thread of this process."""
    import uvicorn

    from dlm_helpers.serve.app import LOOPBACK_NAMES, Server, listen

    with listen("127.0.0.1", 0, None) as listener:
        server = uvicorn.Server(uvicorn.Config(Server(model, "", None, LOOPBACK_NAMES).app, log_level="warning"))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield Served(os.getpid(), listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def server_cost(model: Model, count: int) -> Settings:
    """Return the server's time over that of `generate`, which take turns at each prompt with nothing cached.

    Both use the one loaded model, since two processes differ in speed by more than the server costs.
    """
    prompts = mt_bench(2 * count)
    costs = {}
    with served_here(model) as server:
        sides = {
            "generate": lambda prompt, _: model.generate(asked(prompt), NEW_TOKENS).text,
            "server": lambda prompt, stream: server.ask(prompt, stream, max_tokens=NEW_TOKENS),
        }
        for answer in sides.values():
            answer("Hello", False)  # to warm up
        for stream, label in enumerate(("Whole", "Streamed")):
            seconds: dict[str, list[float]] = {side: [] for side in sides}
            for turn, prompt in enumerate(prompts[stream::2]):
                for side in sorted(sides, reverse=bool(turn % 2)):
                    model.forget()
                    began = time.perf_counter()
                    sides[side](prompt, bool(stream))
                    seconds[side].append(time.perf_counter() - began)
            costs[label] = {"prompts": turn + 1, "time": ratio_interval(seconds["server"], seconds["generate"])}
    return costs


def endurance(count: int) -> Settings:
    """Send `calls` many requests from several clients, and check each finished answer against that of `generate`."""
    prompts = [example.prompt for example in task("calls").examples(count)]
    expected = [out.text for out in load("calls", dtype="int8").generate(prompts, decoder="ngram", progress=False)]
    answers: list[str | None] = []
    memory = {}
    with served("calls") as server, ThreadPoolExecutor(CLIENTS) as clients:

        def ask(number: int) -> str | None:
            return server.ask(prompts[number], stream=number // HANGS_UP % 2 == 0, hang_up=number % HANGS_UP == 1)

        for fifth in range(1, 6):
            answers += clients.map(ask, range(len(answers), count * fifth // 5))
            memory[str(len(answers))] = server.megabytes
    right = sum(answer == text for answer, text in zip(answers, expected, strict=True))
    return {"requests": count, "finished": count - answers.count(None), "right": right, "megabytes": memory}


def bench_serving(device: str | None, count: int = REQUESTS) -> Settings:
    """Measure everything in int8. `count` is the number of requests in the test of endurance."""
    model = load(CHAT_MODEL, device, dtype="int8")
    return {
        "model": CHAT_MODEL,
        "turns": later_turn(model, HISTORY_TOKENS),
        "server": server_cost(model, min(count, TIMED_PROMPTS)),
        "endurance": endurance(count),
        "starts": {name: starts(name) for name in STARTED_MODELS},
    }


def describe_serving(report: Settings) -> str:
    lasted = report["endurance"]
    first, later = (turn["seconds"] for turn in report["turns"].values())
    memory = ", ".join(f"{size:.0f} MB after {count}" for count, size in lasted["megabytes"].items() if size)
    return paragraphs(
        f"A later turn of `{report['model']}` gives its first token {first / later:.1f} times as soon:",
        table(
            "Turn",
            report["turns"],
            Column("Prompt tokens", "prompt_tokens", ","),
            Column("Cached", "cached_tokens", ","),
            Column("Seconds to the first token", "seconds", ".2f"),
        ),
        table(
            "From starting Python to the first token",
            {name.rpartition("/")[2]: row for name, row in report["starts"].items()},
            Column("First start, s", "first_seconds", ".1f"),
            Column("Its peak MB", "first_megabytes", ",.0f"),
            Column("Later starts, s", "seconds", ".1f"),
            Column("Over `import torch`", "over_torch", ".1f", "x"),
            Column("Peak MB above `import torch`", "megabytes_over_torch", ",.0f"),
        ),
        table(
            "The server's answer",
            report["server"],
            Column("Prompts", "prompts"),
            Column("Time over `generate`", "time", ".3f", "x"),
        ),
        f"`calls` served {lasted['requests']} requests from {CLIENTS} clients. Of the {lasted['finished']} that did "
        f"not hang up, {lasted['right']} got the answer of `generate`. The server's memory: {memory or 'not read'}.",
    )
