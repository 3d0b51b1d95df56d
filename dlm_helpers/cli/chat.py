"""`dlm chat`: a conversation in the terminal."""

import argparse
import sys
from contextlib import suppress
from typing import Any

from ..common.printing import escape_controls
from ..model import Model, load
from ..text.messages import Message
from .options import add_command, add_device_flag, expanded

DEFAULT_ANSWER_TOKENS = 512  # the room kept for an answer, if training recorded no longest one


def add_commands(commands: Any) -> None:
    chat = add_command(commands, "chat", chat_command, "talk to a model, and watch its passes")
    chat.add_argument("model", metavar="MODEL", help="a shipped name, a folder or a hub name")
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    chat.add_argument("--max-new-tokens", type=int, metavar="N", help="default: the model's own")
    chat.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    chat.add_argument("--decoder", metavar="NAME", help="default: the model's own")
    chat.add_argument("--dtype", help="int8 is the fast path for a published model on a CPU")
    chat.add_argument("--drafter", type=expanded, metavar="DIR", help="from dlm drafter, for this model")
    add_device_flag(chat)


def drop_old_turns(model: Model, system: list[Message], turns: list[Message], budget: int) -> None:
    """Remove the oldest of `turns`, in place, until an answer of `budget` tokens fits the context."""
    while len(turns) > 1 and len(model.encode_prompt(system + turns)) + budget > model.runner.context:
        del turns[:2]
        print("(The oldest turn was dropped, to fit the context.)", file=sys.stderr)


def chat_command(args: argparse.Namespace) -> int:
    from ..display.live import Interrupted

    with suppress(ImportError):  # it gives `input` a history, and Windows has none
        import readline  # noqa: F401

    model = load(args.model, args.device, dtype=args.dtype, drafter=args.drafter)
    converses = model.takes_messages or bool(args.system and model.takes_history)
    if args.system and not converses:
        raise ValueError("this model reads each line by itself, so it takes no --system")
    budget = args.max_new_tokens
    longest_answer = model.training.get("data", {}).get("longest_answer")
    room = budget or longest_answer or min(DEFAULT_ANSWER_TOKENS, model.runner.context // 2)
    options = {"temperature": args.temperature, "decoder": args.decoder}
    model.stream("" if not model.task else model.example_prompts(1)[0], budget, **options)  # refuses a bad flag now

    system = [{"role": "system", "content": args.system}] if args.system else []
    turns: list[Message] = []
    if model.task and model.task.greeting:
        print(model.task.greeting, file=sys.stderr)
    print("Ctrl-C ends an answer, and Ctrl-D the conversation.", file=sys.stderr)
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return 0
        if not line.strip():
            continue

        asked = [*turns, {"role": "user", "content": line}]
        try:
            if converses:
                drop_old_turns(model, system, asked, room)
            out = model.watch(system + asked if converses else line, budget, **options)
            answer = out.text
            if converses and out.finish_reason == "length":
                print(f"(The answer was cut at {len(out.tokens)} tokens.)", file=sys.stderr)
        except KeyboardInterrupt as interrupt:
            answer = interrupt.text if isinstance(interrupt, Interrupted) else ""
        except ValueError as error:
            print(escape_controls(f"dlm: {error}"), file=sys.stderr)
            continue
        turns = [*asked, {"role": "assistant", "content": answer}] if converses and model.takes_history else []
