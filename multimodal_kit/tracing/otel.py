"""Spans, handed to the application's OpenTelemetry set-up."""

import asyncio
import os
from contextvars import Token
from typing import Any, NamedTuple

from multimodal_kit._imports import needs_extra
from multimodal_kit.tracing import conventions
from multimodal_kit.tracing.spans import Span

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
            twin.set_attributes(conventions.attributes(span, content=self._content))
            if span.status == "error":
                twin.set_status(trace.StatusCode.ERROR, span.error)
        twin.end(_nanoseconds(span.started_at + span.seconds))

    def _start(self, span: Span) -> trace.Span:
        parent = self._open.get(span.parent_id or "")
        return self._tracer.start_span(
            conventions.name(span),
            trace.set_span_in_context(parent.span) if parent else None,
            trace.SpanKind.CLIENT if conventions.is_chat(span) else trace.SpanKind.INTERNAL,
            conventions.identity(span),
            start_time=_nanoseconds(span.started_at),
        )


def _task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # a tool that is not async runs in a thread
        return None


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
