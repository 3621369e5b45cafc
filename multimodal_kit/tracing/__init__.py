"""Spans and their sinks."""

from multimodal_kit.tracing.records import dump_trace, load_trace
from multimodal_kit.tracing.spans import Span, SpanSink, Trace, current_span, span

__all__ = ["Span", "SpanSink", "Trace", "current_span", "dump_trace", "load_trace", "span"]
