"""A trace's stored form."""

from typing import Any

from pydantic_core import from_json, to_json, to_jsonable_python

from multimodal_kit.tracing.spans import Span, Trace

_SPAN_FIELDS = ("name", "kind", "id", "parent_id", "started_at", "ended_at", "status", "error")


def dump_trace(trace: Trace) -> bytes:
    spans = [
        {"attributes": span.attributes, **{name: getattr(span, name) for name in _SPAN_FIELDS}}
        for span in trace.spans
    ]
    head = {"request_id": trace.request_id, "session_id": trace.session_id, "user": trace.user}
    return to_json({"id": trace.id, **head, "spans": spans}, fallback=repr)


def load_trace(data: bytes) -> Trace:
    """Values among the attributes come back in their JSON form."""
    fields: dict[str, Any] = from_json(data)
    spans = fields.pop("spans")
    trace = Trace(**fields)
    trace.spans = [Span(trace=trace, **span) for span in spans]
    return trace


def plain_attributes(span: Span) -> dict[str, Any]:
    """A span's attributes in their JSON form, whether it is live or was loaded."""
    plain: dict[str, Any] = to_jsonable_python(span.attributes, fallback=repr)
    return plain
