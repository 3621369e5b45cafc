"""`multimodal-kit serve` and `multimodal-kit view`: the gateway or the viewer, for one person.

Both are guarded by a token in the address that they print, since other programs and web pages on
the same machine can reach a loopback port too.
"""

import argparse
import hmac
import os
import secrets
import socket
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from multimodal_kit._imports import needs_extra
from multimodal_kit.cli import options
from multimodal_kit.errors import ConfigurationError, StorageError

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import ASGIApp

    from multimodal_kit import Agent, Store
    from multimodal_kit.web import Gateway

_TOKEN = "MULTIMODAL_KIT_TOKEN"
_SHORTEST_TOKEN = 16
_SECRET_FILE, _SECRET_BYTES = "serve.secret", 32


def add_parsers(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    _add_view_parser(add_parser)
    _add_serve_parser(add_parser)


# The gateway and its page.


def _add_serve_parser(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "chat in a browser or over HTTP"
    details = f"Requests need a bearer token: ${_TOKEN}, or else a new one, which is printed."
    parser = add_parser("serve", help=summary, description=f"{summary}. {details}")
    options.add_conversation_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 is any (default: %(default)s)")
    parser.set_defaults(run=serve)


async def serve(arguments: argparse.Namespace) -> None:
    token = os.environ.get(_TOKEN, secrets.token_urlsafe(24))
    if len(token) < _SHORTEST_TOKEN or not token.isascii():
        raise ConfigurationError(
            f"{_TOKEN} needs at least {_SHORTEST_TOKEN} ASCII characters. Unset it to get a new one."
        )
    agent = options.agent(arguments, speaks=bool(find_spec("piper")))
    async with options.store(arguments) as store, agent:
        await store.maintenance.sessions(user=arguments.user, limit=1)  # a bad store is told here
        gateway = _gateway(agent, store, arguments.user, token, _link_secret(arguments.store))
        # A token from the environment stays out of whatever keeps this output.
        shown = f"${_TOKEN}" if _TOKEN in os.environ else token
        await host(gateway, arguments.host, arguments.port, f"/#token={shown}")


def _link_secret(location: str | None) -> bytes:
    """What signs links. It is kept in the store's folder, so that they outlast a restart."""
    from multimodal_kit.storage.filesystems import create_private, failing_as, local_path

    secret = secrets.token_bytes(_SECRET_BYTES)
    if not (folder := location and local_path(location)):
        return secret
    path = folder / _SECRET_FILE
    with failing_as(StorageError, f"Cannot keep the secret that signs links in {path}"):
        if not path.exists() or path.stat().st_size < _SECRET_BYTES:
            with create_private(path) as file:
                file.write(secret)
        # With the key mixed in, a copy of an encrypted folder is not enough to forge a link.
        return hmac.digest(path.read_bytes(), os.environ.get(options.KEY, "").encode(), "sha256")


def _gateway(agent: "Agent", store: "Store", user: str, token: str, secret: bytes) -> "Gateway":
    from multimodal_kit.voice import VoiceSession
    from multimodal_kit.web import Gateway

    def authenticate(request: "Request") -> str | None:
        given = request.headers.get("authorization", "").encode()
        return user if secrets.compare_digest(given, f"Bearer {token}".encode()) else None

    return Gateway(
        agent,
        store,
        authenticate=authenticate,
        secret=secret,
        voice=VoiceSession if find_spec("piper") and find_spec("faster_whisper") else None,
        page=True,
    )


# The viewer.


def _add_view_parser(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "see a store's sessions and traces, and what each model call was sent"
    parser = add_parser("view", help=summary, description=summary)
    options.add_store_arguments(parser)
    parser.add_argument("--port", type=int, default=0, help="on loopback (default: a free one)")
    parser.set_defaults(run=view)


async def view(arguments: argparse.Namespace) -> None:
    token = secrets.token_urlsafe(24)
    async with options.existing_store(arguments) as store:
        await store.maintenance.sessions(limit=1)  # a wrong key is told here, not in the browser
        await host(_viewer(token, store), "127.0.0.1", arguments.port, f"/{token}/")


def _viewer(token: str, store: "Store") -> "ASGIApp":
    """The viewer, mounted under the token. A cookie would also be sent to this machine's other ports."""
    with needs_extra("web", "The viewer"):
        from starlette.responses import PlainTextResponse
        from starlette.routing import Mount, Route, Router

    from multimodal_kit.web.viewer import EVERYONE, Access, Viewer

    def rule(request: "Request") -> Access | None:
        given = request.path_params["token"].encode()
        return Access(EVERYONE) if secrets.compare_digest(given, token.encode()) else None

    hint = PlainTextResponse("Open the whole address that `multimodal-kit view` printed.", 403)
    return Router([Route("/", hint), Mount("/{token}", Viewer(store, access=rule))])


# Running either until Ctrl-C.


async def host(app: "ASGIApp", address: str, port: int, path: str) -> None:
    """Serve an app until Ctrl-C. The URL of `path` is printed once the port takes connections."""
    with needs_extra("web", "Serving over HTTP"):
        import uvicorn

    config = uvicorn.Config(
        app,
        log_level="warning",  # an access log would hold tokens and signed URLs
        lifespan="off",
        timeout_graceful_shutdown=2,
    )
    with listening(address, port) as listener:
        name = f"[{address}]" if ":" in address else address
        print(f"http://{name}:{listener.getsockname()[1]}{path}", flush=True)
        await uvicorn.Server(config).serve([listener])


def listening(address: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"Cannot listen on {address}, port {port} ({error}). Choose another with --port."
        ) from error
    # asyncio does this only for its own sockets. Without it each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
