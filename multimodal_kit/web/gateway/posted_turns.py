"""Turns for clients that post their whole history: what `/v1` and `/ai-sdk` have in common.

The history is lined up with a session, and the agent is then given only its end: a new message, the
results of the client's tools, or nothing, for another answer. A posted history is the user's claim,
so each message that is new to the session passes the agent's hooks, however old it says it is.
"""

import json
import re
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Protocol
from urllib.parse import quote

from pydantic_core import to_json, to_jsonable_python
from starlette.types import Message, Receive, Scope, Send

from multimodal_kit.agent import (
    AfterTool,
    Agent,
    BeforeInput,
    BeforeModel,
    HookEvent,
    RunContext,
    RunOptions,
    TurnStream,
    gather_inputs,
)
from multimodal_kit.agent.tools import call_off_loop
from multimodal_kit.assets import Asset, Media
from multimodal_kit.errors import (
    AssetKeyError,
    AssetNotFoundError,
    HistoryError,
    MediaError,
    RefusedError,
)
from multimodal_kit.events import Event, TurnError
from multimodal_kit.messages import ToolCallPart
from multimodal_kit.sessions import Session, Turn
from multimodal_kit.sessions.lining_up import line_up, remember
from multimodal_kit.sessions.posted import Content, PostedKey, PostedMessage
from multimodal_kit.web.admission import RequestRefused, error_event, failure_response
from multimodal_kit.web.gateway.context import GatewayRequest
from multimodal_kit.web.gateway.forms import Form, parsed
from multimodal_kit.web.gateway.records import asset_for_token, signed_path
from multimodal_kit.web.gateway.turns import TurnResponse, is_preamble, shared

CLIENT_CALL = "the client's own tool"
"""The token of a deferred call that the client is to run. It may give no other call's result."""
_MAX_HISTORY_PARTS = 40_000  # each is about five JSON values
_MAX_FILES = 1_000
_TARGET = "](asset:"
_REFERENCE = re.compile(r"\]\(asset:(?://)?([^\s()]{1,200})\)")
_UNFINISHED = re.compile(r"\]\(asset:[^\s()]{0,202}\Z")


async def history_form(request: GatewayRequest, kind: type[Form]) -> Form:
    remedy = "Begin a new conversation, or send smaller files."
    body = b"".join([chunk async for chunk in request.body("max_history_bytes", remedy)])
    return parsed(kind, body, replace(request.gateway.limits, max_parts=_MAX_HISTORY_PARTS))


def check_history(request: GatewayRequest, posted: Sequence[PostedMessage]) -> None:
    """Refuse a list that is too large or that asks nothing, before any session is touched."""
    limits = request.gateway.limits
    if not posted or posted[-1].role not in ("user", "tool"):
        raise RequestRefused(
            "bad_request", "The last message must be the user's or a tool's result."
        )
    # Earlier messages are not checked: one that was refused once would end the conversation.
    if len(posted[-1].content) > limits.max_parts or len(posted[-1].text) > limits.max_text:
        raise RequestRefused(
            "too_large",
            f"A message holds up to {limits.max_parts} parts and {limits.max_text:,} characters "
            "(GatewayLimits.max_parts and max_text). Attach a longer text as a file.",
        )
    if sum(len(message.files) for message in posted) > _MAX_FILES:
        raise RequestRefused(
            "too_large",
            f"A history holds up to {_MAX_FILES:,} files. Leave out its oldest messages.",
        )


async def start_turn(
    request: GatewayRequest,
    agent: Agent[Any],
    session: Session,
    posted: Sequence[PostedMessage],
    *,
    may_rewind: bool = True,
) -> TurnStream:
    """Line the history up with the session, and return the turn that answers it."""
    deps = await request.deps()
    options = RunOptions(deps=deps, request_id=request.request_id)
    waiting = {id for id, call in (await session.deferred()).items() if call.token == CLIENT_CALL}

    def left_to_agent(new: Sequence[PostedMessage]) -> int:
        if new and new[-1].role == "user":
            return 0 if new[-1].relays and len(new) > 1 else 1
        return len(new) if {message.call_id for message in new} == waiting else 0

    calls = {call.id: call for message in posted for call in message.calls}

    async def screen(turn: Turn, message: PostedMessage) -> PostedMessage:
        if message.role == "assistant":
            return await _with_linked_files(request, session, message)
        if not agent.hooks:
            return message
        return await _screened(
            agent, RunContext(session, deps, turn, message.call_id), calls, message
        )

    found = await line_up(
        session, posted, may_rewind=may_rewind, leave=left_to_agent, screen=screen
    )
    left = posted[found.known :]
    agent = agent.with_options(hooks=[_TurnStart(left, found.rows), *agent.hooks])
    if not left:
        return agent.stream(session=session, **options)
    if left[0].role == "user":
        return agent.stream(await _inputs(session, left[0]), session=session, **options)
    results = {
        message.call_id or "": await _inputs(session, message) if message.files else message.text
        for message in left
    }
    return agent.resume_stream(session, results, **options)


class _TurnStart:
    """A hook for the moment at which the turn has the session, which it lacked since the lining up."""

    def __init__(self, added: Sequence[PostedMessage], rows: int) -> None:
        self._added, self._rows, self._has_run = added, rows, False

    async def __call__(self, event: HookEvent) -> None:
        if self._has_run or not isinstance(event, BeforeInput | BeforeModel):
            return
        new = [row.message for row in event.run.turn.history.rows[self._rows :]]
        has_prompt = isinstance(event, BeforeModel) and any(m.role == "user" for m in self._added)
        if sum(message.role == "user" for message in new) > has_prompt:
            raise HistoryError("Another request has just changed this conversation. Try again.")
        if isinstance(event, BeforeModel):
            self._has_run = True
            by_call = {(m.tool_results[0].call_id if m.tool_results else None): m for m in new}
            for message in self._added:
                if stored := by_call.get(message.call_id):
                    await remember(event.run.session, message, stored)


async def _with_linked_files(
    request: GatewayRequest, session: Session, answer: PostedMessage
) -> PostedMessage:
    """An answer that is new to this session, with the user's own files that it links to.

    A turn's results are lost with it when its question or its answer is changed afterwards, as Open
    WebUI does when it takes retrieved text out of a question. The user still sees those pictures.
    A link that has expired, or whose file is gone, brings nothing.
    """
    files: dict[str, PostedKey] = {}
    for link in answer.links[: request.gateway.limits.max_parts]:
        with suppress(RequestRefused, AssetKeyError, AssetNotFoundError, MediaError):
            asset = await asset_for_token(request.gateway, link["token"])
            if asset.registry.namespace.owner == request.user and asset.info.tool:
                key = (await _brought_over(session, asset)).key
                files[key] = PostedKey(key)
    return replace(answer, content=[*answer.content, *files.values()]) if files else answer


async def _brought_over(session: Session, asset: Asset) -> Asset:
    """The asset in this session. A copy keeps its key if that is free, and the parents that are here."""
    here = {each.digest: each for each in await session.assets.list(rewound=True)}
    if asset.digest in here:
        return here[asset.digest]
    parents = []
    for key in asset.parents:
        with suppress(AssetNotFoundError):
            if (digest := (await asset.registry.get(key)).digest) in here:
                parents.append(here[digest])
    return await session.assets.add(asset, asset.key, parents=parents, tool=asset.info.tool)


async def _inputs(session: Session, message: PostedMessage) -> list[str | Media]:
    """A message's content as an agent takes it."""
    return [
        Media(await session.assets.get(item.key)) if isinstance(item, PostedKey) else item
        for item in message.content
    ]


async def _screened(
    agent: Agent[Any], run: RunContext, calls: Mapping[str, ToolCallPart], message: PostedMessage
) -> PostedMessage:
    """An earlier message as the agent's hooks leave it."""
    try:
        inputs = await _inputs(run.session, message)
    except AssetNotFoundError as error:
        inputs = [message.text, f"[The files of this message are left out. {error}]"]
    event: BeforeInput | AfterTool = BeforeInput(run, inputs)
    if message.role == "tool":
        event = AfterTool(
            run, calls[message.call_id or ""], inputs if message.files else message.text
        )
    try:
        for hook in agent.hooks:
            await call_off_loop(hook, event)
    except RefusedError as refusal:
        if isinstance(event, BeforeInput):
            raise
        return replace(message, content=[str(refusal)], is_error=True)
    if isinstance(event, BeforeInput):
        return replace(message, content=[*map(_as_posted, gather_inputs(event.inputs, ()))])
    listed = event.result if isinstance(event.result, list) else [event.result]
    return replace(message, content=[*map(_as_posted, listed)])


def _as_posted(item: object) -> Content:
    if isinstance(item, Media) and isinstance(item.source, Asset):
        return PostedKey(item.source.key, item.view)
    return item if isinstance(item, str | Media) else to_json(item, fallback=str).decode()


# Links to assets.


class Links:
    """Gives a turn's assets URLs that a chat can keep, and puts them into its streamed text.

    Each ends with the turn's id, by which an answer is recognised when it is posted again.
    """

    def __init__(self, request: GatewayRequest, session: Session, turn: TurnStream) -> None:
        self._gateway, self._assets = request.gateway, session.assets
        self._turn_id = turn.turn.trace.id
        connection = request.connection
        root = connection.scope.get("root_path", "")
        self._root = str(connection.url.replace(path=quote(root.rstrip("/")), query=""))
        self._held = ""
        self.linked = set[str]()
        """The keys that the text has named."""

    def url(self, asset: Asset) -> str:
        path = signed_path(self._gateway, asset, self._gateway.limits.history_link_seconds)
        return f"{self._root}{path}#turn={self._turn_id}"

    async def rewrite(self, delta: str) -> str:
        """The text that can be sent now, with URLs for its references. The start of one is held."""
        text = self._held + delta
        if "]" not in text:
            return text
        last = text.rindex("]")
        is_open = _TARGET.startswith(text[last:]) or _UNFINISHED.match(text, last)
        text, self._held = (text[:last], text[last:]) if is_open else (text, "")
        found = await self._assets.find(_REFERENCE.findall(text))
        self.linked.update(asset.key for asset in found.values())
        return _REFERENCE.sub(
            lambda m: f"]({self.url(found[m[1]])})" if m[1] in found else m[0], text
        )

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


# Server-sent events.


class Chunks(Protocol):
    """Writes a turn's events in one client protocol."""

    async def of(self, event: Event) -> Sequence[object]: ...

    def of_error(self, error: TurnError) -> Sequence[object]: ...


class EventStream(TurnResponse):
    """A turn as server-sent events. To close the connection is how these clients say stop."""

    failure = staticmethod(failure_response)

    def __init__(
        self, request: GatewayRequest, session: Session, turn: TurnStream, chunks: Chunks
    ) -> None:
        events = shared(turn, request, session, spoken=False)
        super().__init__(self._translated(events), request, finish=False)
        self.headers["content-type"] = "text/event-stream"
        self._chunks, self._written = chunks, deque[Sequence[object]]()

    async def _translated(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        """Translating may read the store, so it is done in the turn's task, in the events' order."""
        async with aclosing(events):
            async for event in events:
                self._written.append(await self._chunks.of(event))
                yield event

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_comments(message: Message) -> None:
            """The space that keeps lines of JSON alive would spoil the next event here."""
            is_space = message.get("body") == b" "
            await send({**message, "body": b": keep-alive\n\n"} if is_space else message)

        items = self._first = await super()._first_items()
        if items and isinstance(items[-1], Exception) and all(map(is_preamble, items[:-1])):
            await self.failure(items[-1], self._request_id)(scope, receive, send)
        else:
            await super()._write(scope, receive, with_comments)

    async def _first_items(self) -> list[Event | Exception | None]:
        return self._first

    def _lines(self, items: list[Event | Exception | None]) -> bytes:
        chunks: list[object] = []
        for item in items:
            if isinstance(item, Exception):
                chunks += self._chunks.of_error(error_event(item, self._request_id))
            elif item is not None:
                chunks += self._written.popleft()
        # As ASCII, since some readers take U+2028 for the end of a line.
        lines = [
            json.dumps(chunk, default=to_jsonable_python, separators=(",", ":")).encode()
            for chunk in chunks
        ] + [b"[DONE]"] * self._ended
        return b"".join([b"data: %b\n\n" % line for line in lines])
