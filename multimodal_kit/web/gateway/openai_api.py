"""The OpenAI-compatible routes, `/v1/chat/completions` and `/v1/models`.

The protocol has no conversations, so each request is matched with the sessions that this route made
for the user. The best one is continued, or forked where the request differs. It is never rewound,
because the request may belong to another chat that began alike, or may only ask for a title.
"""

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Literal
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from multimodal_kit._value import new_id
from multimodal_kit.agent import (
    AfterModel,
    Agent,
    BeforeModel,
    HookEvent,
    RunContext,
    Tool,
    TurnStream,
)
from multimodal_kit.agent._run import Instructions
from multimodal_kit.agent._schemas import ValidationContext, strings_in
from multimodal_kit.agent.tools import call_off_loop
from multimodal_kit.assets import Asset
from multimodal_kit.errors import ConfigurationError, Deferred, HistoryError
from multimodal_kit.events import Event, ReasoningDelta, TextDelta, ToolStarted, TurnEnd, TurnError
from multimodal_kit.messages import ModelSettings
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.posted import (
    Match,
    PostedMessage,
    check_posted,
    check_results,
    match,
)
from multimodal_kit.storage import trace_sql
from multimodal_kit.storage.namespaces import owner_id
from multimodal_kit.usage import Usage
from multimodal_kit.web.admission import RequestRefused, error_event, status_and_headers
from multimodal_kit.web.chat_completions import read_messages
from multimodal_kit.web.gateway.context import GatewayRequest, json_response
from multimodal_kit.web.gateway.posted_turns import (
    CLIENT_CALL,
    EventStream,
    Links,
    check_history,
    history_form,
    start_turn,
)
from multimodal_kit.web.gateway.turns import shared
from multimodal_kit.web.serving import until_disconnect

Json = dict[str, Any]
_PREFIX = "v1-"
_CANDIDATES = 100  # of the sessions that began alike, and again of the latest
# The protocol's only word for an answer that was cut off is "length".
_REASONS = {"length": "length", "abort": "length", "unknown": "length", "refusal": "content_filter"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _ToolForm(BaseModel):
    type: Literal["function"]
    function: _Function


class _Schema(BaseModel):
    value: Json = Field(alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class CompletionForm(BaseModel):
    """Other fields are ignored, since clients send whichever some provider knows."""

    messages: list[Json]
    stream: bool | None = None
    stream_options: Json | None = None
    tools: list[_ToolForm] | None = Field(None, max_length=512)
    tool_choice: Literal["auto", "none", "required"] | _ToolForm | None = None
    response_format: _Format | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    reasoning_effort: str | None = None
    n: Literal[1] | None = None
    modalities: list[Literal["text"]] | None = None


# The routes.


async def models(request: GatewayRequest) -> Response:
    id = request.gateway.agent.router.models[0].id
    model = {"id": id, "object": "model", "created": 0, "owned_by": "multimodal-kit"}
    return json_response({"object": "list", "data": [model]})


async def completions(request: GatewayRequest) -> Response:
    request.take_slot()
    form = await history_form(request, CompletionForm)
    try:
        listed = read_messages(form.messages)
        check_posted([message for message in listed if message.role != "system" or message.files])
        posted = [message for message in listed if message.role != "system"]
        check_results(posted, next((n for n, m in enumerate(posted) if m.role != "tool"), 0))
    except HistoryError as error:
        raise RequestRefused("bad_request", str(error)) from None
    check_history(request, posted)
    request.gateway.user_limits.turns.take(request.user)
    session, is_named = await _session_for(request, posted)
    agent = _agent_for(await request.agent(session), form, listed)
    turn = await start_turn(request, agent, session, posted, may_rewind=is_named)
    completion = _Completion(form, agent, session, Links(request, session, turn))
    response = (_Stream if form.stream else _Whole)(request, session, turn, completion)
    response.headers["x-conversation-id"] = quote(session.id)
    return response


def failure_response(error: Exception, request_id: str) -> Response:
    """An error in OpenAI's form."""
    event = error_event(error, request_id)
    status, headers = status_and_headers(error, event)
    return JSONResponse(_error(event, status), status, headers)


def _error(error: TurnError, status: int) -> Json:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    code = "context_length_exceeded" if error.code == "context_overflow" else error.code
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


# Finding the conversation.


async def _session_for(
    request: GatewayRequest, posted: Sequence[PostedMessage]
) -> tuple[Session, bool]:
    """The session to go on in, and whether the client named it, so that it may be rewound."""
    if name := request.connection.headers.get("x-conversation-id"):
        session = await request.session(unquote(name))
        # A request that shares nothing with the conversation is a side request.
        if await session.is_empty() or (await match(session, posted)).stored:
            return session, True
    opening = sha256(posted[0].text.encode(errors="replace")).hexdigest()[:12]
    new = f"{_PREFIX}{opening}-{new_id()[:16]}"
    best: tuple[Session, Match] | None = None
    if len(posted) > 1:
        async with aclosing(_candidates(request, opening)) as names:
            async for name in names:
                found = await match(session := await request.session(name), posted)
                is_this_chat = found.answers or found.has_withdrawn
                if is_this_chat and (best is None or _rank(found) > _rank(best[1])):
                    best = session, found
                if best and not best[1].cut and _has_every_answer(best[1], posted):
                    break
    if best is None:
        return await request.session(new), False
    session, found = best
    return await session.fork(new, before=found.cut) if found.cut else session, False


def _rank(found: Match) -> tuple[int, bool]:
    return found.known, found.cut is None


def _has_every_answer(found: Match, posted: Sequence[PostedMessage]) -> bool:
    return all(message.role != "assistant" for message in posted[found.known :])


async def _candidates(request: GatewayRequest, opening: str) -> AsyncGenerator[str, None]:
    """The ids of this route's sessions that may match, the likeliest first.

    An id holds a hash of the first words. A list that has lost its oldest messages begins with
    other words, and is looked for among the sessions that were used last.
    """
    store, prefix = request.gateway.store, f"{_PREFIX}{opening}-"
    page = await store.maintenance.sessions(user=request.user, limit=_CANDIDATES)
    latest = [summary.id for summary in page.items if summary.id.startswith(_PREFIX)]
    for name in latest:
        if name.startswith(prefix):
            yield name
    if page.next:
        names = await store.backend.db.read(trace_sql.names_of, owner_id(request.user))
        alike = [name for name in reversed(names) if name.startswith(prefix) and name not in latest]
        for name in alike[:_CANDIDATES]:
            yield name
    for name in latest:
        if not name.startswith(prefix):
            yield name


# The agent for one request.


class _ClientTool(Tool):
    """A tool that the client runs. Its call pauses the turn, and goes out in `tool_calls`."""

    def __init__(self, function: _Function) -> None:
        parameters = function.parameters or {"type": "object", "properties": {}}
        description = function.description or ""
        super().__init__(
            lambda: None, name=function.name, description=description, parameters=parameters
        )

    async def parse(
        self, arguments: Mapping[str, Any], seen: ValidationContext
    ) -> tuple[dict[str, Any], list[Asset]]:
        """The assets that it names become the parents of any media in the client's result."""
        found = await seen.assets.find(strings_in(arguments))
        return dict(arguments), [found[key] for key in strings_in(arguments) if key in found]

    async def invoke(self, arguments: Mapping[str, Any], run: RunContext) -> Any:
        raise Deferred(CLIENT_CALL)


def _agent_for(
    agent: Agent[Any], form: CompletionForm, listed: Sequence[PostedMessage]
) -> Agent[Any]:
    functions = [tool.function for tool in form.tools or ()]
    claimed = {f.name for f in functions} | {call.name for m in listed for call in m.calls}
    if taken := claimed & agent.tools.keys():
        raise RequestRefused(
            "bad_request", f"{min(taken)!r} is a tool of the server's. Give yours another name."
        )
    # The protocol has no way to ask for an approval.
    own = [tool for tool in agent.tools.values() if not tool.options.get("needs_approval")]
    system = [message.text for message in listed if message.role == "system"]
    if form.response_format and form.response_format.type == "json_object":
        system.append("Answer with one JSON object, and nothing else.")
    try:
        return agent.with_options(
            tools=[*own, *agent.provider_tools, *map(_ClientTool, functions)],
            instructions=partial(_instructions, agent.instructions, system),
            settings=_settings(agent.settings or ModelSettings(), form),
            hooks=[_RequestOptions(form), *agent.hooks],
        )
    except ConfigurationError as error:  # a tool's name
        raise RequestRefused("bad_request", str(error)) from None


async def _instructions(own: Instructions | None, system: Sequence[str], run: RunContext) -> str:
    first = await call_off_loop(own, run) if callable(own) else own
    return "\n\n".join(filter(None, [first, *system]))


def _settings(own: ModelSettings, form: CompletionForm) -> ModelSettings:
    """The client may lower the server's limit on output, and not raise it."""
    most = (own.max_output_tokens, form.max_tokens, form.max_completion_tokens)
    return replace(
        own,
        temperature=own.temperature if form.temperature is None else form.temperature,
        max_output_tokens=min(filter(None, most), default=None),
        stop=[form.stop] if isinstance(form.stop, str) else form.stop or own.stop,
        reasoning_effort=form.reasoning_effort or own.reasoning_effort,
    )


class _RequestOptions:
    """A hook for what an agent has no argument for: a bare schema, and one request's tool choice."""

    def __init__(self, form: CompletionForm) -> None:
        choice, format = form.tool_choice, form.response_format
        self._choice = choice.function.name if isinstance(choice, _ToolForm) else choice
        self._schema = format.json_schema.value if format and format.json_schema else None

    async def __call__(self, event: HookEvent) -> None:
        if isinstance(event, AfterModel) and self._choice != "none":
            self._choice = None  # forced in every round, the turn would never end
        elif isinstance(event, BeforeModel):
            request = event.request
            if self._choice and request.tools:
                request = replace(
                    request, settings=replace(request.settings, tool_choice=self._choice)
                )
            event.request = replace(request, output_schema=request.output_schema or self._schema)


# The answer.


class _Completion:
    """Turns one turn's events into chunks, or into a whole completion."""

    def __init__(
        self, form: CompletionForm, agent: Agent[Any], session: Session, links: Links
    ) -> None:
        self._session, self._links = session, links
        self._wants_usage = bool((form.stream_options or {}).get("include_usage"))
        model = agent.router.models[0].id
        self._head = {"id": f"chatcmpl-{new_id()}", "created": int(time.time()), "model": model}
        self._role = {"role": "assistant"}
        self._has_text = self._is_new_round = False

    async def of(self, event: Event) -> list[Json]:
        match event:
            case TextDelta():
                gap = "\n\n" * (self._has_text and self._is_new_round)
                self._has_text, self._is_new_round = True, False
                text = await self._links.rewrite(gap + event.text)
                return [self._chunk({"content": text})] if text else []
            case ReasoningDelta():
                return [self._chunk({"reasoning_content": event.text})]
            case ToolStarted():
                self._is_new_round = True
            case TurnEnd():
                return await self._last_chunks(event)
        return []

    def of_error(self, error: TurnError) -> list[Json]:
        return [_error(error, 500)]

    async def whole(self, end: TurnEnd[Any], reasoning: str) -> Json:
        text = await self._links.rewrite(end.text)
        text += self._ending(end, has_text=bool(end.text))
        calls = await self._calls(end)
        message: Json = {**self._role, "content": text or (None if calls else ""), "refusal": None}
        message |= {"tool_calls": calls} if calls else {}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        choice = {"index": 0, "message": message, "finish_reason": _reason(end, calls)}
        return {
            **self._head,
            "object": "chat.completion",
            "model": end.model,
            "choices": [{**choice, "logprobs": None}],
            "usage": _usage(end.usage),
            "degradations": end.degradations,
        }

    async def _last_chunks(self, end: TurnEnd[Any]) -> list[Json]:
        self._head["model"], calls = end.model, await self._calls(end)
        chunks = []
        if text := self._ending(end, self._has_text):
            chunks.append(self._chunk({"content": text}))
        chunks += [self._chunk({"tool_calls": [{"index": n, **c}]}) for n, c in enumerate(calls)]
        chunks.append({**self._chunk({}, _reason(end, calls)), "degradations": end.degradations})
        if self._wants_usage:
            chunks.append({**self._chunk({}), "choices": [], "usage": _usage(end.usage)})
        return chunks

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        delta, self._role = {**self._role, **delta}, {}
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def _ending(self, end: TurnEnd[Any], has_text: bool) -> str:
        """The text that was held back, and a link to each new asset that the text has not named."""
        links = [
            f"{'!' * (asset.kind == 'image')}[{asset.key}]({self._links.url(asset)})"
            for asset in end.reply.assets
            if asset.key not in self._links.linked
        ]
        return self._links.flush() + "\n\n".join([""] * bool(has_text and links) + links)

    async def _calls(self, end: TurnEnd[Any]) -> list[Json]:
        deferred = await self._session.deferred() if end.pending else {}
        return [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": to_json(call.arguments).decode()},
            }
            for call, token in deferred.values()
            if token == CLIENT_CALL
        ]


def _reason(end: TurnEnd[Any], calls: Sequence[Json]) -> str:
    if calls:
        return "tool_calls"
    return _REASONS.get(end.finish_reason, "stop")


def _usage(usage: Usage) -> Json | None:
    if usage.total_tokens is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class _Stream(EventStream):
    failure = staticmethod(failure_response)


class _Whole(Response):
    """One JSON answer when the turn ends. The turn is cancelled if the client leaves."""

    def __init__(
        self, request: GatewayRequest, session: Session, turn: TurnStream, completion: _Completion
    ) -> None:
        self.init_headers()
        self._events, self._completion = shared(turn, request, session, spoken=False), completion

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        bodies: list[Json] = []
        await until_disconnect(receive, self._run(bodies))
        for body in bodies:
            response = json_response(body)
            response.headers.update(self.headers)
            await response(scope, receive, send)

    async def _run(self, bodies: list[Json]) -> None:
        reasoning = list[str]()
        async with aclosing(self._events):
            async for event in self._events:
                if isinstance(event, ReasoningDelta):
                    reasoning.append(event.text)
                elif isinstance(event, TurnEnd):
                    bodies.append(await self._completion.whole(event, "".join(reasoning)))
