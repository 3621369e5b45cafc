"""The OpenAI-compatible routes, `/v1/chat/completions` and `/v1/models`.

The protocol has no conversations, so each request is matched with the sessions that this route made
for the user. The best one is continued, or forked where the request differs. It is never rewound,
because the request may belong to another chat that began alike, or may only ask for a title.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Literal
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field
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
from multimodal_kit.agent._schemas import ValidationContext
from multimodal_kit.agent.tools import call_off_loop
from multimodal_kit.assets import Asset
from multimodal_kit.errors import ConfigurationError, Deferred, HistoryError
from multimodal_kit.events import ReasoningDelta, TurnEnd
from multimodal_kit.messages import ModelSettings
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.lining_up import check_posted, check_results, named_assets
from multimodal_kit.sessions.posted import Alignment, PostedMessage, match
from multimodal_kit.storage import trace_sql
from multimodal_kit.storage.namespaces import owner_id
from multimodal_kit.web.admission import RequestRefused, error_event, status_and_headers
from multimodal_kit.web.chat_completions import read_messages
from multimodal_kit.web.gateway.context import GatewayRequest, json_response
from multimodal_kit.web.gateway.openai_answers import Completion, error_body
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
_TELLING_LENGTH = 200  # characters that two chats are unlikely to share by chance


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _ToolForm(BaseModel):
    type: Literal["function"]
    function: _Function


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_ToolForm]


class _AllowedForm(BaseModel):
    allowed_tools: _Allowed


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
    tool_choice: Literal["auto", "none", "required"] | _ToolForm | _AllowedForm | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    reasoning_effort: str | None = None
    n: Literal[1] | None = None
    modalities: list[Literal["text"]] | None = None

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"


# The routes.


async def models(request: GatewayRequest) -> Response:
    id = request.gateway.agent.router.models[0].id
    model = {"id": id, "object": "model", "created": 0, "owned_by": "multimodal-kit"}
    is_one = "model" in request.connection.path_params
    return json_response(model if is_one else {"object": "list", "data": [model]})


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
    options = _RequestOptions(form)
    session, is_named = await _session_for(request, posted)
    agent = _agent_for(await request.agent(session), form, listed, options)
    turn = await start_turn(request, agent, session, posted, may_rewind=is_named)
    completion = Completion(
        agent.router.models[0].id,
        session,
        Links(request, session, turn),
        wants_usage=bool((form.stream_options or {}).get("include_usage")),
        wants_json=form.wants_json,
    )
    response = (_Stream if form.stream else _Whole)(request, session, turn, completion)
    response.headers["x-conversation-id"] = quote(session.id)
    return response


def failure_response(error: Exception, request_id: str) -> Response:
    """An error in OpenAI's form."""
    event = error_event(error, request_id)
    status, headers = status_and_headers(error, event)
    if status >= 500:
        # The server has tried again already, and the client's own retry would run tools again.
        headers["x-should-retry"] = "false"
    return JSONResponse(error_body(event, status), status, headers)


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
    best: tuple[Session, Alignment] | None = None
    if len(posted) > 1:
        async with aclosing(_candidates(request, opening)) as names:
            async for name in names:
                found = await match(session := await request.session(name), posted)
                if _is_this_chat(found) and (best is None or _rank(found) > _rank(best[1])):
                    best = session, found
                if best and not best[1].cut and _has_every_answer(best[1], posted):
                    break
    if best is None:
        return await request.session(new), False
    session, found = best
    return await session.fork(new, before=found.cut) if found.cut else session, False


def _is_this_chat(found: Alignment) -> bool:
    """A list that matches a session's middle gets all that came before it. So a stock exchange, such
    as "Thanks" and "You are welcome", is not enough for that.
    """
    if not found.lost_oldest:
        return bool(found.answers or found.has_withdrawn)
    has_more_than_words = any(each.files or each.calls or each.links for each in found.stored)
    return has_more_than_words or sum(len(each.text) for each in found.stored) >= _TELLING_LENGTH


def _rank(found: Alignment) -> tuple[int, bool, bool]:
    return found.known, not found.lost_oldest, found.cut is None


def _has_every_answer(found: Alignment, posted: Sequence[PostedMessage]) -> bool:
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
        return dict(arguments), await named_assets(seen.assets, arguments)

    async def invoke(self, arguments: Mapping[str, Any], run: RunContext) -> Any:
        raise Deferred(CLIENT_CALL)


def _agent_for(
    agent: Agent[Any],
    form: CompletionForm,
    listed: Sequence[PostedMessage],
    options: "_RequestOptions",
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
            hooks=[options, *agent.hooks],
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
        self._schema = format.json_schema.value if format and format.json_schema else None
        self._theirs = self._allowed = {tool.function.name for tool in form.tools or ()}
        self._one_call, self._rounds = form.parallel_tool_calls is False, 0
        self._choice: str | None
        if isinstance(choice, _ToolForm):
            self._choice, named = choice.function.name, {choice.function.name}
        elif isinstance(choice, _AllowedForm):
            self._choice = choice.allowed_tools.mode
            self._allowed = named = {tool.function.name for tool in choice.allowed_tools.tools}
        else:
            self._choice, named = choice, set()
        if named - self._theirs or (self._choice == "required" and not self._allowed):
            raise RequestRefused("bad_request", "tool_choice asks for a tool that is not in tools.")

    async def __call__(self, event: HookEvent) -> None:
        if isinstance(event, BeforeModel):
            request = event.request
            tools = [tool for tool in request.tools if self._is_offered(tool.name)]
            settings = request.settings
            if self._choice and tools:
                settings = replace(settings, tool_choice=self._choice)
            schema = request.output_schema or self._schema
            event.request = replace(request, tools=tools, settings=settings, output_schema=schema)
        elif isinstance(event, AfterModel):
            self._rounds += 1
            message = event.response.message
            extra = [call for call in message.tool_calls if call.name in self._theirs][1:]
            if self._one_call and extra:
                parts = tuple(part for part in message.parts if part not in extra)
                message = message.model_copy(update={"parts": parts})
                event.response = replace(event.response, message=message)

    def _is_offered(self, name: str) -> bool:
        """A client that requires a call must get one, so the server's tools have only one round."""
        if name in self._theirs:
            return name in self._allowed
        return not (self._rounds and self._choice == "required")


# The response.


class _Stream(EventStream):
    failure = staticmethod(failure_response)


class _Whole(Response):
    """One JSON answer when the turn ends. The turn is cancelled if the client leaves."""

    def __init__(
        self, request: GatewayRequest, session: Session, turn: TurnStream, completion: Completion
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
