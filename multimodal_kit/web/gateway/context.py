"""What a route's handler is given: the request with its user, the gateway's state, and its limits.

A handler reaches sessions only through `GatewayRequest.session`, which always uses the
authenticated user. That is what keeps users apart. Limits are counted in each worker's memory.
"""

import math
import re
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from pydantic_core import to_json
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from multimodal_kit._tasks import maybe_await
from multimodal_kit.agent import Agent
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.sessions import Session, Store
from multimodal_kit.web.admission import RequestRefused, limited_body
from multimodal_kit.web.gateway.forms import Form, parsed
from multimodal_kit.web.serving import Signer

if TYPE_CHECKING:
    from multimodal_kit.voice import VoiceSession


REQUEST_ID = "multimodal_kit.request_id"
_CONVERSATION = re.compile(r"(?!\.\.?\Z)[^/\x00-\x1f]{1,200}")  # it must fit in a route


class Abortable(Protocol):
    """A running turn or voice call."""

    def abort(self) -> None: ...


@dataclass(eq=False, repr=False, kw_only=True)
class GatewayState:
    """A gateway's settings, which `Gateway` describes, and what this worker has under way."""

    agent: Agent[Any]
    store: Store
    library: Callable[[str], str | Awaitable[str | None] | None] | None
    deps: Callable[[HTTPConnection], Any] | None
    finish_turns: bool
    voice: "Callable[..., VoiceSession] | None"
    signer: Signer
    limits: GatewayLimits

    def __post_init__(self) -> None:
        self.user_limits = UserLimits(self.limits)
        self.running: dict[Abortable, Session] = {}


@dataclass
class GatewayRequest:
    """An HTTP request or a voice connection of an authenticated user."""

    gateway: GatewayState
    connection: HTTPConnection
    user: str
    cleanup: ExitStack
    """Closed once the whole response has been sent."""

    @property
    def request_id(self) -> str:
        return str(self.connection.scope[REQUEST_ID])

    def take_slot(self) -> None:
        """Count this request against the user's limit of concurrent work, until its response ends."""
        self.cleanup.enter_context(self.gateway.user_limits.slot(self.user))

    def track(self, work: Abortable, session: Session) -> None:
        """Let the abort route find this turn or call, until the response ends."""
        self.gateway.running[work] = session
        self.cleanup.callback(self.gateway.running.pop, work)

    async def session(self, conversation: str | None = None) -> Session:
        """This user's session of that id, or of the id in the route."""
        if conversation is None:
            conversation = self.connection.path_params["conversation"]
        if not _CONVERSATION.fullmatch(conversation):
            raise RequestRefused(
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
        """The body's chunks, limited by the field of `GatewayLimits` that `setting` names."""
        assert isinstance(self.connection, Request)
        limits = self.gateway.limits
        most, named = getattr(limits, setting), f"GatewayLimits.{setting}"
        return limited_body(
            self.connection, most, limits.client_timeout, setting=named, remedy=remedy
        )


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, {"cache-control": "no-store"}, "application/json")


class RateLimit:
    """A token bucket for each user: a minute's allowance may be used at once, and refills evenly."""

    def __init__(self, what: str, per_minute: int) -> None:
        self._what, self._per_minute = what, per_minute
        self._refilled_at = OrderedDict[str, float]()
        """When each user's allowance will be full again. Those idle for longest come first."""

    def take(self, user: str) -> None:
        now, users = time.monotonic(), self._refilled_at
        while users and next(iter(users.values())) <= now:
            users.popitem(last=False)
        owed = max(users.get(user, now) - now, 0) + 60 / self._per_minute
        if owed > 60:
            wait = math.ceil(owed - 60)
            raise RequestRefused(
                "too_many_requests",
                f"The limit is {self._per_minute:,} {self._what} a minute "
                f"(GatewayLimits.{self._what}_per_minute). Try again in {wait} s.",
                retry_after=wait,
            )
        users[user] = now + owed
        users.move_to_end(user)


class UserLimits:
    """How often, and how much at once, each user may ask of this worker."""

    def __init__(self, limits: GatewayLimits) -> None:
        self.requests = RateLimit("requests", limits.requests_per_minute)
        self.turns = RateLimit("turns", limits.turns_per_minute)
        self.downloads = RateLimit("downloads", limits.downloads_per_minute)
        self._most, self._running = limits.max_concurrent, Counter[str]()

    @contextmanager
    def slot(self, user: str) -> Iterator[None]:
        if self._running[user] >= self._most:
            raise RequestRefused(
                "too_many_requests",
                f"{self._most} turns, uploads and calls of yours are under way "
                "(GatewayLimits.max_concurrent). Try again when one has ended.",
                retry_after=1,
            )
        self._running[user] += 1
        try:
            yield
        finally:
            self._running[user] -= 1
            if not self._running[user]:
                del self._running[user]
