"""The viewer as an ASGI application."""

import os
from collections.abc import Awaitable, Callable
from functools import partial

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import resolved
from multimodal_kit.errors import (
    AssetNotFoundError,
    ConfigurationError,
    MultimodalKitError,
    RefusedError,
    redact,
)
from multimodal_kit.limits import ADDRESS_SECONDS
from multimodal_kit.sessions import Store

with needs_extra("web", "The viewer"):
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route, Router
    from starlette.types import Receive, Scope, Send

from multimodal_kit.web.serving import Signer
from multimodal_kit.web.viewer.access import Access
from multimodal_kit.web.viewer.files import serve_media
from multimodal_kit.web.viewer.lineage import lineage_page
from multimodal_kit.web.viewer.lists import sessions_page, traces_page
from multimodal_kit.web.viewer.markup import tag
from multimodal_kit.web.viewer.replay import session_page
from multimodal_kit.web.viewer.shell import respond
from multimodal_kit.web.viewer.trace_page import trace_page
from multimodal_kit.web.viewer.visit import Page, Refusal, Visit

Rule = Callable[[Request], Access | Awaitable[Access | None] | None]
_View = Callable[[Visit], Awaitable[Page | Response]]
_VIEWS: dict[str, _View] = {
    "/": sessions_page,
    "/traces": traces_page,
    "/session": session_page,
    "/lineage": lineage_page,
    "/trace": trace_page,
    "/media": serve_media,
}


class Viewer:
    """A store's sessions and traces as web pages: `app.mount("/traces", Viewer(store, access=rule))`.

    `access` is asked on every request, for media too, and refuses by giving `None`. The addresses
    of media last `address_seconds`. Workers that share the traffic need the same `secret`.
    """

    def __init__(
        self,
        store: Store,
        *,
        access: Rule,
        secret: str | bytes | None = None,
        address_seconds: float = ADDRESS_SECONDS,
    ) -> None:
        self._store, self._rule, self._seconds = store, access, address_seconds
        self._signer = Signer(os.urandom(32) if secret is None else secret)
        self._router = Router([Route(path, partial(self._answer, v)) for path, v in _VIEWS.items()])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def _answer(self, view: _View, request: Request) -> Response:
        try:
            access = await self._access(request)
            answer = await view(Visit(request, self._store, access, self._signer, self._seconds))
        except (Refusal, MultimodalKitError) as error:
            refusal = error if isinstance(error, Refusal) else _refusal(error)
            words = tag("div.panel.empty", tag("h1", refusal.title), tag("p", refusal.detail))
            return respond(Page(refusal.title, words), refusal.status)
        return respond(answer) if isinstance(answer, Page) else answer

    async def _access(self, request: Request) -> Access:
        access: object = await resolved(self._rule(request))
        if not access:
            raise RefusedError("You may not use this viewer.")
        if not isinstance(access, Access):
            raise TypeError(f"An access rule gives an Access or None, not {type(access).__name__}.")
        return access


def _refusal(error: MultimodalKitError) -> Refusal:
    if isinstance(error, RefusedError):
        return Refusal(403, "Not permitted", str(error))
    if isinstance(error, AssetNotFoundError):  # its message names other keys
        return Refusal(404, "Deleted", "This file was deleted or has expired.")
    status = 400 if isinstance(error, ConfigurationError) else 502
    return Refusal(status, "Cannot be shown", redact(str(error)))
