"""What a route's handler is given: the request with its user, the gateway's state, and its running work.

A handler reaches sessions only through `GatewayRequest.session`, which always uses the
authenticated user. That is what keeps users apart.
"""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from pydantic_core import to_json
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from multimodal_kit._spool import spool
from multimodal_kit._tasks import maybe_await, uninterrupted
from multimodal_kit.agent import Agent
from multimodal_kit.assets import Media
from multimodal_kit.errors import ConfigurationError, MultimodalKitError
from multimodal_kit.events import Event, TurnEnd, TurnError
from multimodal_kit.limits import MB, GatewayLimits
from multimodal_kit.sessions import Session, Store
from multimodal_kit.storage import Namespace, abort_sql
from multimodal_kit.web.admission import RequestRefused, UserLimits, limited_body
from multimodal_kit.web.gateway.forms import Form, parsed
from multimodal_kit.web.serving import Signer

if TYPE_CHECKING:
    from multimodal_kit.voice import VoiceSession


REQUEST_ID = "multimodal_kit.request_id"
_ABORT_POLL = 0.25  # seconds
_CONVERSATION = re.compile(r"(?!\.\.?\Z)[^/\x00-\x1f]{1,200}")  # it must fit in a route
ChooseAgent = Callable[[HTTPConnection, Session], Agent[Any] | Awaitable[Agent[Any] | None] | None]


class Abortable(Protocol):
    """A running turn or voice call."""

    def abort(self) -> None: ...


@dataclass(eq=False, repr=False, kw_only=True)
class GatewayState:
    """A gateway's settings, which `Gateway` describes, and what this worker has under way."""

    agent: Agent[Any]
    store: Store
    library: Callable[[str], str | Awaitable[str | None] | None] | None
    may_edit_library: Callable[[str], bool | Awaitable[bool]] | None
    choose_agent: ChooseAgent | None
    deps: Callable[[HTTPConnection], Any] | None
    finish_turns: bool
    voice: "Callable[..., VoiceSession] | None"
    signer: Signer
    limits: GatewayLimits

    def __post_init__(self) -> None:
        self.user_limits = UserLimits(self.limits)
        self.running = RunningWork(self.store)
        self.feeds: dict[Namespace, TurnFeed] = {}
        """By session, the turn that this worker is running in it."""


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
        self.cleanup.enter_context(self.gateway.running.tracking(work, session))

    async def session(self, conversation: str | None = None) -> Session:
        """This user's session of that id, or of the id in the route."""
        if conversation is None:
            conversation = self.connection.path_params["conversation"]
        if not _CONVERSATION.fullmatch(conversation):
            raise RequestRefused(
                "bad_request",
                "A conversation id has 1 to 200 characters, with no slash or control character.",
            )
        return self.gateway.store.session(
            conversation, user=self.user, library=await self.library_owner()
        )

    async def library_owner(self) -> str | None:
        return await maybe_await(self.gateway.library(self.user)) if self.gateway.library else None

    async def agent(self, session: Session) -> Agent[Any]:
        """The agent that answers this request: the application's choice, or else the gateway's own."""
        choose = self.gateway.choose_agent
        chosen: object = await maybe_await(choose(self.connection, session)) if choose else None
        if chosen is None:
            return self.gateway.agent
        if not isinstance(chosen, Agent):
            raise ConfigurationError(
                f"choose_agent must give an Agent or None, not {type(chosen).__name__}."
            )
        return chosen

    async def deps(self) -> Any:
        return await maybe_await(self.gateway.deps(self.connection)) if self.gateway.deps else None

    async def form(self, kind: type[Form]) -> Form:
        remedy = "Upload large files first, and send their keys."
        body = b"".join([chunk async for chunk in self.body("max_request_bytes", remedy)])
        return parsed(kind, body, self.gateway.limits)

    async def file(self, **options: Any) -> Media:
        """The body as a file, which is spooled as it arrives and lasts until the response ends."""
        mime_type = self.connection.headers.get("content-type", "")
        if mime_type.lower().startswith("multipart/form-data"):
            raise RequestRefused(
                "unsupported_media",
                "Send the file itself as the body, not a form, with its name in ?filename=.",
            )
        file, unwritten = self.cleanup.enter_context(spool()), bytearray()
        async for chunk in self.body("max_upload_bytes", "Send a smaller file."):
            unwritten += chunk
            if len(unwritten) >= MB:
                await uninterrupted(asyncio.to_thread(file.write, unwritten))
                unwritten.clear()
        await uninterrupted(asyncio.to_thread(file.write, unwritten))
        filename = self.connection.query_params.get("filename")
        return Media(file, filename=filename, mime_type=mime_type, **options)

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


class TurnFeed:
    """A running turn's events so far, for clients that come while it runs.

    Each reader keeps its own place in the list, so a slow one never holds the turn back.
    """

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._grown = asyncio.Event()

    @property
    def has_ended(self) -> bool:
        return bool(self._events) and isinstance(self._events[-1], TurnEnd | TurnError)

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._grown.set()

    async def events(self) -> AsyncGenerator[Event, None]:
        """All of the turn's events, from its first to its last."""
        read = 0
        while read < len(self._events) or not self.has_ended:
            if read == len(self._events):
                self._grown.clear()
                await self._grown.wait()
            else:
                yield self._events[read]
                read += 1


@dataclass
class _Running:
    session: Session
    started: float
    session_created_at: float | None = None


class RunningWork:
    """This worker's turns and calls, which a request to any worker can abort.

    Other workers say so through the store. One query for all running work looks for that a few
    times a second, and also finds the sessions that they have deleted.
    """

    def __init__(self, store: Store) -> None:
        self._db = store.backend.db
        self._work: dict[Abortable, _Running] = {}
        self._watcher: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._work)

    @contextmanager
    def tracking(self, work: Abortable, session: Session) -> Iterator[None]:
        self._work[work] = _Running(session, time.monotonic())
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch(), context=Context())
        try:
            yield
        finally:
            del self._work[work]
            if not self._work and self._watcher:
                self._watcher.cancel()
                self._watcher = None

    async def abort(self, session: Session) -> int:
        """Stop a session's work in every worker, and return how much of it is known."""
        here = self.abort_here(session.user, session.id)
        return max(here, await self._db.write(abort_sql.request_abort, session.namespace))

    def abort_here(self, user: str, conversation: str | None) -> int:
        """Stop a user's work in this worker: that of one conversation, or with `None` all."""
        found = [
            work
            for work, running in self._work.items()
            if running.session.user == user and conversation in (None, running.session.id)
        ]
        for work in found:
            work.abort()
        return len(found)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_ABORT_POLL)
            with suppress(MultimodalKitError):  # the turns themselves report a store that fails
                await self._obey_other_workers()

    async def _obey_other_workers(self) -> None:
        # Timed from before the query, a request can only seem older than it is. So it never
        # stops the turn that a client starts as soon as its abort has been answered.
        asked, watched = time.monotonic(), dict(self._work)
        ids = list({running.session.namespace.id for running in watched.values()})
        states = await self._db.read(abort_sql.abort_states, ids)
        for work, running in watched.items():
            created_at, seconds_ago = states.get(running.session.namespace.id, (None, None))
            is_deleted = running.session_created_at not in (None, created_at)
            if is_deleted or (seconds_ago is not None and running.started < asked - seconds_ago):
                work.abort()
            running.session_created_at = created_at
