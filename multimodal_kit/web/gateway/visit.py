"""One user's request, or voice connection."""

import re
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from pydantic_core import to_json
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from multimodal_kit._tasks import resolved
from multimodal_kit.sessions import Session
from multimodal_kit.web.admission import body_of
from multimodal_kit.web.failures import Refusal
from multimodal_kit.web.gateway.forms import Form, parsed

if TYPE_CHECKING:
    from multimodal_kit.web.gateway.app import Gateway

REQUEST_ID = "multimodal_kit.request_id"
_CONVERSATION = re.compile(r"(?!\.\.?\Z)[^/\x00-\x1f]{1,200}")  # it must fit in a route


class Abortable(Protocol):
    """A turn or a call."""

    def abort(self) -> None: ...


@dataclass
class Visit:
    gateway: "Gateway"
    connection: HTTPConnection
    user: str
    held: ExitStack
    """Closed once the whole response has been sent."""

    @property
    def request_id(self) -> str:
        return str(self.connection.scope[REQUEST_ID])

    def take_slot(self) -> None:
        self.held.enter_context(self.gateway.allowances.slot(self.user))

    def track(self, work: Abortable, session: Session) -> None:
        self.gateway.running[work] = session
        self.held.callback(self.gateway.running.pop, work)

    async def session(self, conversation: str | None = None) -> Session:
        """The only way from a request to a session, and it is always this user's."""
        if conversation is None:
            conversation = self.connection.path_params["conversation"]
        if not _CONVERSATION.fullmatch(conversation):
            raise Refusal(
                "bad_request",
                "A conversation id has 1 to 200 characters, with no slash or control character.",
            )
        owner = self.gateway.library
        library: str | None = await resolved(owner(self.user)) if owner else None
        return self.gateway.store.session(conversation, user=self.user, library=library)

    async def deps(self) -> Any:
        return await resolved(self.gateway.deps(self.connection)) if self.gateway.deps else None

    async def form(self, kind: type[Form]) -> Form:
        remedy = "Upload large files first, and send their keys."
        body = b"".join([chunk async for chunk in self.body("max_request_bytes", remedy)])
        return parsed(kind, body, self.gateway.limits)

    def body(self, setting: str, remedy: str) -> AsyncIterator[bytes]:
        assert isinstance(self.connection, Request)
        limits = self.gateway.limits
        most, named = getattr(limits, setting), f"GatewayLimits.{setting}"
        return body_of(self.connection, most, limits.client_timeout, setting=named, remedy=remedy)


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, {"cache-control": "no-store"}, "application/json")
