"""`dlm serve`: a model behind OpenAI's HTTP interface."""

import argparse
import os
from typing import Any

from ..common.hub import is_hub_name, require_extra
from ..model.loading import load
from .options import add_command, add_device_flag, expanded


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "serve", serve_command, "serve a model to OpenAI's and Mercury's clients")
    parser.add_argument("model", metavar="MODEL", help="a shipped name, a folder or a hub name")
    parser.add_argument("--dtype", help="int8 is the fast path for a published model on a CPU")
    parser.add_argument("--drafter", type=expanded, metavar="DIR", help="from dlm drafter, for this model")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1. One that is not local needs a key")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000. With 0, a free one is chosen")
    parser.add_argument("--api-key", metavar="KEY", help="default: $DLM_API_KEY, which other users cannot see")
    add_device_flag(parser)


def serve_command(args: argparse.Namespace) -> int:
    for package in ("starlette", "uvicorn"):
        require_extra(package, "dlm serve needs", extra="serve")
    from ..serve.app import listen, serve

    api_key = os.environ.get("DLM_API_KEY") if args.api_key is None else args.api_key
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise ValueError("the API key must be one word of ASCII characters, and cannot be empty")
    with listen(args.host, args.port, api_key) as listener:
        model = load(args.model, args.device, dtype=args.dtype, drafter=args.drafter)
        name = args.model if is_hub_name(args.model) else expanded(args.model).resolve().name
        serve(model, name, listener, api_key)
    return 0
