"""The HTTP side of the server: access checks, size limits, and the queue for the one thread that runs the model."""

import asyncio
import ipaddress
import json
import secrets
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ..model.model import Model
from .answers import Answer, Json
from .bodies import Body, ChatBody, CompletionBody, InfillBody

LARGEST_BODY = 2**20  # bytes
LONGEST_QUEUE = 32  # requests, counting the one that is being answered
ENDPOINTS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/fim/completions": InfillBody,
}
LOOPBACK_NAMES = {"localhost", "127.0.0.1", "[::1]"}

Event = Json | HTTPException | None  # None ends an answer


def error_of(error: HTTPException) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(error.status_code, "invalid_request_error")
    return {"error": {"message": error.detail, "type": kind, "param": getattr(error, "param", None), "code": None}}


async def error_response(request: Request, error: Any) -> Response:
    return Response(json.dumps(error_of(error)), error.status_code, error.headers, "application/json")


class BadParameter(HTTPException):
    def __init__(self, error: ValidationError) -> None:
        first = error.errors()[0]
        self.param = str(first["loc"][0]) if first["loc"] else None
        place = ".".join(part for part in map(str, first["loc"]) if part.isidentifier()) or "the body"
        super().__init__(400, f"{place} is not supported as given: {first['msg']}")


async def read_body(request: Request, kind: type[Body]) -> Body:
    content = bytearray()
    try:
        async for part in request.stream():
            content += part
            if len(content) > LARGEST_BODY:
                raise HTTPException(413, f"the body is larger than {LARGEST_BODY:,} bytes")
        return kind.model_validate_json(content)
    except ValidationError as error:
        raise BadParameter(error) from None
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None


class Server:
    """Serves one model. Requests take turns, and one whose client has hung up stops at its next pass."""

    def __init__(self, model: Model, name: str, api_key: str | None, host_names: set[str] | None) -> None:
        """Answer only to `host_names`, or to any name if that is None."""
        self.model = model
        self.name = name
        self.api_key = api_key
        self.host_names = host_names
        self.started = int(time.time())
        self.worker = ThreadPoolExecutor(max_workers=1)
        self.clients: set[asyncio.Task[None]] = set()  # a task for each request that is waiting or being answered
        routes = [Route(path, partial(self.complete, kind), methods=["POST"]) for path, kind in ENDPOINTS.items()]
        routes.append(Route("/v1/models", self.models))
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: error_response})

    def admit(self, request: Request) -> None:
        """Refuse a request from a web page (cross-origin or by DNS rebinding), or one with a wrong API key."""
        if "origin" in request.headers:
            raise HTTPException(403, "requests from web pages are refused")
        host = request.headers.get("host", "").lower()
        if self.host_names and not {host, host.rpartition(":")[0]} & self.host_names:
            raise HTTPException(403, "this server answers only to the name localhost and to its loopback address")
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.api_key and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise HTTPException(401, "the API key is wrong or missing", {"WWW-Authenticate": "Bearer"})

    async def models(self, request: Request) -> Response:
        self.admit(request)
        model = {"id": self.name, "object": "model", "created": self.started, "owned_by": "local"}
        return JSONResponse({"object": "list", "data": [model]})

    def run(self, body: Body, send: Callable[[Event], object], gone: threading.Event) -> None:
        """Answer a request, on the worker's thread."""
        try:
            with closing(Answer(self.model, self.name, body).events()) as events:
                for event in events:
                    if gone.is_set():
                        break
                    if event:
                        send(event)
        except ValueError as error:
            send(HTTPException(400, str(error)))
        except (
            BaseException
        ) as error:  # a Rust panic too. Its message may quote the prompt, so only its place is logged
            print(*traceback.format_tb(error.__traceback__), type(error).__name__, sep="", file=sys.stderr)
            send(HTTPException(500, f"{type(error).__name__}: {error}"))

    async def relay(self, request: Request, body: Body, events: asyncio.Queue[Event]) -> None:
        """Put an answer's events on the queue, until it ends or its client hangs up."""
        loop = asyncio.get_running_loop()
        gone = threading.Event()

        def send(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        answering: asyncio.Future[Any] = loop.run_in_executor(self.worker, self.run, body, send, gone)
        hanging_up = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can arrive
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.set()
            answering.cancel()
            hanging_up.cancel()
            events.put_nowait(None)

    async def complete(self, kind: type[Body], request: Request) -> Response:
        self.admit(request)
        body = await read_body(request, kind)
        if len(self.clients) >= LONGEST_QUEUE:
            raise HTTPException(429, f"{LONGEST_QUEUE} requests are already waiting", {"Retry-After": "1"})
        events = asyncio.Queue[Event]()
        self.clients.add(client := asyncio.create_task(self.relay(request, body, events)))
        client.add_done_callback(self.clients.discard)
        first = await events.get()  # the status waits for it, so that a bad request is never an empty 200
        if isinstance(first, HTTPException):
            raise first
        if not body.stream:
            return JSONResponse(first)

        async def lines(event: Event) -> AsyncIterator[str]:
            while event is not None:
                yield f"data: {json.dumps(error_of(event) if isinstance(event, HTTPException) else event)}\n\n"
                event = await events.get()
            yield "data: [DONE]\n\n"

        return StreamingResponse(lines(first), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Open the port, so that a mistake shows before the model is loaded. Only the loopback address needs no key."""
    if not 0 <= port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, not {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except socket.gaierror as error:
        raise ValueError(f"--host {host!r} is not an address: {error.strerror}") from None
    if not (api_key or is_loopback(str(address[0]))):
        raise ValueError(f"other machines can reach {host}, so give --api-key or set DLM_API_KEY")
    listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or else a small reply can wait for 40 ms
    return listener


def serve(model: Model, name: str, listener: socket.socket, api_key: str | None) -> None:
    """Answer requests until the process is interrupted."""
    address, port, *_ = listener.getsockname()
    shown = f"[{address}]" if listener.family == socket.AF_INET6 else address
    server = Server(model, name, api_key, LOOPBACK_NAMES | {shown} if is_loopback(address) else None)
    warnings.simplefilter("ignore", UserWarning)  # one may quote a prompt
    print(f"Serving {name} at http://{shown}:{port}/v1", flush=True)
    config = uvicorn.Config(server.app, log_level="warning", access_log=False, timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
