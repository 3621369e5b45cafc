"""The SQL for traces: saving them, listing them with their sessions, and scrubbing them.

A trace is one JSON value. Its status, model and totals are columns too, so that a list never has to
read it. When an asset is erased, the traces that mention it keep their shape and figures and lose
their free text.
"""

import re
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypedDict

from pydantic_core import from_json, to_json

from multimodal_kit._value import check_options
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Kind
from multimodal_kit.storage.namespaces import Namespace, checked_name, owner_id
from multimodal_kit.storage.sql import Connection, insert_row, one
from multimodal_kit.tracing.spans import Status

KIND_BITS = {"image": 1, "audio": 2, "video": 4, "document": 8, "file": 16}


# Saving and finding a trace.


class Figures(NamedTuple):
    """The columns that lists show and filter by. Traces and sessions both have them."""

    status: str
    model: str | None
    kinds: int
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    nanodollars: int | None


_FIGURES = ", ".join(Figures._fields)


class Ending(NamedTuple):
    """What is saved when a turn ends. `trace` is `None` if the store keeps no traces."""

    figures: Figures
    trace_id: str
    request_id: str
    trace: bytes | None
    keep_newest: int | None
    """How many traces a store in memory keeps. Its row ids follow the order of insertion."""


def insert(
    db: Connection, namespace: Namespace, library: str | None, ending: Ending, tainted: bool
) -> None:
    """Save a trace.

    `tainted` says that an asset was erased while the turn ran, so the trace has to be scrubbed
    first.
    """
    if (data := ending.trace) is None:
        return
    if tainted:
        sql = "SELECT key FROM assets WHERE space IN (?, ?) AND content IS NOT NULL"
        live = {key for (key,) in db.execute(sql, (namespace.id, library)).fetchall()}
        data = scrubbed(data, live.__contains__)
    head = ending.trace_id, namespace.id, namespace.owner_id, library, ending.request_id, db.now()
    columns = f"id, space, owner, library, request_id, ended_at, {_FIGURES}, data"
    insert_row(db, "traces", columns, (*head, *ending.figures, data))
    if ending.keep_newest is not None:
        db.execute(
            "DELETE FROM traces WHERE rowid <= last_insert_rowid() - ?", (ending.keep_newest,)
        )


def find(db: Connection, trace_id: str, owner_id: str | None) -> bytes | None:
    row = one(db, "SELECT data, owner FROM traces WHERE id = ?", trace_id)
    return row[0] if row and owner_id in (None, row[1]) else None


def session_of(db: Connection, trace_id: str) -> tuple[str, str, str | None] | None:
    """The user and the session of a trace, and the owner of the library that its turn saw.

    A library that was erased and begun again has given its keys to other files, so it is left out.
    """
    sql = (
        "SELECT s.owner_name, s.name, l.owner_name FROM traces t JOIN spaces s ON s.id = t.space"
        " LEFT JOIN spaces l ON l.id = t.library AND l.created_at <= t.ended_at WHERE t.id = ?"
    )
    row = one(db, sql, trace_id)
    return (row[0], row[1], row[2]) if row else None


# Lists of traces and of sessions.


class Filters(TypedDict, total=False):
    """The filters of a list. One that is missing or `None` lets everything through."""

    user: str | None
    status: Status | None
    model: str | None
    kinds: Collection[Kind] | None
    """Media of any of these kinds."""
    since: datetime | None
    until: datetime | None
    after: str | None
    """The `next` of the page before."""


def sessions(
    db: Connection, filters: Filters, limit: int, namespace_id: str | None = None
) -> list[Any]:
    columns = (
        f"owner_name, name, created_at, turns, held_until >= {db.now()},"
        f" coalesce(title, first_words), metadata, forked_from, {_FIGURES}"
    )
    only = {"id = ?": [namespace_id]} if namespace_id else {"name <> ?": [""]}
    return _page(db, "spaces", "updated_at", columns, filters, limit, only)


def traces(db: Connection, namespace_id: str | None, filters: Filters, limit: int) -> list[Any]:
    names = ", ".join(
        f"(SELECT {column} FROM spaces s WHERE s.id = space)" for column in ("owner_name", "name")
    )
    only = {"space = ?": [namespace_id]} if namespace_id else {}
    return _page(db, "traces", "ended_at", f"{names}, request_id, {_FIGURES}", filters, limit, only)


def whole_traces(
    db: Connection, namespace_id: str | None, filters: Filters, limit: int
) -> list[Any]:
    only = {"space = ?": [namespace_id]} if namespace_id else {}
    return _page(db, "traces", "ended_at", "data", filters, limit, only)


def names_of(db: Connection, owner: str) -> list[str]:
    """The names of all an owner's namespaces, oldest first."""
    sql = "SELECT name FROM spaces WHERE owner = ? ORDER BY created_at"
    return [name for (name,) in db.execute(sql, (owner,)).fetchall()]


def cursor_of(row: Sequence[Any]) -> str:
    """The value of `after` that continues a list after this row."""
    return f"{row[0]!r}_{row[1]}"


def _page(
    db: Connection,
    table: str,
    time: str,
    columns: str,
    filters: Filters,
    limit: int,
    conditions: dict[str, list[Any]],
) -> list[Any]:
    """One page of a table, newest first. Each row starts with its time and its id."""
    check_options("A list", filters, Filters)
    if (user := filters.get("user")) is not None:
        conditions["owner = ?"] = [owner_id(checked_name(user, "user id"))]
    for column, value in ("status", filters.get("status")), ("model", filters.get("model")):
        if value is not None:
            conditions[f"{column} = ?"] = [checked_name(value, column)]
    if kinds := filters.get("kinds"):
        conditions["kinds & ? <> 0"] = [_bits(kinds)]
    for test, moment in (">=", filters.get("since")), ("<", filters.get("until")):
        if moment:
            conditions[f"{time} {test} ?"] = [moment.timestamp()]
    if after := filters.get("after"):
        conditions[f"({time}, id) < (?, ?)"] = _parsed(after)
    where = " AND ".join(conditions) or "TRUE"
    sql = f"SELECT {time}, id, {columns} FROM {table} WHERE {where} ORDER BY {time} DESC, id DESC"
    values = [value for given in conditions.values() for value in given]
    return db.execute(f"{sql} LIMIT ?", (*values, limit)).fetchall()


def _bits(kinds: Collection[str]) -> int:
    if not set(kinds) <= KIND_BITS.keys():
        raise ConfigurationError(f"kinds takes a list of these: {', '.join(KIND_BITS)}.")
    return sum(KIND_BITS[kind] for kind in set(kinds))


def _parsed(cursor: str) -> list[Any]:
    time, _, id = cursor.partition("_")
    try:
        return [float(time), bytes.fromhex(id).hex()]
    except ValueError:
        raise ConfigurationError("after= takes the `next` of the page before.") from None


# Scrubbing erased assets out of traces.

ERASED = "[erased]"
# Any other text may quote a file's name or its content.
_SAFE_ATTRIBUTES = {
    *("key", "keys", "assets", "form", "renditions", "kind", "tools", "model", "chosen", "cost"),
    *("call_id", "error_type", "finish_reason", "repeat_of"),
    *("provider_request_id", "provider_response_id"),
}


def scrub_traces(
    db: Connection, namespace_id: str, keys: Collection[str], names: Collection[str], since: float
) -> None:
    """Scrub the saved traces that mention these keys or file names, and mark running turns so that
    theirs are scrubbed when they end.
    """
    mention = re.compile(_any_of(sorted({to_json(word)[1:-1] for word in (*keys, *names)})))
    db.execute("UPDATE spaces SET tainted = 1 WHERE id = ? AND holder IS NOT NULL", (namespace_id,))
    db.execute(
        "UPDATE spaces SET tainted = 1 WHERE library = ? AND holder IS NOT NULL", (namespace_id,)
    )
    for column in ("space", "library"):
        sql = f"SELECT id FROM traces WHERE {column} = ? AND ended_at >= ?"
        for (trace_id,) in db.execute(sql, (namespace_id, since)).fetchall():
            row = one(db, "SELECT data FROM traces WHERE id = ?", trace_id)
            if row and mention.search(row[0]):
                data = scrubbed(row[0], lambda key: key not in keys)
                db.execute("UPDATE traces SET data = ? WHERE id = ?", (data, trace_id))


def _any_of(words: Sequence[bytes], depth: int = 16) -> bytes:
    """A pattern that matches any of these sorted words.

    It is nested by common prefix, so it is as quick for thousands of words as for a few.
    """
    if len(words) == 1 or not depth:
        return b"|".join(map(re.escape, words))
    pairs = zip(words[0], words[-1], strict=False)
    shared = bytes(byte for byte, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    branches = groupby((word[len(shared) :] for word in words), lambda rest: rest[:1])
    endings = b"|".join(_any_of(list(branch), depth - 1) for _, branch in branches)
    return b"%s(?:%s)" % (re.escape(shared), endings) if shared else endings


def scrubbed(data: bytes, is_kept: Callable[[str], bool]) -> bytes:
    """A trace with its free text replaced, except where that is about an asset that is kept."""

    def clean(value: Any) -> Any:
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, dict):
            return ERASED if isinstance(value, str) and value else value
        if isinstance(key := value.get("key"), str) and is_kept(key):
            return value
        return {
            name: item if name in _SAFE_ATTRIBUTES else clean(item) for name, item in value.items()
        }

    trace = from_json(data)
    for span in trace["spans"]:
        span["attributes"], span["error"] = clean(span["attributes"]), clean(span["error"])
    return to_json(trace)
