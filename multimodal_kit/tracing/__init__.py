"""Spans and their sinks."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports
from multimodal_kit.tracing.records import dump_trace, load_trace
from multimodal_kit.tracing.spans import Span, SpanSink, Trace, current_span, span

if TYPE_CHECKING:
    from multimodal_kit.tracing.otel import OpenTelemetry
else:
    __getattr__ = lazy_exports(__name__, {"otel": "OpenTelemetry"})

__all__ = [
    "OpenTelemetry",
    "Span",
    "SpanSink",
    "Trace",
    "current_span",
    "dump_trace",
    "load_trace",
    "span",
]
