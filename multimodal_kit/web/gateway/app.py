"""The gateway's routes, and what stands before each of them."""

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
from multimodal_kit.sessions import Session, Store
from multimodal_kit.web.admission import Admission, Authenticate, Refusal, failure_response
from multimodal_kit.web.gateway import calls, routes
from multimodal_kit.web.gateway.context import REQUEST_ID, Abortable, Allowances, GatewayRequest
from multimodal_kit.web.serving import Signer

if TYPE_CHECKING:
    from multimodal_kit.voice import VoiceSession


_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def page_file(gateway: "Gateway", request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in _contents():
        raise Refusal("not_found", "The page has no such file.")
    return Response(_contents()[name], 200, _HEADERS, _TYPES[name.rpartition(".")[2]])


@cache
def _contents() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}


ForUser = Callable[[GatewayRequest], Awaitable[Response]]
ForAnyone = Callable[["Gateway", Request], Awaitable[Response]]
_ROUTES: dict[str, ForUser] = {
    "POST /stream": routes.stream,
    "POST /resume": routes.resume,
    "GET /user": routes.user,
    "DELETE /user": routes.delete_user,
    "GET /conversations": routes.conversations,
    "GET /conversations/{conversation}": routes.history,
    "DELETE /conversations/{conversation}": routes.delete_conversation,
    "POST /conversations/{conversation}/abort": routes.abort,
    "POST /conversations/{conversation}/assets": routes.upload,
    "GET /conversations/{conversation}/assets/{key}": routes.link,
    "DELETE /conversations/{conversation}/assets/{key}": routes.delete_asset,
}
_GOOD_ID = re.compile(r"[!-~]{1,200}")


class Gateway:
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
        self.agent, self.store, self.library, self.deps = agent, store, library, deps
        self.finish_turns, self.voice = finish_turns, voice
        self.signer, self.limits = Signer(secret), limits or GatewayLimits()
        self.allowances = Allowances(self.limits)
        self.running: dict[Abortable, Session] = {}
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
        return routes.signed_path(self.signer, asset, seconds or self.limits.link_seconds)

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
            async def admitted(request: Request, held: ExitStack) -> Response:
                user = await self._admission.user_of(request)
                self.allowances.requests.take(user)
                return await handle(GatewayRequest(self, request, user, held))

            return _Endpoint(admitted)

        def for_anyone(handle: ForAnyone) -> "_Endpoint":
            return _Endpoint(lambda request, held: handle(self, request))

        endpoints = {route: for_user(handle) for route, handle in _ROUTES.items()}
        endpoints["GET /media/{token}"] = for_anyone(routes.download)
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
    """Unlike a plain function as a route, it can hold things until its response has been sent."""

    def __init__(self, handle: Callable[[Request, ExitStack], Awaitable[Response]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:
            response = await self._handle(Request(scope, receive), held)
            await response(scope, receive, send)
