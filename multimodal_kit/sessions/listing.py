"""Pages of sessions and traces, each summed up in a few figures.

The figures are columns that every turn updates, so a list reads no history and no trace. A page
ends with a cursor and not an offset, so new turns do not shift the pages that follow.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Generic, TypeVar

from pydantic_core import PydanticSerializationError, from_json, to_json

from multimodal_kit.errors import ConfigurationError, LimitError
from multimodal_kit.limits import MAX_JSON_DEPTH
from multimodal_kit.messages.message import nests_too_deeply
from multimodal_kit.storage import Database, Namespace, namespaces, trace_sql
from multimodal_kit.storage.trace_sql import FLAG_BITS, KIND_BITS, Figures, Filters, Flag

T = TypeVar("T")
_MAX_DESCRIPTION = {"title": 1000, "metadata": 16_000}  # bytes; each is in every listing


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None
    """Pass it as `after=` for the next page; `None` on the last."""


@dataclass(frozen=True, kw_only=True)
class _Summary:
    id: str
    user: str
    status: str | None
    """`ok`, `error` or `cancelled`; of a session, its last turn's."""
    model: str | None
    """The last that was called."""
    kinds: tuple[str, ...]
    """Of the media that was added or shown."""
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    cost: Decimal | None
    """US dollars. As in `Usage`, one unknown part makes a sum unknown."""
    flags: tuple[Flag, ...]
    """What else happened, such as `failed tool` or `fallback`; of a session, in any of its turns."""


@dataclass(frozen=True, kw_only=True)
class TraceSummary(_Summary):
    session_id: str
    request_id: str
    ended_at: datetime


@dataclass(frozen=True, kw_only=True)
class SessionSummary(_Summary):
    """The figures are sums over its turns."""

    created_at: datetime
    updated_at: datetime
    turns: int
    busy: bool
    """Whether a turn is running."""
    title: str
    """As set by `Session.update`, or else the user's first words."""
    metadata: Mapping[str, Any]
    forked_from: str | None
    """The id of the session that it was forked from."""


async def trace_page(
    db: Database, namespace_id: str | None, filters: Filters, limit: int
) -> Page[TraceSummary]:
    rows = await db.read(trace_sql.traces, namespace_id, filters, checked_limit(limit) + 1)
    return _page(rows, limit, _trace)


async def session_page(db: Database, filters: Filters, limit: int) -> Page[SessionSummary]:
    return _page(
        await db.read(trace_sql.sessions, filters, checked_limit(limit) + 1), limit, _session
    )


async def session_summary(db: Database, namespace_id: str) -> SessionSummary | None:
    rows = await db.read(trace_sql.sessions, {}, 1, namespace_id)
    return _session(rows[0]) if rows else None


def checked_limit(limit: int) -> int:
    if limit < 1:
        raise ConfigurationError("A page's limit is 1 or more.")
    return limit


def _page(rows: Sequence[Any], limit: int, read: Callable[[Any], T]) -> Page[T]:
    cursor = trace_sql.cursor_of(rows[limit - 1]) if len(rows) > limit else None
    return Page([read(row) for row in rows[:limit]], cursor)


def _trace(row: Sequence[Any]) -> TraceSummary:
    _, id, ended_at, user, session_id, request_id, flags, *figures = row
    return TraceSummary(
        id=id,
        user=user,
        session_id=session_id,
        request_id=request_id,
        ended_at=datetime.fromtimestamp(ended_at, UTC),
        **_fields(Figures(*figures), flags),
    )


def _session(row: Sequence[Any]) -> SessionSummary:
    updated_at, user, id, created_at, turns, title, metadata, source, flags, *figures = row[2:]
    return SessionSummary(
        id=id,
        user=user,
        created_at=datetime.fromtimestamp(created_at, UTC),
        updated_at=datetime.fromtimestamp(updated_at, UTC),
        turns=turns,
        busy=bool(flags & FLAG_BITS["running"]),
        title=(title or b"").decode(errors="replace"),
        metadata=_metadata(metadata),
        forked_from=source,
        **_fields(Figures(*figures), flags),
    )


def _metadata(data: bytes | None) -> Any:
    try:
        return from_json(data or b"{}")
    except ValueError:  # one damaged row must not fail the whole page
        return {}


def _fields(figures: Figures, flags: int) -> dict[str, Any]:
    fields = figures._asdict()
    nanodollars = fields.pop("nanodollars")
    return fields | {
        "kinds": tuple(kind for kind, bit in KIND_BITS.items() if figures.kinds & bit),
        "flags": trace_sql.flag_names(flags),
        "cost": None if nanodollars is None else Decimal(nanodollars) / 10**9,
    }


async def describe_session(
    db: Database, namespace: Namespace, title: str | None, metadata: Mapping[str, Any] | None
) -> None:
    encoded = _encoded("title", title), _encoded("metadata", metadata)
    await db.write(namespaces.describe, namespace, *encoded)


def _encoded(name: str, value: object) -> bytes | None:
    """A title or metadata as it is stored."""
    if value is None:
        return None
    if not isinstance(value, str | Mapping) or isinstance(value, str) != (name == "title"):
        raise TypeError(f"A title is a str and metadata a dict; {name} is {type(value).__name__}.")
    if isinstance(value, Mapping) and nests_too_deeply({**value}):
        raise ConfigurationError(f"The metadata has over {MAX_JSON_DEPTH} levels. Flatten it.")
    try:
        data = value.encode() if isinstance(value, str) else to_json({**value}, inf_nan_mode="null")
    except (PydanticSerializationError, UnicodeError) as error:
        raise ConfigurationError(
            f"The {name} must be valid text and JSON values: {error}"
        ) from error
    if len(data) > (most := _MAX_DESCRIPTION[name]):
        raise LimitError(f"The {name} takes {len(data):,} bytes, and the most is {most:,}.")
    return data
