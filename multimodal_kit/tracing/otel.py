"""Spans, handed to the application's OpenTelemetry set-up."""

import asyncio
import os
from collections.abc import Mapping
from contextvars import Token
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic_core import to_json

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import redact
from multimodal_kit.messages import Attachment, ContentPart, Message
from multimodal_kit.tracing.spans import Located, Span, plain_attributes

Json = dict[str, Any]

_OWN = "multimodal_kit."
_MAX_TEXT = 16_000  # characters of one part; collectors drop a whole batch that is too large
_OPERATIONS = {"turn": "invoke_agent", "model": "chat", "summary": "chat", "tool": "execute_tool"}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_RENAMED = {
    "call_id": "gen_ai.tool.call.id",
    "error_type": "error.type",
    "provider_request_id": "gen_ai.response.id",
    "status_code": "http.response.status_code",
}
_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_creation.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
    "input_image_tokens": "image.input_tokens",
    "input_audio_tokens": "audio.input_tokens",
}


def is_chat(span: Span) -> bool:
    return _OPERATIONS.get(span.kind) == "chat"


def name(span: Span) -> str:
    operation = _OPERATIONS.get(span.kind, span.kind)
    if span.kind == "turn":
        return operation
    return f"{operation} {_model(span)[1] if is_chat(span) else span.name}"


def identity(span: Span) -> Json:
    """What is known at the start, for samplers."""
    found = {
        "gen_ai.operation.name": _OPERATIONS.get(span.kind),
        "gen_ai.conversation.id": span.trace.session_id,
        f"{_OWN}request_id": span.trace.request_id,
        f"{_OWN}trace_id": span.trace.id,
        f"{_OWN}kind": span.kind,
    }
    if is_chat(span):
        found["gen_ai.provider.name"], found["gen_ai.request.model"] = _model(span)
    elif span.kind == "tool":
        found |= {"gen_ai.tool.name": span.name, "gen_ai.tool.type": "function"}
    return _flat(found)


def attributes(span: Span, *, content: bool) -> Json:
    """The rest, once the span has ended."""
    own = plain_attributes(span)
    references = {asset.info.key: _reference(asset) for asset in span.assets}
    found = _usage(own.pop("usage", None) or {}) | {f"{_OWN}status": span.status}
    if reason := own.pop("finish_reason", None):
        found["gen_ai.response.finish_reasons"] = [reason]
    seen = own.pop("media", None) or [{"key": key} for key in own.pop("assets", ())]
    own["media"] = [_without_gaps(references.get(each["key"], {}) | each) for each in seen]
    made = {key: _made(file) for key, file in span.response.media.items()} if span.response else {}
    own["output_media"] = list(made.values())
    found |= {_RENAMED.get(key, _OWN + key): value for key, value in own.items()}
    if request := span.request:
        found["gen_ai.request.temperature"] = request.settings.temperature
        found["gen_ai.request.max_tokens"] = request.settings.max_output_tokens
    return _flat(found | _content(span, references, made) if content else found)


def _model(span: Span) -> tuple[str | None, str]:
    provider, colon, model = span.name.partition(":")
    return (_PROVIDERS.get(provider, provider), model) if colon else (None, span.name)


def _usage(usage: Json) -> Json:
    found = {
        f"gen_ai.usage.{theirs}": usage.get(ours)
        for ours, theirs in _USAGE.items()
        if usage.get(ours) or ours == theirs  # a zero among the parts means "not broken down"
    }
    return found | {f"{_OWN}cost": None if usage.get("cost") is None else float(usage["cost"])}


def _reference(asset: Located) -> Json:
    info = asset.info
    return {
        "uri": redact(asset.location or f"asset:{info.key}"),
        "mime_type": info.mime_type,
        "size": info.size,
        "digest": f"sha256:{info.digest}",
    }


def _made(file: Attachment) -> Json:
    """A model's own output has no key until it is stored; its digest finds it then."""
    digest = sha256(file.data).hexdigest()
    return {
        "uri": f"urn:sha256:{digest}",
        "mime_type": file.mime_type,
        "size": len(file.data),
        "digest": f"sha256:{digest}",
    }


def _content(span: Span, references: Mapping[str, Json], made: Mapping[str, Json]) -> Json:
    found: Json = {}
    if span.request:
        found["gen_ai.input.messages"] = [_message(m, references) for m in span.request.messages]
    if response := span.response:
        answer = _message(response.message, made) | {"finish_reason": response.finish_reason}
        found["gen_ai.output.messages"] = [answer]
    if span.call:
        found["gen_ai.tool.call.arguments"] = span.call.arguments
    return found


def _message(message: Message, references: Mapping[str, Json]) -> Json:
    return {"role": message.role, "parts": [_part(part, references) for part in message.parts]}


def _part(part: ContentPart, references: Mapping[str, Json]) -> Json:
    if part.type == "text" or part.type == "reasoning":
        cut = "…" * (len(part.text) > _MAX_TEXT)
        return {"type": part.type, "content": part.text[:_MAX_TEXT] + cut}
    if part.type == "tool_call":
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
    if part.type == "tool_result":
        response = [_part(inner, references) for inner in part.content]
        return {"type": "tool_call_response", "id": part.call_id, "response": response}
    key = part.key.partition("#")[0]  # tiles, pages and frames refer to their source
    return {"type": "uri", "modality": part.type, "uri": f"asset:{key}", **references.get(key, {})}


def _without_gaps(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, "", [])}


def _flat(fields: Json) -> Json:
    """An attribute is a scalar or a list of strings. Anything deeper goes as JSON."""

    def flat(value: Any) -> Any:
        words = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return value if words or isinstance(value, str | int | float) else to_json(value).decode()

    return {key: flat(value) for key, value in _without_gaps(fields).items()}


with needs_extra("otel", "OpenTelemetry"):
    from opentelemetry import context, trace

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# These begin and end in one task. A turn or a model call may pause in a generator, whose consumer
# would then find itself inside the span.
_MADE_CURRENT = ("tool", "convert", "summary")


class _Twin(NamedTuple):
    span: trace.Span
    token: Token[context.Context] | None
    task: asyncio.Task[Any] | None


class OpenTelemetry:
    """A sink: `Store(sinks=[OpenTelemetry()])`. A turn goes under the span that is current.

    Media is only ever a reference. Messages and tool arguments are left out unless `content` is
    true or, when that is not given, the conventions' environment variable asks for them on spans.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, *, content: bool | None = None
    ) -> None:
        self._tracer = trace.get_tracer("multimodal_kit", tracer_provider=tracer_provider)
        asked = os.environ.get(_CAPTURE, "").upper() in ("SPAN_ONLY", "SPAN_AND_EVENT", "TRUE")
        self._content = asked if content is None else content
        self._open: dict[str, _Twin] = {}

    def started(self, span: Span) -> None:
        # A late span's start is corrected after this, so a model call is exported when it ends.
        if span.kind == "model":
            return
        twin, token, task = self._start(span), None, None
        if span.kind in _MADE_CURRENT:
            token, task = context.attach(trace.set_span_in_context(twin)), _task()
        self._open[span.id] = _Twin(twin, token, task)

    def finished(self, span: Span) -> None:
        twin, token, task = self._open.pop(span.id, None) or (self._start(span), None, None)
        if token and task is _task():
            context.detach(token)
        if twin.is_recording():
            twin.set_attributes(attributes(span, content=self._content))
            if span.status == "error":
                twin.set_status(trace.StatusCode.ERROR, span.error)
        twin.end(_nanoseconds(span.started_at + span.seconds))

    def _start(self, span: Span) -> trace.Span:
        parent = self._open.get(span.parent_id or "")
        return self._tracer.start_span(
            name(span),
            trace.set_span_in_context(parent.span) if parent else None,
            trace.SpanKind.CLIENT if is_chat(span) else trace.SpanKind.INTERNAL,
            identity(span),
            start_time=_nanoseconds(span.started_at),
        )


def _task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # a tool that is not async runs in a thread
        return None


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
