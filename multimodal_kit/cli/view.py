"""`multimodal-kit view`: a store's sessions and traces, in a browser on this machine."""

import argparse
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from multimodal_kit._imports import needs_extra
from multimodal_kit.cli.hosting import host
from multimodal_kit.cli.options import add_store_arguments, existing_store

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from multimodal_kit import Store


def add_parsers(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "see a store's sessions and traces, and what each model call was sent"
    parser = add_parser("view", help=summary, description=summary)
    add_store_arguments(parser)
    parser.add_argument("--port", type=int, default=0, help="on loopback (default: a free one)")
    parser.set_defaults(run=view)


async def view(arguments: argparse.Namespace) -> None:
    token = secrets.token_urlsafe(24)
    async with existing_store(arguments) as store:
        await store.maintenance.sessions(limit=1)  # a wrong key is told here, not in the browser
        await host(_behind(token, store), "127.0.0.1", arguments.port, f"/{token}/")


def _behind(token: str, store: "Store") -> "ASGIApp":
    """The token is in the path, since a cookie would also go to every other port of this machine."""
    with needs_extra("web", "The viewer"):
        from starlette.requests import Request
        from starlette.responses import PlainTextResponse
        from starlette.routing import Mount, Route, Router

    from multimodal_kit.web.viewer import EVERYONE, Access, Viewer

    def rule(request: Request) -> Access | None:
        given = request.path_params["token"].encode()
        return Access(EVERYONE) if secrets.compare_digest(given, token.encode()) else None

    hint = PlainTextResponse("Open the whole address that `multimodal-kit view` printed.", 403)
    return Router([Route("/", hint), Mount("/{token}", Viewer(store, access=rule))])
