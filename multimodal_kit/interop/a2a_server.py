"""An agent served over A2A, on the official SDK.

A context is a session of the authenticated caller, and a message is one turn in it. The SDK does
the protocol; this module adds users, files by key, and a store of tasks that forgets, since a task
holds copies of the files in its answer.
"""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from multimodal_kit._imports import needs_extra
from multimodal_kit.agent import Agent, Reply, find_references
from multimodal_kit.assets import Asset, Media
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.events import plain
from multimodal_kit.interop import exchange
from multimodal_kit.limits import KEEP_TASKS, MAX_EVENT_BYTES, MAX_KEPT_TASK_BYTES, GatewayLimits
from multimodal_kit.messages import MediaPart
from multimodal_kit.sessions import Session, Store

with needs_extra("a2a", "A2A"):
    from a2a import types
    from a2a.auth.user import User
    from a2a.server.agent_execution import AgentExecutor, RequestContext
    from a2a.server.context import ServerCallContext
    from a2a.server.events import EventQueue
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from a2a.server.routes.common import DefaultServerCallContextBuilder, StarletteUser
    from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
    from a2a.types import ListTasksRequest, ListTasksResponse, Task, TaskState
    from a2a.utils.errors import InternalError
    from google.protobuf.json_format import ParseDict
    from starlette.applications import Starlette
    from starlette.authentication import SimpleUser
    from starlette.requests import Request
    from starlette.routing import Route

    from multimodal_kit.interop import a2a_parts
    from multimodal_kit.web.admission import (
        Authenticate,
        JsonRpcGate,
        UserLimits,
        error_event,
        user_of,
    )

SessionFor = Callable[[str, str], Session]
_MODES = ["text/plain", "application/json", "image/*", "audio/*", "video/*", "application/pdf"]
_STATES = {  # by finish reason; any other is a failure
    "stop": TaskState.TASK_STATE_COMPLETED,
    "length": TaskState.TASK_STATE_COMPLETED,
    "approval": TaskState.TASK_STATE_INPUT_REQUIRED,
    "deferred": TaskState.TASK_STATE_INPUT_REQUIRED,  # WORKING would have a client poll for ever
    "refusal": TaskState.TASK_STATE_REJECTED,
}
_SEND_METHODS = ("SendMessage", "SendStreamingMessage", "message/send", "message/stream")
_RUNNING = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)


def a2a_app(
    agent: Agent[Any],
    store: Store | SessionFor,
    *,
    authenticate: Authenticate,
    url: str,
    name: str,
    description: str,
    card: dict[str, Any] | None = None,
    deps: Any = None,
    origins: Collection[str] = (),
    max_request_bytes: int = MAX_EVENT_BYTES,
    keep_tasks: float = KEEP_TASKS,
    limits: GatewayLimits | None = None,
) -> Starlette:
    """An ASGI app to run or mount at `url`. Its card is public; all else needs `authenticate`.

    A context is the user's session `a2a-CONTEXT` in `store`, which may instead be a function of the
    user's id and the context's. `card` holds further fields of the card, in their JSON form. An
    ended task can be fetched for `keep_tasks` seconds, from the worker that ran it. `limits` gives
    each user's rates, in which a message counts as a turn.
    """
    limits = limits or GatewayLimits()

    def sessions(user: str, context: str) -> Session:
        if isinstance(store, Store):
            return store.session(f"a2a-{context}", user=user)
        return store(user, context)

    published = _card(url, name, description, card or {})
    handler = DefaultRequestHandler(
        _Executor(agent, sessions, deps, limits),
        RecentTasks(sessions, keep_tasks),
        published,
        interrupted_task_timeout=keep_tasks,
    )
    (rpc,) = create_jsonrpc_routes(handler, "/", _CallerFromGate(), enable_v0_3_compat=True)
    gate = JsonRpcGate(
        rpc.app,
        authenticate,
        origins=origins,
        max_bytes=max_request_bytes,
        limits=limits,
        turn_methods=_SEND_METHODS,
    )
    return Starlette(
        routes=[*create_agent_card_routes(published), Route("/", gate, methods=["POST"])]
    )


def _card(url: str, name: str, description: str, more: dict[str, Any]) -> types.AgentCard:
    if not url.startswith(("http://", "https://")):
        raise ConfigurationError("url is where callers reach the agent, such as https://host/a2a.")
    interface = {"url": url.rstrip("/") + "/", "protocolBinding": "JSONRPC"}
    fields = {
        "name": name,
        "description": description,
        "version": "1",
        "supportedInterfaces": [{**interface, "protocolVersion": v} for v in ("1.0", "0.3")],
        "capabilities": {"streaming": True},
        "defaultInputModes": _MODES,
        "defaultOutputModes": _MODES,
        "skills": [{"id": "ask", "name": name, "description": description, "tags": ["chat"]}],
    }
    return ParseDict(fields | more, types.AgentCard())


class _CallerFromGate(DefaultServerCallContextBuilder):
    def build_user(self, request: Request) -> User:
        return StarletteUser(SimpleUser(user_of(request)))


class _Executor(AgentExecutor):
    def __init__(
        self, agent: Agent[Any], sessions: SessionFor, deps: Any, limits: GatewayLimits
    ) -> None:
        self._agent, self._sessions, self._deps = agent, sessions, deps
        self._user_limits = UserLimits(
            limits
        )  # a task may outlast the request that the gate counts

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = _updater(context, event_queue)
        if context.current_task is None:
            status = types.TaskStatus(state=TaskState.TASK_STATE_SUBMITTED)
            await event_queue.enqueue_event(
                types.Task(id=task.task_id, context_id=task.context_id, status=status)
            )
        await task.start_work()
        try:
            with self._user_limits.slot(user := context.call_context.user.user_name):
                session = self._sessions(user, task.context_id)
                await self._answer(context.message or types.Message(), session, task)
        except Exception as error:
            words = error_event(error, task.task_id).message
            await task.failed(task.new_agent_message([types.Part(text=words)]))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """The SDK cancels `execute`, and with it the turn."""
        await _updater(context, event_queue).cancel()

    async def _answer(self, message: types.Message, session: Session, task: TaskUpdater) -> None:
        prompt = [await _input(part, session) for part in message.parts]
        reply = await self._agent.run(
            prompt, session=session, deps=self._deps, idempotency_key=message.message_id or None
        )
        shown = [found.asset.key for found in await find_references(reply.text, session.assets)]
        assets = dict.fromkeys([*reply.assets, *[await session.assets.get(key) for key in shown]])
        files = await a2a_parts.file_parts(assets, exchange.OutgoingFiles())
        if parts := [*self._words(reply), *files]:
            await task.add_artifact(parts, name="answer", last_chunk=True)
        note = await _note(reply)
        await task.update_status(
            _STATES.get(reply.finish_reason, TaskState.TASK_STATE_FAILED),
            task.new_agent_message([types.Part(text=note)]) if note else None,
            metadata={"keys": [*await _uploads(session), *(asset.key for asset in assets)]},
        )

    def _words(self, reply: Reply[Any]) -> list[types.Part]:
        if self._agent.output_schema and reply.output is not None:
            return [ParseDict({"data": plain(reply.output)}, types.Part())]
        return [types.Part(text=reply.text)] if reply.text else []


async def _input(part: types.Part, session: Session) -> str | Media | Asset:
    if not part.HasField("url"):
        return a2a_parts.inline(part)
    return await exchange.resolve_reference(
        part.url, session.assets, part.filename or None, part.media_type or None
    )


async def _uploads(session: Session) -> list[str]:
    """The keys of the files in the latest message of the user."""
    asked = next(m for m in reversed(await session.messages()) if m.role == "user")
    keys = [part.key for part in asked.parts if isinstance(part, MediaPart)]
    return list(await session.assets.find(keys))


async def _note(reply: Reply[Any]) -> str:
    """What the caller would not learn from the answer itself."""
    notes = [degradation.reason for degradation in reply.degradations]
    if reply.finish_reason == "length":
        notes.append("The answer was cut off at its length limit.")
    elif reply.finish_reason == "unknown":
        notes.append("The model stopped for an unknown reason, so its answer may be incomplete.")
    deferred = await reply.session.deferred() if reply.pending else {}
    if names := ", ".join(call.name for call in reply.pending if call.id not in deferred):
        notes.append(f"{names} waits for approval in the application. A new message declines it.")
    if names := ", ".join(call.name for call in reply.pending if call.id in deferred):
        notes.append(
            f"{names} will give its result later. A new message before then interrupts it."
        )
    return " ".join(notes)


def _updater(context: RequestContext, queue: EventQueue) -> TaskUpdater:
    return TaskUpdater(queue, context.task_id or "", context.context_id or "")


class RecentTasks(InMemoryTaskStore):
    """Keeps an ended task for `seconds`, unless memory is short or its session or files are erased."""

    def __init__(self, sessions: SessionFor, seconds: float) -> None:
        super().__init__()
        self._sessions, self._seconds = sessions, seconds
        self._ended: dict[str, tuple[ServerCallContext, int, asyncio.TimerHandle]] = {}
        self._size = 0
        self._deleting: set[asyncio.Task[None]] = set()

    async def save(self, task: Task, context: ServerCallContext) -> None:
        await super().save(task, context)
        self._untrack(task.id)
        if task.status.state not in _RUNNING:
            timer = asyncio.get_running_loop().call_later(self._seconds, self._expire, task.id)
            self._ended[task.id] = context, (size := task.ByteSize()), timer
            self._size += size
        while self._size > MAX_KEPT_TASK_BYTES and len(self._ended) > 1:
            self._expire(next(iter(self._ended)))

    async def get(self, task_id: str, context: ServerCallContext) -> Task | None:
        task = await super().get(task_id, context)
        return None if task is None or await self._erased(task, context) else task

    async def list(self, params: ListTasksRequest, context: ServerCallContext) -> ListTasksResponse:
        while True:
            page = await super().list(params, context)
            if not any([await self._erased(task, context) for task in page.tasks]):
                return page

    async def _erased(self, task: Task, context: ServerCallContext) -> bool:
        """Drop a task if what it holds has been erased.

        The store is asked each time, since another process may have done that.
        """
        if "keys" not in task.metadata:
            return False
        keys = {value.string_value for value in task.metadata.fields["keys"].list_value.values}
        try:
            session = self._sessions(context.user.user_name, task.context_id)
            if len(await session.assets.find(keys)) == len(keys) and await session.messages():
                return False
        except Exception as error:  # the SDK would send its text to the caller
            raise InternalError(error_event(error, task.id).message) from None
        self._untrack(task.id)
        await self.delete(task.id, context)
        return True

    def _expire(self, task_id: str) -> None:
        deleting = asyncio.create_task(self.delete(task_id, self._ended[task_id][0]))
        self._deleting.add(deleting)
        deleting.add_done_callback(self._deleting.discard)
        self._untrack(task_id)

    def _untrack(self, task_id: str) -> None:
        if entry := self._ended.pop(task_id, None):
            self._size -= entry[1]
            entry[2].cancel()
