"""Admission to a JSON-RPC app that does not know of users."""

from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multimodal_kit._value import new_id
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.web.admission import (
    Admission,
    Authenticate,
    body_of,
    described,
    status_and_headers,
)

_USER = "multimodal_kit.user"
_INVALID_REQUEST = -32600


def user_of(request: Request) -> str:
    return str(request.scope[_USER])


class Gate:
    def __init__(
        self, app: ASGIApp, authenticate: Authenticate, origins: Collection[str], max_bytes: int
    ) -> None:
        self._app, self._max_bytes = app, max_bytes
        self._admission = Admission(authenticate, origins, own_pages=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        try:
            scope[_USER] = await self._admission.user_of(request)
            unread: list[Message] = [{"type": "http.request", "body": await self._body(request)}]
        except ClientDisconnect:
            return
        except Exception as error:
            await _refusal(error)(scope, receive, send)
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    async def _body(self, request: Request) -> bytes:
        chunks = body_of(
            request,
            self._max_bytes,
            GatewayLimits.client_timeout,
            setting="max_request_bytes",
            remedy="Send the file by URL.",
        )
        return b"".join([chunk async for chunk in chunks])


def _refusal(error: Exception) -> JSONResponse:
    event = described(error, new_id())
    fault = {"code": _INVALID_REQUEST, "message": event.message}
    return JSONResponse(
        {"jsonrpc": "2.0", "id": None, "error": fault}, *status_and_headers(error, event)
    )
