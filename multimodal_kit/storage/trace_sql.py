"""The SQL of keeping traces."""

import re
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypedDict

from pydantic_core import from_json, to_json

from multimodal_kit._value import check_options
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Kind
from multimodal_kit.storage.database import Connection, one
from multimodal_kit.storage.namespaces import Namespace, checked_name, owner_id
from multimodal_kit.tracing.spans import Status

KIND_BITS = {"image": 1, "audio": 2, "video": 4, "document": 8, "file": 16}


class Figures(NamedTuple):
    """What lists show of a turn, and filter by. A session has the same columns."""

    status: str
    model: str | None
    kinds: int
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    nanodollars: int | None


class Ending(NamedTuple):
    """What a finished turn leaves behind."""

    figures: Figures
    trace_id: str
    request_id: str
    trace: bytes | None
    keep_newest: int | None
    """For SQLite in memory, where row ids follow the order of insertion."""


def insert(
    db: Connection, namespace: Namespace, library: str | None, ending: Ending, tainted: bool
) -> None:
    """`tainted` says that an asset was erased while the turn ran."""
    if (data := ending.trace) is None:
        return
    if tainted:
        sql = "SELECT key FROM assets WHERE space IN (?, ?) AND content IS NOT NULL"
        live = {key for (key,) in db.execute(sql, (namespace.id, library)).fetchall()}
        data = scrubbed(data, live.__contains__)
    head = ending.trace_id, namespace.id, namespace.owner_id, library, ending.request_id, db.now()
    sql = "INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    db.execute(sql, (*head, *ending.figures, data))
    if ending.keep_newest is not None:
        db.execute(
            "DELETE FROM traces WHERE rowid <= last_insert_rowid() - ?", (ending.keep_newest,)
        )


def find(db: Connection, trace_id: str, owner_id: str | None) -> bytes | None:
    row = one(db, "SELECT data, owner FROM traces WHERE id = ?", trace_id)
    return row[0] if row and owner_id in (None, row[1]) else None


def library_seen(db: Connection, trace_id: str) -> tuple[str | None] | None:
    """The owner of the library that a turn saw, or `None` if there is no such trace.

    A library that was erased and begun again has given its keys to other files, and does not count.
    """
    sql = (
        "SELECT s.owner_name FROM traces t LEFT JOIN spaces s"
        " ON s.id = t.library AND s.created_at <= t.ended_at WHERE t.id = ?"
    )
    row = one(db, sql, trace_id)
    return (row[0],) if row else None


_FIGURES = ", ".join(Figures._fields)


class Filters(TypedDict, total=False):
    """Each narrows a list; `None` does not."""

    user: str | None
    status: Status | None
    model: str | None
    kinds: Collection[Kind] | None
    """Media of any of these kinds."""
    since: datetime | None
    until: datetime | None
    after: str | None
    """The `next` of the page before."""


def sessions(db: Connection, filters: Filters, limit: int) -> list[Any]:
    columns = f"owner_name, name, created_at, turns, held_until >= {db.now()}, {_FIGURES}"
    return _page(db, "spaces", "updated_at", columns, filters, limit, {"name <> ?": [""]})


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
    """Of all an owner's spaces, oldest first."""
    sql = "SELECT name FROM spaces WHERE owner = ? ORDER BY created_at"
    return [name for (name,) in db.execute(sql, (owner,)).fetchall()]


def cursor_of(row: Sequence[Any]) -> str:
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
    """Rows that start with their time and id."""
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


ERASED = "[erased]"
# Any other text may quote a file's name or its content.
_HARMLESS = {
    *("key", "keys", "assets", "form", "renditions", "kind", "tools", "model", "chosen", "cost"),
    *("call_id", "error_type", "finish_reason", "provider_request_id", "repeat_of"),
}


def scrub_traces(
    db: Connection, namespace_id: str, keys: Collection[str], names: Collection[str], since: float
) -> None:
    """Scrub the traces that mention these keys or file names, and those of running turns."""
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
    """A pattern for sorted words. As a tree, it is as quick for thousands of them as for a few."""
    if len(words) == 1 or not depth:
        return b"|".join(map(re.escape, words))
    pairs = zip(words[0], words[-1], strict=False)
    shared = bytes(byte for byte, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    branches = groupby((word[len(shared) :] for word in words), lambda rest: rest[:1])
    endings = b"|".join(_any_of(list(branch), depth - 1) for _, branch in branches)
    return b"%s(?:%s)" % (re.escape(shared), endings) if shared else endings


def scrubbed(data: bytes, is_kept: Callable[[str], bool]) -> bytes:
    """The trace with its shape and figures, but no free text except about assets that are kept."""

    def clean(value: Any) -> Any:
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, dict):
            return ERASED if isinstance(value, str) and value else value
        if isinstance(key := value.get("key"), str) and is_kept(key):
            return value
        return {name: item if name in _HARMLESS else clean(item) for name, item in value.items()}

    trace = from_json(data)
    for span in trace["spans"]:
        span["attributes"], span["error"] = clean(span["attributes"]), clean(span["error"])
    return to_json(trace)
