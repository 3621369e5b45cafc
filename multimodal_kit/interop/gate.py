"""What stands before our servers: the application's authentication, and a limit on size."""

from collections.abc import Awaitable, Callable, Collection

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multimodal_kit._tasks import resolved
from multimodal_kit.errors import ConfigurationError, RefusedError

Authenticate = Callable[[Request], str | Awaitable[str | None] | None]
_USER = "multimodal_kit.user"


def user_of(request: Request) -> str:
    return str(request.scope[_USER])


class Gate:
    def __init__(
        self, app: ASGIApp, authenticate: Authenticate, origins: Collection[str], max_bytes: int
    ) -> None:
        if not callable(authenticate):
            raise ConfigurationError(
                "authenticate must be a function that gives a request's user id, or None to refuse."
            )
        self._app, self._authenticate, self._max_bytes = app, authenticate, max_bytes
        self._origins = {origins} if isinstance(origins, str) else set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        try:
            admitted = await self._admit(request)
        except ClientDisconnect:
            return
        if isinstance(admitted, Response):
            await admitted(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": admitted}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    async def _admit(self, request: Request) -> bytes | Response:
        # Otherwise any web page could act with the cookies, or on the network, of its visitor.
        if "origin" in request.headers and request.headers["origin"] not in self._origins:
            return _refusal(403, "Pages of this origin may not call the server (origins).")
        try:
            user: object = await resolved(self._authenticate(request))
        except RefusedError as error:
            return _refusal(403, str(error))
        if not (user and isinstance(user, str)):
            return _refusal(401, "The request is not authenticated.")
        request.scope[_USER] = user
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_bytes:
                limit = f"{self._max_bytes:,} bytes (max_request_bytes)"
                return _refusal(413, f"The request is over {limit}. Send the file by URL.")
        return bytes(body)


def _refusal(status: int, message: str) -> Response:
    challenge = {"www-authenticate": "Bearer"} if status == 401 else None
    error = {"code": -32600, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status, challenge)
