"""Traces and spans: what happened in a turn, when, and as part of which step.

Every turn is traced, so spans are plain objects that cost little and need no other package. When
one ends it is given to the store's sinks and to `logging`, and the store saves the whole trace as
JSON. A span holds keys and figures, never messages or bytes. A model call also has an outline of its
request, which refers to the messages in the session.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from pydantic_core import from_json, to_json, to_jsonable_python

from multimodal_kit.errors import ProviderError, redact

if TYPE_CHECKING:
    from multimodal_kit.messages import AssetInfo, GenerateRequest, GenerateResponse, ToolCallPart
    from multimodal_kit.tracing.outline import Outline


Status = Literal["ok", "error", "cancelled"]
log = logging.getLogger("multimodal_kit.trace")
_UNKNOWN_FINISH = "The model stopped for an unknown reason, so its answer may be incomplete."


class TracedAsset(Protocol):
    """What a sink may know of an asset. `Asset` itself lives in a package above this one."""

    @property
    def info(self) -> "AssetInfo": ...

    @property
    def location(self) -> str | None: ...


class SpanSink(Protocol):
    """Is told of each span as it starts and ends. It runs on the event loop, so it must be quick."""

    def started(self, span: "Span") -> None: ...

    def finished(self, span: "Span") -> None: ...


@dataclass(slots=True, kw_only=True)
class Trace:
    """One turn's spans, in order of starting. The first is the turn itself."""

    id: str = field(default_factory=lambda: os.urandom(16).hex())
    request_id: str
    session_id: str
    user: str
    spans: list["Span"] = field(default_factory=list, repr=False)
    sinks: Sequence[SpanSink] = field(default=(), repr=False)
    logged: bool = field(default=True, repr=False)
    withheld: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The URLs and paths that tools were given, each with the key that replaces it in errors."""

    def start(
        self, name: str, kind: str, parent_id: str | None = None, **attributes: Any
    ) -> "Span":
        span = Span(trace=self, name=name, kind=kind, parent_id=parent_id, attributes=attributes)
        self.spans.append(span)
        for sink in self.sinks:
            _notify(sink.started, span)
        return span

    def redacted(self, text: str) -> str:
        """An error's text without secrets, and with keys in place of the URLs that tools were given."""
        for address, key in list(self.withheld.items()):
            text = text.replace(address, f"asset:{key}")
        return redact(text)

    def unlink(self) -> None:
        """Break the reference cycle between this trace and its spans, by pointing them at an empty
        copy.

        Such cycles add up to full garbage collections, which stall the event loop. They are left
        alone if there are sinks, which may have kept a span in order to reach its trace.
        """
        if not self.sinks:
            head = Trace(
                id=self.id, request_id=self.request_id, session_id=self.session_id, user=self.user
            )
            for span in self.spans:
                span.trace = head


@dataclass(slots=True, kw_only=True, eq=False)
class Span:
    """One step. As a context manager it ends with the block, and records how."""

    trace: Trace = field(repr=False)
    name: str
    kind: str
    """`turn`, `model`, `tool`, `convert`, `summary`, `route` or `voice`."""
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    parent_id: str | None = None
    started_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    status: Status = "ok"
    error: str | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    outline: "Outline | None" = field(default=None, repr=False)
    """Of a model call's request, for the viewer. It is stored, but never logged or exported."""

    # For a sink's `finished` alone. These are never stored, and are let go when the span ends.
    request: "GenerateRequest | None" = field(default=None, repr=False)
    response: "GenerateResponse | None" = field(default=None, repr=False)
    call: "ToolCallPart | None" = field(default=None, repr=False)
    assets: Iterable[TracedAsset] = field(default=(), repr=False)

    @property
    def seconds(self) -> float:
        """How long it took; 0 until it ends."""
        return (self.ended_at or self.started_at) - self.started_at

    def child(self, name: str, kind: str, **attributes: Any) -> "Span":
        return self.trace.start(name, kind, self.id, **attributes)

    def end(self, error: BaseException | None = None) -> None:
        """End the span, as failed or cancelled if `error` says so. Only the first call counts.

        A step whose model stopped for an unknown reason counts as failed too.
        """
        if self.ended_at is not None:
            return
        self.ended_at = time.time()
        if isinstance(error, Exception):
            self.status = "error"
            self.error = self.trace.redacted(f"{type(error).__name__}: {error}")
            self.attributes["error_type"] = type(error).__name__
        elif error is not None:
            self.status = "cancelled"
        elif self._finish_reason() == "unknown":
            self.status, self.error = "error", _UNKNOWN_FINISH
            self.attributes["error_type"] = "UnknownFinishReason"
        if isinstance(error, ProviderError) and error.status:
            self.attributes["status_code"] = error.status
        for sink in self.trace.sinks:
            _notify(sink.finished, self)
        if log.isEnabledFor(logging.INFO) and self.trace.logged:
            _log_span(self)
        self.request = self.response = self.call = None
        self.assets = ()

    def _finish_reason(self) -> str | None:
        """A turn ends as its last model call did."""
        if self.kind != "turn":
            return self.attributes.get("finish_reason")
        for span in reversed(self.trace.spans):
            if span.kind == "model":
                return span.attributes.get("finish_reason")
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)


def _notify(callback: Callable[[Span], None], span: Span) -> None:
    try:
        callback(span)
    except Exception:  # a turn must not fail, or keep its session, for its observer's sake
        log.exception("A span sink failed.")


current_span: ContextVar[Span | None] = ContextVar("current_span", default=None)


@contextmanager
def span(name: str, kind: str, **attributes: Any) -> Iterator[Span]:
    """Record the block under the current span. Outside a turn the span goes nowhere.

    Do not yield from a generator inside the block: its consumer would inherit the span.
    """
    parent = current_span.get()
    live = parent is not None and parent.ended_at is None
    start = parent.child if parent and live else Trace(request_id="", session_id="", user="").start
    with start(name, kind, **attributes) as started:
        token = current_span.set(started)
        try:
            yield started
        finally:
            current_span.reset(token)


# The stored form.

_SPAN_FIELDS = ("name", "kind", "id", "parent_id", "started_at", "ended_at", "status", "error")


def dump_trace(trace: Trace) -> bytes:
    """A trace as the JSON that the store keeps."""
    spans = [
        {"attributes": span.attributes, **{name: getattr(span, name) for name in _SPAN_FIELDS}}
        for span in trace.spans
    ]
    instructions = None
    for span, fields in zip(trace.spans, spans, strict=True):
        if outline := span.outline:
            fields["outline"] = stored = {**outline}
            if instructions and outline.get("instructions") == instructions:
                del stored["instructions"]  # each round of a turn has the same
            instructions = outline.get("instructions", instructions)
    head = {"request_id": trace.request_id, "session_id": trace.session_id, "user": trace.user}
    return to_json({"id": trace.id, **head, "spans": spans}, fallback=repr)


def load_trace(data: bytes) -> Trace:
    """Read what `dump_trace` wrote. Objects among the attributes come back as plain JSON values."""
    fields: dict[str, Any] = from_json(data)
    spans = fields.pop("spans")
    trace = Trace(**fields)
    trace.spans = [Span(trace=trace, **span) for span in spans]
    return trace


def plain_attributes(span: Span) -> dict[str, Any]:
    """A span's attributes in their JSON form, whether it is live or was loaded."""
    plain: dict[str, Any] = to_jsonable_python(span.attributes, fallback=repr)
    return plain


# Log records.

_IN_THE_MESSAGE = ("chosen", "reason", "status_code", "input_tokens", "output_tokens", "cost")


def _log_span(span: Span) -> None:
    trace, attributes = span.trace, plain_attributes(span)
    figures = {**attributes, **(attributes.get("usage") or {})}
    shown = {name: figures.get(name) for name in _IN_THE_MESSAGE}
    shown |= {"error": span.error, "request_id": trace.request_id or None}
    # As JSON, a provider's or a model's words cannot start a line of their own.
    facts = " ".join(f"{name}={json.dumps(v)}" for name, v in shown.items() if v is not None)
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
    record = log.makeRecord(
        log.name, logging.INFO, __file__, 0, "%s %s %s in %.0f ms %s", head, None
    )
    vars(record).update(fields)  # `extra=` raises if the application's record factory sets one too
    log.handle(record)
