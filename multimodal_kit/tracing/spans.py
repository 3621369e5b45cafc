"""Spans: what happened in a turn, when, and inside what."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from logging import INFO
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from pydantic_core import from_json, to_json, to_jsonable_python

from multimodal_kit.errors import ProviderError, redact

if TYPE_CHECKING:
    from multimodal_kit.messages import AssetInfo, GenerateRequest, GenerateResponse, ToolCallPart


Status = Literal["ok", "error", "cancelled"]
log = logging.getLogger("multimodal_kit.trace")


class Located(Protocol):
    """An asset, as far as a sink cares."""

    @property
    def info(self) -> "AssetInfo": ...

    @property
    def location(self) -> str | None: ...


class SpanSink(Protocol):
    """Hears of each span as it starts and ends. It runs on the event loop and must be quick."""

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
    """Addresses that were lent to tools, each with the key that an error names in its place."""

    def start(
        self, name: str, kind: str, parent_id: str | None = None, **attributes: Any
    ) -> "Span":
        span = Span(trace=self, name=name, kind=kind, parent_id=parent_id, attributes=attributes)
        self.spans.append(span)
        for sink in self.sinks:
            _tell(sink.started, span)
        return span

    def redacted(self, text: str) -> str:
        """An error's text with no secrets, and with keys for the addresses that were lent."""
        for address, key in list(self.withheld.items()):
            text = text.replace(address, f"asset:{key}")
        return redact(text)

    def unlink(self) -> None:
        """Point the spans at a copy with no spans, unless a sink may have kept them.

        Cycles add up to full garbage collections, which stall the event loop.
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

    # For a sink's `finished` alone. These are never stored, and are let go when the span ends.
    request: "GenerateRequest | None" = field(default=None, repr=False)
    response: "GenerateResponse | None" = field(default=None, repr=False)
    call: "ToolCallPart | None" = field(default=None, repr=False)
    assets: Iterable[Located] = field(default=(), repr=False)

    @property
    def seconds(self) -> float:
        """How long it took; 0 until it ends."""
        return (self.ended_at or self.started_at) - self.started_at

    def child(self, name: str, kind: str, **attributes: Any) -> "Span":
        return self.trace.start(name, kind, self.id, **attributes)

    def end(self, error: BaseException | None = None) -> None:
        """End the span; only the first call counts."""
        if self.ended_at is not None:
            return
        self.ended_at = time.time()
        if isinstance(error, Exception):
            self.status = "error"
            self.error = self.trace.redacted(f"{type(error).__name__}: {error}")
            self.attributes["error_type"] = type(error).__name__
        elif error is not None:
            self.status = "cancelled"
        if isinstance(error, ProviderError) and error.status:
            self.attributes["status_code"] = error.status
        for sink in self.trace.sinks:
            _tell(sink.finished, self)
        if log.isEnabledFor(logging.INFO) and self.trace.logged:
            log_span(self)
        self.request = self.response = self.call = None
        self.assets = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)


def _tell(hear: Callable[[Span], None], span: Span) -> None:
    try:
        hear(span)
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
