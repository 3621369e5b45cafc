"""A structured `logging` record for each span that ends."""

import json
from logging import INFO

from multimodal_kit.tracing.records import plain_attributes
from multimodal_kit.tracing.spans import Span, log

_IN_THE_MESSAGE = ("chosen", "reason", "status_code", "input_tokens", "output_tokens", "cost")


def log_span(span: Span) -> None:
    trace, attributes = span.trace, plain_attributes(span)
    figures = {**attributes, **(attributes.get("usage") or {})}
    told = {name: figures.get(name) for name in _IN_THE_MESSAGE}
    told |= {"error": span.error, "request_id": trace.request_id or None}
    # As JSON, a provider's or a model's words cannot start a line of their own.
    facts = " ".join(f"{name}={json.dumps(v)}" for name, v in told.items() if v is not None)
    fields = {
        "request_id": trace.request_id,
        "trace_id": trace.id,
        "session_id": trace.session_id,
        "span_id": span.id,
        "span_kind": span.kind,
        "span_name": span.name,
        "status": span.status,
        "seconds": span.seconds,
        "error": span.error,
        "attributes": attributes,
    }
    head = span.kind, json.dumps(span.name), span.status, span.seconds * 1000, facts
    record = log.makeRecord(log.name, INFO, __file__, 0, "%s %s %s in %.0f ms %s", head, None)
    vars(record).update(fields)  # `extra=` raises if the application's record factory sets one too
    log.handle(record)
