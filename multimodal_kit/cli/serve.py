"""`multimodal-kit serve`: the gateway and its page, for one user who holds a token."""

import argparse
import os
import secrets
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from multimodal_kit.cli import options
from multimodal_kit.cli.hosting import host
from multimodal_kit.errors import ConfigurationError

if TYPE_CHECKING:
    from starlette.requests import Request

    from multimodal_kit import Agent, Store
    from multimodal_kit.web import Gateway

_TOKEN = "MULTIMODAL_KIT_TOKEN"
_SHORTEST_TOKEN = 16


def add_parsers(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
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
        gateway = _gateway(agent, store, arguments.user, token)
        await store.maintenance.sessions(user=arguments.user, limit=1)  # a bad store is told here
        # A token from the environment stays out of whatever keeps this output.
        shown = f"${_TOKEN}" if _TOKEN in os.environ else token
        await host(gateway, arguments.host, arguments.port, f"/#token={shown}")


def _gateway(agent: "Agent", store: "Store", user: str, token: str) -> "Gateway":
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
