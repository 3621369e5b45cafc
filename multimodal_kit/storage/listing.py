"""The SQL of lists of sessions and traces, newest first."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, TypedDict

from multimodal_kit._value import check_options
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Kind
from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import checked_name, owner_id
from multimodal_kit.storage.trace_rows import KIND_BITS, Figures
from multimodal_kit.tracing.spans import Status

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


def traces(db: Connection, space_id: str | None, filters: Filters, limit: int) -> list[Any]:
    names = ", ".join(
        f"(SELECT {column} FROM spaces s WHERE s.id = space)" for column in ("owner_name", "name")
    )
    only = {"space = ?": [space_id]} if space_id else {}
    return _page(db, "traces", "ended_at", f"{names}, request_id, {_FIGURES}", filters, limit, only)


def whole_traces(db: Connection, space_id: str | None, filters: Filters, limit: int) -> list[Any]:
    only = {"space = ?": [space_id]} if space_id else {}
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
