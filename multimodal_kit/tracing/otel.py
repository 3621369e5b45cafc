"""A span sink that hands spans to the application's OpenTelemetry set-up.

Names and attributes follow the GenAI semantic conventions where those have a word for them, and
otherwise keep ours under the prefix `multimodal_kit.`. Media is large and private, so only
references to it are exported, and text is exported only on request.
"""

import asyncio
import os
from collections.abc import Mapping
from contextvars import Token
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic_core import to_json

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import redact
from multimodal_kit.messages import Attachment, ContentPart, Message, ProviderToolPart
from multimodal_kit.tracing.spans import Span, TracedAsset, plain_attributes

with needs_extra("otel", "OpenTelemetry"):
    from opentelemetry import context, trace

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# These begin and end in one task. A turn or a model call may pause in a generator, whose consumer
# would then find itself inside the span.
_MADE_CURRENT = ("tool", "convert", "summary")


class _OpenSpan(NamedTuple):
    """OpenTelemetry's span for one of ours, and what is needed to make it no longer current."""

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
        self._open: dict[str, _OpenSpan] = {}

    def started(self, span: Span) -> None:
        # The span of a call on the application's own transport is made afterwards and then
        # backdated, so a model call is exported only when it ends.
        if span.kind == "model":
            return
        exported, token, task = self._start(span), None, None
        if span.kind in _MADE_CURRENT:
            token, task = context.attach(trace.set_span_in_context(exported)), _task()
        self._open[span.id] = _OpenSpan(exported, token, task)

    def finished(self, span: Span) -> None:
        exported, token, task = self._open.pop(span.id, None) or (self._start(span), None, None)
        if token and task is _task():
            context.detach(token)
        if exported.is_recording():
            exported.set_attributes(_end_attributes(span, content=self._content))
            if span.status == "error":
                exported.set_status(trace.StatusCode.ERROR, span.error)
        exported.end(_nanoseconds(span.started_at + span.seconds))

    def _start(self, span: Span) -> trace.Span:
        parent = self._open.get(span.parent_id or "")
        return self._tracer.start_span(
            _name(span),
            trace.set_span_in_context(parent.span) if parent else None,
            trace.SpanKind.CLIENT if _is_chat(span) else trace.SpanKind.INTERNAL,
            _start_attributes(span),
            start_time=_nanoseconds(span.started_at),
        )


def _task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # a tool that is not async runs in a thread
        return None


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


# From our spans to the names and attributes of the GenAI conventions.

Json = dict[str, Any]
_PREFIX = "multimodal_kit."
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
    "provider_response_id": "gen_ai.response.id",
    "status_code": "http.response.status_code",
}
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter", "unknown": "error"}
_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_creation.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
    "input_image_tokens": "image.input_tokens",
    "input_audio_tokens": "audio.input_tokens",
}


def _is_chat(span: Span) -> bool:
    return _OPERATIONS.get(span.kind) == "chat"


def _name(span: Span) -> str:
    operation = _OPERATIONS.get(span.kind, span.kind)
    if span.kind == "turn":
        return operation
    return f"{operation} {_model(span)[1] if _is_chat(span) else span.name}"


def _start_attributes(span: Span) -> Json:
    """The attributes that are known when a span starts, which samplers can decide by."""
    found = {
        "gen_ai.operation.name": _OPERATIONS.get(span.kind),
        "gen_ai.conversation.id": span.trace.session_id,
        f"{_PREFIX}request_id": span.trace.request_id,
        f"{_PREFIX}trace_id": span.trace.id,
        f"{_PREFIX}kind": span.kind,
    }
    if _is_chat(span):
        found["gen_ai.provider.name"], found["gen_ai.request.model"] = _model(span)
    elif span.kind == "tool":
        found |= {"gen_ai.tool.name": span.name, "gen_ai.tool.type": "function"}
    return _flat(found)


def _end_attributes(span: Span, *, content: bool) -> Json:
    """The attributes that are known only once a span has ended."""
    own = plain_attributes(span)
    references = {asset.info.key: _reference(asset) for asset in span.assets}
    found = _usage(own.pop("usage", None) or {}) | {f"{_PREFIX}status": span.status}
    if reason := own.pop("finish_reason", None):
        found["gen_ai.response.finish_reasons"] = [_FINISH_REASONS.get(reason, reason)]
    seen = own.pop("media", None) or [{"key": key} for key in own.pop("assets", ())]
    own["media"] = [_without_empty(references.get(each["key"], {}) | each) for each in seen]
    made = (
        {key: _output_reference(file) for key, file in span.response.media.items()}
        if span.response
        else {}
    )
    own["output_media"] = list(made.values())
    found |= {_RENAMED.get(key, _PREFIX + key): value for key, value in own.items()}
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
    return found | {f"{_PREFIX}cost": None if usage.get("cost") is None else float(usage["cost"])}


def _reference(asset: TracedAsset) -> Json:
    info = asset.info
    return {
        "uri": redact(asset.location or f"asset:{info.key}"),
        "mime_type": info.mime_type,
        "size": info.size,
        "digest": f"sha256:{info.digest}",
    }


def _output_reference(file: Attachment) -> Json:
    """A model's own output has no key until it is stored, so it is named by its digest."""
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
        reason = _FINISH_REASONS.get(response.finish_reason, response.finish_reason)
        answer = _message(response.message, made) | {"finish_reason": reason}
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
    if isinstance(part, ProviderToolPart):
        return {"type": "server_tool_call", "id": part.id, "name": part.name}
    key = part.key.partition("#")[0]  # tiles, pages and frames refer to their source
    return {"type": "uri", "modality": part.type, "uri": f"asset:{key}", **references.get(key, {})}


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, "", [])}


def _flat(fields: Json) -> Json:
    """OpenTelemetry takes scalars and lists of strings, so anything deeper is written as JSON."""

    def flat(value: Any) -> Any:
        words = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return value if words or isinstance(value, str | int | float) else to_json(value).decode()

    return {key: flat(value) for key, value in _without_empty(fields).items()}
