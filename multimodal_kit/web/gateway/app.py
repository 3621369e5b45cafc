"""The `Gateway` class: its table of routes, and what happens around every request.

Every route in the table is wrapped in authentication and the rate limit, so a handler cannot forget
either. Only the page and the routes that check a signed token are outside it: media, late results
and the voice socket.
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
from multimodal_kit.agent import Agent, RunContext
from multimodal_kit.assets import Asset
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.sessions import Store
from multimodal_kit.web.admission import Admission, Authenticate, RequestRefused, failure_response
from multimodal_kit.web.gateway import ai_sdk, calls, openai_api, records, turns
from multimodal_kit.web.gateway.context import REQUEST_ID, ChooseAgent, GatewayRequest, GatewayState
from multimodal_kit.web.serving import Signer

if TYPE_CHECKING:
    from multimodal_kit.voice import VoiceSession

ForUser = Callable[[GatewayRequest], Awaitable[Response]]
ForAnyone = Callable[[GatewayState, Request], Awaitable[Response]]
_ROUTES: dict[str, ForUser] = {
    "POST /stream": turns.stream,
    "POST /retry": turns.retry,
    "POST /resume": turns.resume,
    "GET /v1/models": openai_api.models,
    "GET /v1/models/{model:path}": openai_api.models,
    "POST /v1/chat/completions": openai_api.completions,
    "POST /ai-sdk": ai_sdk.chat,
    "GET /ai-sdk/{conversation}/stream": ai_sdk.nothing_to_resume,
    "GET /user": records.user,
    "DELETE /user": records.delete_user,
    "GET /conversations": records.conversations,
    "GET /conversations/{conversation}": records.history,
    "DELETE /conversations/{conversation}": records.delete_conversation,
    "PATCH /conversations/{conversation}": records.rename,
    "POST /conversations/{conversation}/rewind": records.rewind,
    "POST /conversations/{conversation}/fork": records.fork,
    "GET /conversations/{conversation}/events": turns.follow,
    "POST /conversations/{conversation}/abort": turns.abort,
    "POST /conversations/{conversation}/assets": records.upload,
    "GET /conversations/{conversation}/assets/{key}": records.link,
    "DELETE /conversations/{conversation}/assets/{key}": records.delete_asset,
    "GET /library": records.library,
    "POST /library": records.upload_to_library,
    "DELETE /library/{key}": records.delete_from_library,
}
_WEEK = 7 * 24 * 3600
_GOOD_ID = re.compile(r"[!-~]{1,200}")


class Gateway(GatewayState):
    """An ASGI app that serves an agent. Run it, or mount it in your own. It closes nothing.

    `authenticate` gives a request's user id, or `None` to refuse it. `secret` signs URLs, and must
    be the same in every worker. `library` gives the owner of the library that a user sees, and
    `may_edit_library` says whether they may change it. `choose_agent` gives another agent for a
    request and its session, and `deps` each turn's `deps`. With `finish_turns`, which is on if `page`
    is, a turn goes on when its client leaves. `origins` are the other sites whose pages may call it.
    `voice` is `VoiceSession`, or a `partial` of it with your options. `page` serves the chat page.
    """

    def __init__(
        self,
        agent: Agent[Any],
        store: Store,
        *,
        authenticate: Authenticate,
        secret: str | bytes,
        library: Callable[[str], str | Awaitable[str | None] | None] | None = None,
        may_edit_library: Callable[[str], bool | Awaitable[bool]] | None = None,
        choose_agent: ChooseAgent | None = None,
        deps: Callable[[HTTPConnection], Any] | None = None,
        finish_turns: bool | None = None,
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
            may_edit_library=may_edit_library,
            choose_agent=choose_agent,
            deps=deps,
            finish_turns=page if finish_turns is None else finish_turns,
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
                allow_methods=("GET", "POST", "PATCH", "DELETE"),
                allow_headers=("*",),
                allow_credentials=True,
                expose_headers=("x-request-id", "retry-after", "x-conversation-id"),
            )

    def media_path(self, asset: Asset, seconds: float | None = None) -> str:
        """The path, below the gateway's own, from which anyone can fetch the asset for a while."""
        return records.signed_path(self, asset, seconds)

    def result_path(self, run: RunContext, seconds: float = _WEEK) -> str:
        """In a tool that raises `Deferred`: the path to which a job may post this call's result.

        Whoever has it can make the result up, so give it to the job alone.
        """
        return turns.result_path(self, run, seconds)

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
            is_openai = scope["path"].removeprefix(scope.get("root_path", "")).startswith("/v1/")
            failure = openai_api.failure_response if is_openai else failure_response
            await failure(error, scope[REQUEST_ID])(scope, receive, send_with_id)

    def _routes(self, page: bool) -> list[BaseRoute]:
        def for_user(handle: ForUser) -> "_Endpoint":
            async def admitted(request: Request, cleanup: ExitStack) -> Response:
                user = await self._admission.user_of(request)
                self.user_limits.requests.take(user)
                return await handle(GatewayRequest(self, request, user, cleanup))

            return _Endpoint(admitted)

        def for_anyone(handle: ForAnyone) -> "_Endpoint":
            return _Endpoint(lambda request, cleanup: handle(self, request))

        async def late_result(request: Request, cleanup: ExitStack) -> Response:
            user, *call = turns.result_grant(self, request.path_params["token"])
            self.user_limits.requests.take(user)
            return await turns.late_result(GatewayRequest(self, request, user, cleanup), *call)

        endpoints = {route: for_user(handle) for route, handle in _ROUTES.items()}
        endpoints["GET /media/{token}"] = for_anyone(records.download)
        endpoints["POST /results/{token}"] = _Endpoint(late_result)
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


# The chat page.

_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "txt": "text/plain"}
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
