"""The `Gateway` class: its table of routes, and what happens around every request.

Every route in the table is wrapped in authentication and the rate limit, so a handler cannot forget
either. Only signed media URLs, the example page and the voice socket, which checks a ticket, are
outside it.
"""

import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack
from functools import cache, partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multimodal_kit._value import new_id
from multimodal_kit.agent import Agent
from multimodal_kit.assets import Asset
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.sessions import Store
from multimodal_kit.web.admission import Admission, Authenticate, RequestRefused, failure_response
from multimodal_kit.web.gateway import calls, records, turns
from multimodal_kit.web.gateway.context import REQUEST_ID, GatewayRequest, GatewayState
from multimodal_kit.web.serving import Signer

if TYPE_CHECKING:
    from multimodal_kit.voice import VoiceSession

ForUser = Callable[[GatewayRequest], Awaitable[Response]]
ForAnyone = Callable[[GatewayState, Request], Awaitable[Response]]
_ROUTES: dict[str, ForUser] = {
    "POST /stream": turns.stream,
    "POST /resume": turns.resume,
    "GET /user": records.user,
    "DELETE /user": records.delete_user,
    "GET /conversations": records.conversations,
    "GET /conversations/{conversation}": records.history,
    "DELETE /conversations/{conversation}": records.delete_conversation,
    "POST /conversations/{conversation}/abort": turns.abort,
    "POST /conversations/{conversation}/assets": records.upload,
    "GET /conversations/{conversation}/assets/{key}": records.link,
    "DELETE /conversations/{conversation}/assets/{key}": records.delete_asset,
}
_GOOD_ID = re.compile(r"[!-~]{1,200}")


class Gateway(GatewayState):
    """An ASGI app that serves an agent. Run it, or mount it in your own. It closes nothing.

    `authenticate` gives a request's user id, or `None` to refuse it. `secret` signs media URLs, and
    must be the same in every worker. `library` gives the owner of the library that a user sees, and
    `deps` each turn's `deps`. With `finish_turns`, a turn goes on when its client leaves. `origins`
    are the other sites whose pages may call it. `voice` is `VoiceSession`, or a `partial` of it with
    your options. `page` serves the example page at `/`.
    """

    def __init__(
        self,
        agent: Agent[Any],
        store: Store,
        *,
        authenticate: Authenticate,
        secret: str | bytes,
        library: Callable[[str], str | Awaitable[str | None] | None] | None = None,
        deps: Callable[[HTTPConnection], Any] | None = None,
        finish_turns: bool = False,
        origins: Collection[str] = (),
        limits: GatewayLimits | None = None,
        voice: "Callable[..., VoiceSession] | None" = None,
        page: bool = False,
    ) -> None:
        self._admission = Admission(authenticate, origins, own_pages=True)
        super().__init__(
            agent=agent,
            store=store,
            library=library,
            deps=deps,
            finish_turns=finish_turns,
            voice=voice,
            signer=Signer(secret),
            limits=limits or GatewayLimits(),
        )
        self._router = Router(self._routes(page), redirect_slashes=False)
        self._app: ASGIApp = self._answer
        if self._admission.origins:
            self._app = CORSMiddleware(
                self._answer,
                allow_origins=self._admission.origins,
                allow_methods=("GET", "POST", "DELETE"),
                allow_headers=("*",),
                allow_credentials=True,
                expose_headers=("x-request-id", "retry-after"),
            )

    def media_path(self, asset: Asset, seconds: float | None = None) -> str:
        """The path, below the gateway's own, from which anyone can fetch the asset for a while."""
        return records.signed_path(self, asset, seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("app", self)  # without one, the router answers errors in its own form
        if scope["type"] != "lifespan":
            given = Headers(scope=scope).get("x-request-id", "")
            scope[REQUEST_ID] = given if _GOOD_ID.fullmatch(given) else new_id()
        await (self._app if scope["type"] == "http" else self._router)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                MutableHeaders(scope=message)["x-request-id"] = scope[REQUEST_ID]
            await send(message)

        try:
            await self._router(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise  # the server then breaks the connection, so no file looks complete
            await failure_response(error, scope[REQUEST_ID])(scope, receive, send_with_id)

    def _routes(self, page: bool) -> list[BaseRoute]:
        def for_user(handle: ForUser) -> "_Endpoint":
            async def admitted(request: Request, cleanup: ExitStack) -> Response:
                user = await self._admission.user_of(request)
                self.user_limits.requests.take(user)
                return await handle(GatewayRequest(self, request, user, cleanup))

            return _Endpoint(admitted)

        def for_anyone(handle: ForAnyone) -> "_Endpoint":
            return _Endpoint(lambda request, cleanup: handle(self, request))

        endpoints = {route: for_user(handle) for route, handle in _ROUTES.items()}
        endpoints["GET /media/{token}"] = for_anyone(records.download)
        if page:
            endpoints["GET /"] = endpoints["GET /static/{name}"] = for_anyone(page_file)
        sockets = []
        if self.voice:
            endpoints["POST /conversations/{conversation}/voice"] = for_user(calls.ticket)
            sockets.append(WebSocketRoute("/voice", partial(calls.answer, self)))
        pages = [
            Route(route.split()[1], endpoint, methods=route.split()[:1])
            for route, endpoint in endpoints.items()
        ]
        return [*pages, *sockets]


class _Endpoint:
    """A route that can hold resources, such as a user's slot, until its whole response has been sent."""

    def __init__(self, handle: Callable[[Request, ExitStack], Awaitable[Response]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as cleanup:
            response = await self._handle(Request(scope, receive), cleanup)
            await response(scope, receive, send)


# The example page.

_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def page_file(gateway: GatewayState, request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in _page_files():
        raise RequestRefused("not_found", "The page has no such file.")
    return Response(_page_files()[name], 200, _PAGE_HEADERS, _PAGE_TYPES[name.rpartition(".")[2]])


@cache
def _page_files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}
