"""A remote A2A agent, as a tool."""

import asyncio
import re
from collections.abc import Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Unpack
from urllib.parse import urlsplit
from uuid import UUID, uuid4

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import uninterrupted
from multimodal_kit.agent import RunContext, Tool, ToolOptions
from multimodal_kit.assets import Asset, Media
from multimodal_kit.errors import ConfigurationError, ProviderError, ToolError
from multimodal_kit.interop import exchange
from multimodal_kit.limits import (
    CONNECT_TIMEOUT,
    MAX_LINKS,
    MAX_WAITING_TASKS,
    REQUEST_TIMEOUT,
    Limits,
)
from multimodal_kit.net import Call, Service
from multimodal_kit.sessions import Session

with needs_extra("a2a", "A2A"):
    from a2a import types
    from a2a.client import Client, ClientCallContext, ClientConfig, ClientFactory
    from a2a.client.card_resolver import parse_agent_card
    from a2a.utils.errors import A2AError
    from google.protobuf.json_format import ParseError

    from multimodal_kit.interop import a2a_parts

_State = types.TaskState
_RUNNING = (_State.TASK_STATE_UNSPECIFIED, _State.TASK_STATE_SUBMITTED, _State.TASK_STATE_WORKING)
_BINDINGS = ["JSONRPC", "HTTP+JSON"]


async def remote_agent(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    endpoint: str | None = None,
    allow_private: bool = False,
    **options: Unpack[ToolOptions],
) -> Tool:
    """Read the card of the agent at `url`, and give a tool that asks it. There is nothing to close.

    Each session has a conversation of its own with the agent. `endpoint` stands in for the address
    in the card, which is otherwise taken only at the origin of `url`. `options` are those of `tool`.
    """
    card = await _read_card(url, headers or {})
    _choose_interfaces(card, url, endpoint)
    skills = [skill.description for skill in card.skills]
    options.setdefault("name", exchange.tool_name(f"ask_{card.name.lower()}"))
    options.setdefault("description", " ".join(dict.fromkeys([card.description, *skills]))[:2000])
    return Tool(_RemoteAgent(card, dict(headers or {}), allow_private).ask, **options)


async def _read_card(url: str, headers: Mapping[str, str]) -> types.AgentCard:
    service = Service("The A2A agent", url, headers=headers, secrets=list(headers.values()))
    path = url if urlsplit(url).path.endswith(".json") else ".well-known/agent-card.json"
    try:
        with (await service.send(Call(path, "GET"))).reading() as data:
            return parse_agent_card(data)
    except ParseError as error:
        raise ProviderError(f"The A2A agent's card is malformed: {error}") from None
    finally:
        await service.aclose()


def _choose_interfaces(card: types.AgentCard, url: str, endpoint: str | None) -> None:
    """A card could send our credentials and files anywhere, a private address included."""
    usable = [each for each in card.supported_interfaces if each.protocol_binding in _BINDINGS]
    for each in usable:
        each.url = endpoint or each.url
    trusted = [each for each in usable if endpoint or _origin(each.url) == _origin(url)]
    if not trusted:
        raise ConfigurationError(
            "The agent's card names no JSON-RPC or REST address at the origin that it was read "
            "from. If you trust another, pass it as endpoint."
        )
    del card.supported_interfaces[:]
    card.supported_interfaces.extend(trusted)


def _origin(url: str) -> tuple[str, str]:
    scheme, host, *_ = urlsplit(url.lower())
    return scheme, host.removesuffix(":443" if scheme == "https" else ":80")


@dataclass(repr=False)
class _RemoteAgent:
    card: types.AgentCard
    headers: dict[str, str]
    allow_private: bool
    waiting: dict[str, str] = field(default_factory=dict)
    """For each context, the task that has asked a question."""

    async def ask(self, run: RunContext, message: str, files: list[Asset] | None = None) -> Any:
        outbox, context = exchange.Outbox(), await self._context_id(run.session)
        sent = types.Message(
            message_id=str(uuid4()),
            context_id=context,
            task_id=self.waiting.pop(context, ""),
            role=types.Role.ROLE_USER,
            parts=[types.Part(text=message), *await a2a_parts.file_parts(files or (), outbox)],
        )
        try:
            task = await self._send(sent, run.request_id)
        except A2AError as error:
            raise ToolError(outbox.scrubbed(f"The remote agent failed: {error}")) from None
        parts = [part for artifact in task.artifacts for part in a2a_parts.joined(artifact.parts)]
        items = await self._received([*parts, *task.status.message.parts], run.session.store.limits)
        words = outbox.scrubbed("\n".join(item for item in items if isinstance(item, str)))
        words = re.sub(r"\]\(asset:[\w/-]+\)", "](attached)", words)  # its keys are not ours
        if task.status.state == _State.TASK_STATE_INPUT_REQUIRED:
            self._remember(context, task.id)
            words += "\n[The agent waits for an answer. Call this tool again to give it.]"
        elif task.status.state != _State.TASK_STATE_COMPLETED:
            state = _State.Name(task.status.state).removeprefix("TASK_STATE_").lower()
            raise ToolError(f"The remote agent's task ended as {state}. {words}")
        media = [item for item in items if isinstance(item, Media)]
        return [*filter(None, [words]), *media] if media else words

    async def _context_id(self, session: Session) -> str:
        """The same in every process, new if the session is made anew, and naming nobody."""
        begun = [message.created_at.isoformat() for message in (await session.messages())[:1]]
        seed = ascii((self.card.supported_interfaces[0].url, session.user, session.id, begun))
        return str(UUID(bytes=sha256(seed.encode()).digest()[:16], version=4))

    def _remember(self, context: str, task_id: str) -> None:
        self.waiting[context] = task_id
        if len(self.waiting) > MAX_WAITING_TASKS:
            del self.waiting[next(iter(self.waiting))]

    async def _send(self, message: types.Message, request_id: str) -> types.Task:
        headers = {"x-request-id": request_id, **self.headers}
        call = ClientCallContext(timeout=REQUEST_TIMEOUT, service_parameters=headers)
        request = types.SendMessageRequest(message=message, configuration={"history_length": 0})
        factory = ClientFactory(ClientConfig(supported_protocol_bindings=_BINDINGS))
        task = types.Task()
        async with await asyncio.to_thread(factory.create, self.card) as client:
            try:
                events: Any = client.send_message(request, context=call)
                async with aclosing(events):
                    async for event in events:
                        _apply(event, task)
                while task.id and task.status.state in _RUNNING:
                    await asyncio.sleep(1)
                    wanted = types.GetTaskRequest(id=task.id, history_length=0)
                    task = await client.get_task(wanted, context=call)
            except asyncio.CancelledError:
                await uninterrupted(_cancel(client, task.id, call))
                raise
        return task

    async def _received(self, parts: Iterable[types.Part], limits: Limits) -> list[str | Media]:
        items: list[str | Media] = []
        links, web = 0, exchange.Links(limits, self.allow_private)
        for part in parts:
            name, mime_type = part.filename or None, part.media_type or None
            if not part.HasField("url"):
                items.append(a2a_parts.inline(part))
            elif (links := links + 1) > MAX_LINKS:
                items.append(exchange.unfetched(name or part.url, "It is one of many."))
            else:
                items.append(await web.copy(part.url, name, mime_type))
        return items


def _apply(event: types.StreamResponse, task: types.Task) -> None:
    if event.HasField("task"):
        task.CopyFrom(event.task)
    elif event.HasField("message"):
        task.status.state = _State.TASK_STATE_COMPLETED
        task.status.message.CopyFrom(event.message)
    elif event.HasField("status_update"):
        task.id = event.status_update.task_id
        task.status.CopyFrom(event.status_update.status)
    else:
        new = event.artifact_update.artifact
        kept = next((a for a in task.artifacts if a.artifact_id == new.artifact_id), None)
        if kept is None or not event.artifact_update.append:
            (kept or task.artifacts.add()).CopyFrom(new)
        else:
            kept.parts.extend(new.parts)


async def _cancel(client: Client, task_id: str, call: ClientCallContext) -> None:
    if task_id:
        with suppress(A2AError, TimeoutError):
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await client.cancel_task(types.CancelTaskRequest(id=task_id), context=call)
