"""A remote A2A agent as a tool: the model gives keys, and the agent gets and returns files.

The remote server chooses the id of a conversation (its context), as the specification advises. That
id, and the id of a task that waits for an answer, are kept with our session, so the conversation
carries on from any process.
"""

import asyncio
import re
from collections.abc import Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Unpack
from urllib.parse import urlsplit
from uuid import uuid4

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import uninterrupted
from multimodal_kit.agent import RunContext, Tool, ToolOptions
from multimodal_kit.assets import Asset, Media
from multimodal_kit.errors import ConfigurationError, ProviderError, ToolError
from multimodal_kit.interop import exchange
from multimodal_kit.limits import CONNECT_TIMEOUT, MAX_LINKS, REQUEST_TIMEOUT, Limits
from multimodal_kit.net import Call, Service, bounded_client

with needs_extra("a2a", "A2A"):
    from a2a import types
    from a2a.client import Client, ClientCallContext, ClientConfig, ClientFactory
    from a2a.client.card_resolver import parse_agent_card
    from a2a.utils.errors import A2AError, InvalidParamsError, InvalidRequestError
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
    """Keep only the card's addresses that we trust.

    A card could otherwise send our credentials and files anywhere, a private address included.
    """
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

    async def ask(self, run: RunContext, message: str, files: list[Asset] | None = None) -> Any:
        outgoing, session = exchange.OutgoingFiles(), run.session
        context_id = await session.get_state(self._state_name("context"))
        if waiting_task := await session.get_state(self._state_name("task")):
            await session.set_state(self._state_name("task"), None)
        sent = types.Message(
            message_id=str(uuid4()),
            context_id=context_id,
            task_id=waiting_task,
            role=types.Role.ROLE_USER,
            parts=[types.Part(text=message), *await a2a_parts.file_parts(files or (), outgoing)],
        )
        try:
            task = await self._send(sent, run.request_id, session.store.limits)
        except A2AError as error:
            words = f"The remote agent failed: {error}"
            is_refused = isinstance(error, InvalidParamsError | InvalidRequestError)
            if is_refused and context_id and not waiting_task:
                # A server may let a context expire, and would then refuse every later call.
                await session.set_state(self._state_name("context"), None)
                words += " The next call starts a new conversation with it."
            raise ToolError(outgoing.redact(words)) from None
        if task.context_id and task.context_id != context_id:
            await session.set_state(self._state_name("context"), task.context_id)
        parts = [part for artifact in task.artifacts for part in a2a_parts.joined(artifact.parts)]
        items = await self._received([*parts, *task.status.message.parts], session.store.limits)
        words = outgoing.redact("\n".join(item for item in items if isinstance(item, str)))
        words = re.sub(r"\]\(asset:[\w/-]+\)", "](attached)", words)  # its keys are not ours
        if task.status.state == _State.TASK_STATE_INPUT_REQUIRED:
            await session.set_state(self._state_name("task"), task.id)
            words += "\n[The agent waits for an answer. Call this tool again to give it.]"
        elif task.status.state != _State.TASK_STATE_COMPLETED:
            state = _State.Name(task.status.state).removeprefix("TASK_STATE_").lower()
            raise ToolError(f"The remote agent's task ended as {state}. {words}")
        media = [item for item in items if isinstance(item, Media)]
        return [*filter(None, [words]), *media] if media else words

    def _state_name(self, what: str) -> str:
        """The name under which a session keeps one of this agent's ids. A URL may hold a secret."""
        address = self.card.supported_interfaces[0].url
        return f"a2a/{sha256(address.encode()).hexdigest()[:16]}/{what}"

    async def _send(self, message: types.Message, request_id: str, limits: Limits) -> types.Task:
        """Send a message and wait until its task stops running. Cancelling this cancels the task."""
        headers = {"x-request-id": request_id, **self.headers}
        call = ClientCallContext(timeout=REQUEST_TIMEOUT, service_parameters=headers)
        request = types.SendMessageRequest(message=message, configuration={"history_length": 0})
        http = await asyncio.to_thread(bounded_client, limits)  # it loads the TLS certificates
        config = ClientConfig(httpx_client=http, supported_protocol_bindings=_BINDINGS)
        task = types.Task()
        async with http:
            client = ClientFactory(config).create(self.card)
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
        links, downloader = 0, exchange.LinkDownloader(limits, self.allow_private)
        for part in parts:
            name, mime_type = part.filename or None, part.media_type or None
            if not part.HasField("url"):
                items.append(a2a_parts.inline(part))
            elif (links := links + 1) > MAX_LINKS:
                items.append(exchange.unfetched_note(name or part.url, "It is one of many."))
            else:
                items.append(await downloader.copy(part.url, name, mime_type))
        return items


def _apply(event: types.StreamResponse, task: types.Task) -> None:
    """Update a task with one event of its stream."""
    if event.HasField("task"):
        task.CopyFrom(event.task)
    elif event.HasField("message"):
        task.status.state = _State.TASK_STATE_COMPLETED
        task.status.message.CopyFrom(event.message)
        task.context_id = event.message.context_id or task.context_id
    elif event.HasField("status_update"):
        task.id = event.status_update.task_id
        task.context_id = event.status_update.context_id or task.context_id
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
