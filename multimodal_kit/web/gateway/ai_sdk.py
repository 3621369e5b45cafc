"""The `/ai-sdk` route: the Vercel AI SDK's UI message stream, which `useChat` speaks.

Of a posted history only the user's text and files and the answers' text are read. System messages
and tool parts are not, so a client cannot make up instructions or a tool's result. An approval
counts only for a call that is waiting, which then runs with the arguments that the server stored.
"""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictBool
from starlette.responses import Response

from multimodal_kit import events
from multimodal_kit._value import new_id
from multimodal_kit.agent import RunOptions
from multimodal_kit.errors import HistoryError
from multimodal_kit.messages import Citation, ToolCallPart, ToolResultPart
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.lining_up import check_posted
from multimodal_kit.sessions.posted import Content, PostedMessage
from multimodal_kit.web.admission import RequestRefused
from multimodal_kit.web.chat_completions import posted_file, read_parts
from multimodal_kit.web.gateway.context import GatewayRequest
from multimodal_kit.web.gateway.posted_turns import (
    EventStream,
    Links,
    check_history,
    history_form,
    start_turn,
)

Json = dict[str, Any]
_REASONS = {
    "stop": "stop",
    "length": "length",
    "refusal": "content-filter",
    "approval": "tool-calls",
    "deferred": "tool-calls",
}


class _Approval(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = Field(None, max_length=2000)


class _Part(BaseModel):
    type: str
    text: str = ""
    url: str = Field("", repr=False)
    filename: str | None = None
    state: str | None = None
    approval: _Approval | None = None


class _Message(BaseModel):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[_Part]


class ChatForm(BaseModel):
    """The `trigger` is not needed: an edit or a regeneration shows in the messages themselves."""

    id: str
    messages: list[_Message] = Field(min_length=1)


async def chat(request: GatewayRequest) -> Response:
    request.take_slot()
    form = await history_form(request, ChatForm)
    session, last = await request.session(form.id), form.messages[-1]
    agent = await request.agent(session)
    if decisions := _decisions(last):
        request.gateway.user_limits.turns.take(request.user)
        options = RunOptions(deps=await request.deps(), request_id=request.request_id)
        turn = agent.resume_stream(session, decisions, approvals_only=True, **options)
    else:
        posted = _posted(form.messages)
        check_history(request, posted)
        request.gateway.user_limits.turns.take(request.user)
        turn = await start_turn(request, agent, session, posted)
    links = Links(request, session, turn)
    chunks = _MessageChunks(session, links, last.id if decisions else new_id(), decisions)
    response = EventStream(request, session, turn, chunks)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


async def nothing_to_resume(request: GatewayRequest) -> Response:
    """A turn of this route ends when its client leaves, so `resume` never finds one running."""
    return Response(None, 204)


def _decisions(message: _Message) -> dict[str, bool | str]:
    """An approval's id is its call's."""
    return {
        part.approval.id: part.approval.approved or part.approval.reason or False
        for part in message.parts
        if message.role == "assistant" and part.state == "approval-responded" and part.approval
    }


def _posted(messages: Sequence[_Message]) -> list[PostedMessage]:
    if any(message.role == "system" for message in messages):
        raise RequestRefused(
            "bad_request", "A client cannot send system messages. Set the agent's instructions."
        )
    try:
        posted = [
            PostedMessage(each.role, read_parts(_content, _said(each), each is not messages[-1]))
            for each in messages
        ]
        check_posted(posted)
    except HistoryError as error:
        raise RequestRefused("bad_request", str(error)) from None
    return posted


def _said(message: _Message) -> list[_Part]:
    return [
        part
        for part in message.parts
        if (part.type == "text" and part.text) or (part.type == "file" and message.role == "user")
    ]


def _content(part: _Part) -> Content:
    return part.text if part.type == "text" else posted_file(part.url, part.filename)


class _MessageChunks:
    """Writes one turn's events as the chunks of one assistant message."""

    def __init__(
        self, session: Session, links: Links, message_id: str, decisions: dict[str, bool | str]
    ) -> None:
        self._session, self._links, self._message_id = session, links, message_id
        self._denied = {id for id, decision in decisions.items() if decision is not True}
        self._announced, self._sources = set(decisions), set[object]()
        self._block: tuple[str, str] | None = None
        """The kind and id of the text or reasoning that is being written."""
        self._step: Literal["none", "model", "tools"] = "none"

    async def of(self, event: events.Event) -> list[Json]:
        match event:
            case events.TurnStart():
                return [{"type": "start", "messageId": self._message_id}]
            case events.TextDelta():
                return self._delta("text", await self._links.rewrite(event.text))
            case events.ReasoningDelta():
                return self._delta("reasoning", event.text)
            case events.ToolStarted():
                return self._denials() + self._call(event.call)
            case events.ToolFinished():
                self._step = "tools"
                return [self._result(event.result)]
            case events.ProviderToolFinished():
                call = ToolCallPart(id=event.id, name=event.name, arguments={"input": event.input})
                result = _output(event.id, event.output, event.is_error)
                return [*self._call(call, providerExecuted=True), result]
            case events.Cited():
                return await self._source(event.citation)
            case events.AssetAdded() if event.asset.tool:
                url = self._links.url(await self._session.assets.get(event.asset.key))
                return [{"type": "file", "mediaType": event.asset.mime_type, "url": url}]
            case events.Degraded():
                return [{"type": "data-degradation", "data": event.degradation}]
            case events.TurnEnd():
                return await self._end(event)
        return []

    def of_error(self, error: events.TurnError) -> list[Json]:
        return [*self._close_block(), {"type": "error", "errorText": error.message}]

    def _delta(self, kind: str, text: str) -> list[Json]:
        chunks = self._model_step()
        if self._block is None or self._block[0] != kind:
            chunks += self._close_block()
            self._block = kind, new_id()[:12]
            chunks.append({"type": f"{kind}-start", "id": self._block[1]})
        return [*chunks, {"type": f"{kind}-delta", "id": self._block[1], "delta": text}]

    def _close_block(self) -> list[Json]:
        if self._block is None:
            return []
        (kind, id), self._block = self._block, None
        held = self._links.flush() if kind == "text" else ""
        rest = [{"type": "text-delta", "id": id, "delta": held}] if held else []
        return [*rest, {"type": f"{kind}-end", "id": id}]

    def _model_step(self) -> list[Json]:
        """A step is one response of the model's and the results of its calls."""
        before, self._step = self._step, "model"
        if before == "model":
            return []
        finished = [{"type": "finish-step"}] if before == "tools" else []
        return [*self._denials(), *finished, {"type": "start-step"}]

    def _denials(self) -> list[Json]:
        """Sent once the turn has gone on, which shows that the decisions were taken."""
        denied, self._denied = self._denied, set()
        return [{"type": "tool-output-denied", "toolCallId": id} for id in denied]

    def _call(self, call: ToolCallPart, **fields: bool) -> list[Json]:
        if call.id in self._announced:
            return []
        self._announced.add(call.id)
        chunk = {"toolCallId": call.id, "toolName": call.name, "input": call.arguments, **fields}
        return [
            *self._close_block(),
            *self._model_step(),
            {"type": "tool-input-available", **chunk},
        ]

    def _result(self, result: ToolResultPart) -> Json:
        keys = [part.key for part in result.content if part.type != "text"]
        return _output(
            result.call_id,
            {"text": result.text, "assets": keys} if keys else result.text,
            result.is_error,
        )

    async def _source(self, citation: Citation) -> list[Json]:
        if (source := citation.url or (citation.key, citation.page)) in self._sources:
            return []
        self._sources.add(source)
        fields = {"sourceId": citation.url or f"{citation.key}#{citation.page}"}
        if citation.url:
            titled = {"title": citation.title} if citation.title else {}
            return [{"type": "source-url", **fields, "url": citation.url, **titled}]
        title = f"{citation.title or citation.key}{f', page {citation.page}' * bool(citation.page)}"
        found = await self._session.assets.find([citation.key or ""])
        kind = next((asset.mime_type for asset in found.values()), "application/octet-stream")
        return [{"type": "source-document", **fields, "mediaType": kind, "title": title}]

    async def _end(self, end: events.TurnEnd[Any]) -> list[Json]:
        chunks = self._denials() + self._close_block()
        deferred = await self._session.deferred() if end.pending else {}
        asking = [call for call in end.pending if call.id not in deferred]
        for call in asking:
            request = {
                "type": "tool-approval-request",
                "approvalId": call.id,
                "toolCallId": call.id,
            }
            chunks += [*self._call(call), request]
        if end.finish_reason == "abort":
            return [*chunks, {"type": "abort"}]
        chunks += [{"type": "finish-step"}] * (self._step != "none")
        metadata = {"model": end.model, "usage": end.usage, "traceId": end.trace_id}
        reason = _REASONS.get(end.finish_reason, "other")
        return [*chunks, {"type": "finish", "finishReason": reason, "messageMetadata": metadata}]


def _output(call_id: str, output: object, is_error: bool) -> Json:
    if is_error:
        return {"type": "tool-output-error", "toolCallId": call_id, "errorText": str(output)}
    return {"type": "tool-output-available", "toolCallId": call_id, "output": output}
