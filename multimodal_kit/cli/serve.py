"""`multimodal-kit serve`: the gateway and its page, for one user who holds a token."""

import argparse
import os
import secrets
import socket
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from multimodal_kit import Agent, Store, adapters
from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError

if TYPE_CHECKING:
    from starlette.requests import Request

    from multimodal_kit.web import Gateway

_TOKEN = "MULTIMODAL_KIT_TOKEN"
_SHORTEST_TOKEN = 16


def add_parsers(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "chat in a browser or over HTTP"
    details = f"Requests need a bearer token: ${_TOKEN}, or else a new one, which is printed."
    parser = add_parser("serve", help=summary, description=f"{summary}. {details}")
    parser.add_argument("--model", default="local", help="provider:name (default: %(default)s)")
    parser.add_argument("--instructions", metavar="TEXT", help="for the model")
    parser.add_argument("--store", metavar="DIR", help="keep conversations in this folder")
    parser.add_argument("--user", default="default", help="whose they are (default: %(default)s)")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 is any (default: %(default)s)")
    parser.set_defaults(run=serve)


async def serve(arguments: argparse.Namespace) -> None:
    with needs_extra("web", "The gateway"):
        import uvicorn

    token = os.environ.get(_TOKEN, secrets.token_urlsafe(24))
    if len(token) < _SHORTEST_TOKEN or not token.isascii():
        raise ConfigurationError(
            f"{_TOKEN} needs at least {_SHORTEST_TOKEN} ASCII characters. Unset it to get a new one."
        )
    agent = Agent(
        arguments.model,
        instructions=arguments.instructions,
        ocr=adapters.LocalOcr(),
        transcriber=adapters.LocalTranscriber(),
        speaker=adapters.LocalSpeaker() if find_spec("piper") else None,
    )
    async with Store(arguments.store) as store, agent:
        await store.maintenance.sessions(user=arguments.user, limit=1)  # a bad store is told here
        config = uvicorn.Config(
            _gateway(agent, store, arguments.user, token),
            log_level="warning",  # an access log would hold signed URLs
            lifespan="off",
            timeout_graceful_shutdown=2,
        )
        with listening(arguments.host, arguments.port) as listener:
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            # A token from the environment stays out of whatever keeps this output.
            shown = f"${_TOKEN}" if _TOKEN in os.environ else token
            print(f"http://{host}:{listener.getsockname()[1]}/#token={shown}", flush=True)
            await uvicorn.Server(config).serve([listener])


def _gateway(agent: Agent, store: Store, user: str, token: str) -> "Gateway":
    from multimodal_kit.voice import VoiceSession
    from multimodal_kit.web import Gateway

    def authenticate(request: "Request") -> str | None:
        given = request.headers.get("authorization", "").encode()
        return user if secrets.compare_digest(given, f"Bearer {token}".encode()) else None

    return Gateway(
        agent,
        store,
        authenticate=authenticate,
        secret=secrets.token_bytes(32),
        finish_turns=True,
        voice=VoiceSession if find_spec("piper") and find_spec("faster_whisper") else None,
        page=True,
    )


def listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"Cannot listen on {host}, port {port} ({error}). Choose another with --port."
        ) from error
    # asyncio does this only for its own sockets. Without it each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
