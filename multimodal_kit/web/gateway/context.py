"""One user's request, or voice connection."""

import math
import re
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from pydantic_core import to_json
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from multimodal_kit._tasks import maybe_await
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.sessions import Session
from multimodal_kit.web.admission import Refusal, body_of
from multimodal_kit.web.gateway.forms import Form, parsed

if TYPE_CHECKING:
    from multimodal_kit.web.gateway.app import Gateway


REQUEST_ID = "multimodal_kit.request_id"
_CONVERSATION = re.compile(r"(?!\.\.?\Z)[^/\x00-\x1f]{1,200}")  # it must fit in a route


class Abortable(Protocol):
    """A turn or a call."""

    def abort(self) -> None: ...


@dataclass
class GatewayRequest:
    gateway: "Gateway"
    connection: HTTPConnection
    user: str
    held: ExitStack
    """Closed once the whole response has been sent."""

    @property
    def request_id(self) -> str:
        return str(self.connection.scope[REQUEST_ID])

    def take_slot(self) -> None:
        self.held.enter_context(self.gateway.allowances.ref(self.user))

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
        library: str | None = await maybe_await(owner(self.user)) if owner else None
        return self.gateway.store.session(conversation, user=self.user, library=library)

    async def deps(self) -> Any:
        return await maybe_await(self.gateway.deps(self.connection)) if self.gateway.deps else None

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


class Rate:
    """A minute's allowance may be used at once, and comes back evenly."""

    def __init__(self, what: str, per_minute: int) -> None:
        self._what, self._per_minute = what, per_minute
        self._whole_at = OrderedDict[str, float]()
        """When each user has a whole allowance again; the longest idle come first."""

    def take(self, user: str) -> None:
        now, users = time.monotonic(), self._whole_at
        while users and next(iter(users.values())) <= now:
            users.popitem(last=False)
        owed = max(users.get(user, now) - now, 0) + 60 / self._per_minute
        if owed > 60:
            wait = math.ceil(owed - 60)
            raise Refusal(
                "too_many_requests",
                f"The limit is {self._per_minute:,} {self._what} a minute "
                f"(GatewayLimits.{self._what}_per_minute). Try again in {wait} s.",
                retry_after=wait,
            )
        users[user] = now + owed
        users.move_to_end(user)


class Allowances:
    def __init__(self, limits: GatewayLimits) -> None:
        self.requests = Rate("requests", limits.requests_per_minute)
        self.turns = Rate("turns", limits.turns_per_minute)
        self.downloads = Rate("downloads", limits.downloads_per_minute)
        self._most, self._under_way = limits.max_concurrent, Counter[str]()

    @contextmanager
    def ref(self, user: str) -> Iterator[None]:
        if self._under_way[user] >= self._most:
            raise Refusal(
                "too_many_requests",
                f"{self._most} turns, uploads and calls of yours are under way "
                "(GatewayLimits.max_concurrent). Try again when one has ended.",
                retry_after=1,
            )
        self._under_way[user] += 1
        try:
            yield
        finally:
            self._under_way[user] -= 1
            if not self._under_way[user]:
                del self._under_way[user]
