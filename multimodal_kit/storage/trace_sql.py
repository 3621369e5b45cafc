"""The SQL for traces: saving them, listing them with their sessions, and scrubbing them.

A trace is one JSON value. Its status, model and totals are columns too, so that a list never has to
read it. When an asset is erased, the traces that mention it keep their shape and figures and lose
their free text.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import groupby, takewhile
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from pydantic_core import from_json, to_json

from multimodal_kit._value import check_options
from multimodal_kit.errors import ConfigurationError, StorageError
from multimodal_kit.messages import Kind
from multimodal_kit.storage.namespaces import Namespace, checked_name, owner_id
from multimodal_kit.storage.sql import Connection, insert_row, marks, one
from multimodal_kit.tracing.spans import Status, Trace

KIND_BITS = {"image": 1, "audio": 2, "video": 4, "document": 8, "file": 16}
Flag = Literal[
    "failed turn", "failed tool", "failed model", "fallback", "cancelled",
    "died", "running", "waiting", "rewound", "aside",
]  # fmt: skip
"""What happened in a turn, or in any turn of a session. `running` and `waiting` are about the
present, and `aside` marks a trace that is not a turn's. The order is part of the stored format."""
FLAG_BITS: dict[Flag, int] = {flag: 1 << n for n, flag in enumerate(get_args(Flag))}
NO_LONGER_WAITING = f"flags - (flags & {FLAG_BITS['waiting']})"
_FAILURES: dict[str, Flag] = {"turn": "failed turn", "tool": "failed tool", "model": "failed model"}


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
    flags: int
    models: str
    entries: range
    trace_id: str
    request_id: str
    trace: bytes | None
    keep_newest: int | None
    """How many traces a store in memory keeps. Its row ids follow the order of insertion."""


def flags_of(trace: Trace) -> int:
    """The bits of those flags that its spans tell of."""
    root = trace.spans[0]
    bits = FLAG_BITS["aside"] * (root.kind != "turn")
    bits |= FLAG_BITS["cancelled"] * (root.status == "cancelled")
    for span in trace.spans:
        if span.status == "error" and span.kind in _FAILURES:
            bits |= FLAG_BITS[_FAILURES[span.kind]]
        elif span.kind == "route" and span.name == "fallback":
            bits |= FLAG_BITS["fallback"]
    return bits


def flag_names(bits: int) -> tuple[Flag, ...]:
    return tuple(flag for flag, bit in FLAG_BITS.items() if bits & bit)


def models_of(trace: Trace) -> str:
    """All that it called, one to a line. A store has few such sets, so a filter can try each."""
    return "\n".join(sorted({span.name for span in trace.spans if span.kind == "model"}))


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
    columns = f"id, space, owner, library, request_id, ended_at, {_FIGURES}"
    # A turn that wrote nothing has left the session waiting, but is not the one that waits.
    flags = ending.flags if ending.entries else ending.flags & ~FLAG_BITS["waiting"]
    more = flags, ending.models, ending.entries.start, ending.entries.stop, data
    columns += ", flags, models, first_seq, end_seq, data"
    insert_row(db, "traces", columns, (*head, *ending.figures, *more))
    if ending.keep_newest is not None:
        db.execute(
            "DELETE FROM traces WHERE rowid <= last_insert_rowid() - ?", (ending.keep_newest,)
        )


def mark_rewound(db: Connection, namespace_id: str, seq: int) -> None:
    """Flag the turns from this entry on. A rewind also ends any wait for approval."""
    sql = "UPDATE traces SET flags = flags | ? WHERE space = ? AND first_seq >= ? AND flags & ? = 0"
    db.execute(sql, (FLAG_BITS["rewound"], namespace_id, seq, FLAG_BITS["aside"]))
    sql = f"UPDATE spaces SET flags = ({NO_LONGER_WAITING}) | ? WHERE id = ?"
    db.execute(sql, (FLAG_BITS["rewound"], namespace_id))


def find(db: Connection, trace_id: str, owner_id: str | None) -> bytes | None:
    row = one(db, "SELECT data, owner FROM traces WHERE id = ?", trace_id)
    return row[0] if row and owner_id in (None, row[1]) else None


def exported(data: bytes) -> dict[str, Any]:
    """A trace for its user's archive, without the outlines, which hold the application's prompts."""
    trace: dict[str, Any] = from_json(data)
    for span in trace["spans"]:
        span.pop("outline", None)
    return trace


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
    flags: Collection[Flag] | None
    """Any of these. Unlike `status` and `model`, this and `called` look at all of a session's turns."""
    without_flags: Collection[Flag] | None
    called: str | None
    """A model that was called, even in vain: in any case, and with or without its provider."""
    user_in_any_case: str | None
    """For an operator's search. Never use it for access: `Ann` and `ann` are two users."""
    request_id: str | None
    """Of a trace, or of any of a session's."""
    order: Literal["recent", "cost", "time", "tokens"] | None
    """Which come first: the latest, or those with the most of this."""
    after: str | None
    """The `next` of the page before."""


class _Table(NamedTuple):
    name: str
    time: str
    flags: str
    """The SQL for a row's flags as they are now."""
    has_trace: str
    """Turns a condition on traces into one on this table."""


def _sessions_table(db: Connection) -> _Table:
    running, died = FLAG_BITS["running"], FLAG_BITS["died"]
    now = f"CASE WHEN holder IS NULL THEN 0 WHEN held_until < {db.now()} THEN {died} ELSE {running} END"
    return _Table(
        "spaces", "updated_at", f"(flags | {now})", "id IN (SELECT space FROM traces WHERE {})"
    )


# A turn that paused waits only while its session does, and no later turn has paused.
_WAITING = FLAG_BITS["waiting"]
_TRACES = _Table(
    "traces",
    "ended_at",
    f"(CASE WHEN flags & {_WAITING} = 0 THEN flags"
    f" WHEN EXISTS (SELECT 1 FROM spaces s WHERE s.id = traces.space AND s.flags & {_WAITING} <> 0)"
    " AND NOT EXISTS (SELECT 1 FROM traces t WHERE t.space = traces.space"
    f" AND t.ended_at > traces.ended_at AND t.flags & {_WAITING} <> 0) THEN flags"
    f" ELSE {NO_LONGER_WAITING} END)",
    "{}",
)
_ORDERS = {
    "cost": "coalesce(nanodollars, -1)",
    "time": "seconds",
    "tokens": "coalesce(input_tokens, 0) + coalesce(output_tokens, 0)",
}


def sessions(
    db: Connection, filters: Filters, limit: int, namespace_id: str | None = None
) -> list[Any]:
    table = _sessions_table(db)
    columns = (
        "updated_at, owner_name, name, created_at, turns, coalesce(title, first_words), metadata,"
        f" forked_from, {table.flags}, {_FIGURES}"
    )
    only = {"id = ?": [namespace_id]} if namespace_id else {"name <> ?": [""]}
    return _page(db, table, columns, filters, limit, only)


def traces(db: Connection, namespace_id: str | None, filters: Filters, limit: int) -> list[Any]:
    names = ", ".join(
        f"(SELECT {column} FROM spaces s WHERE s.id = space)" for column in ("owner_name", "name")
    )
    only = {"space = ?": [namespace_id]} if namespace_id else {}
    columns = f"ended_at, {names}, request_id, {_TRACES.flags}, {_FIGURES}"
    return _page(db, _TRACES, columns, filters, limit, only)


def whole_traces(
    db: Connection, namespace_id: str | None, filters: Filters, limit: int
) -> list[Any]:
    only = {"space = ?": [namespace_id]} if namespace_id else {}
    return _page(db, _TRACES, "data", filters, limit, only)


def names_of(db: Connection, owner: str) -> list[str]:
    """The names of all an owner's namespaces, oldest first."""
    sql = "SELECT name FROM spaces WHERE owner = ? ORDER BY created_at"
    return [name for (name,) in db.execute(sql, (owner,)).fetchall()]


def cursor_of(row: Sequence[Any]) -> str:
    """The value of `after` that continues a list after this row."""
    return f"{row[0]!r}_{row[1]}"


def _page(
    db: Connection,
    table: _Table,
    columns: str,
    filters: Filters,
    limit: int,
    conditions: dict[str, list[Any]],
) -> list[Any]:
    """One page of a table. Each row starts with the figure that it is sorted by, and its id."""
    check_options("A list", filters, Filters)
    orders = {"recent": table.time, **_ORDERS}
    if (figure := orders.get(filters.get("order") or "recent")) is None:
        raise ConfigurationError(f"order takes one of these: {', '.join(orders)}.")
    conditions |= _conditions(db, table, filters)
    if after := filters.get("after"):
        conditions[f"({figure}, id) < (?, ?)"] = _parsed(after)
    where = " AND ".join(conditions) or "TRUE"
    sql = f"SELECT {figure}, id, {columns} FROM {table.name} WHERE {where}"
    values = [value for given in conditions.values() for value in given]
    return db.execute(f"{sql} ORDER BY 1 DESC, 2 DESC LIMIT ?", (*values, limit)).fetchall()


def _conditions(db: Connection, table: _Table, filters: Filters) -> dict[str, list[Any]]:
    """The SQL for each filter, with its parameters."""
    conditions: dict[str, list[Any]] = {}
    if (user := filters.get("user")) is not None:
        conditions["owner = ?"] = [owner_id(checked_name(user, "user id"))]
    if (user := filters.get("user_in_any_case")) is not None:
        wanted = checked_name(user, "user id").casefold()
        names = [user, *_values(db, "spaces", "owner_name", lambda name: name.casefold() == wanted)]
        conditions[f"owner IN ({marks(names)})"] = [*map(owner_id, names)]
    for column, value in ("status", filters.get("status")), ("model", filters.get("model")):
        if value is not None:
            conditions[f"{column} = ?"] = [checked_name(value, column)]
    if (model := filters.get("called")) is not None:
        has_model = partial(_has_model, checked_name(model, "model").casefold())
        sets = [model, *_values(db, "traces", "models", has_model)]
        last = [model, *_values(db, table.name, "model", has_model)]  # known without traces too
        called = table.has_trace.format(f"models IN ({marks(sets)})")
        conditions[f"({called} OR model IN ({marks(last)}))"] = [*sets, *last]
    if (request := filters.get("request_id")) is not None:
        asked = table.has_trace.format("(id = ? OR (request_id = ? AND request_id <> id))")
        conditions[asked] = [checked_name(request, "request id")] * 2
    if kinds := filters.get("kinds"):
        conditions["kinds & ? <> 0"] = [_bits("kinds", kinds, KIND_BITS)]
    for test, flags in ("<>", filters.get("flags")), ("=", filters.get("without_flags")):
        if flags:
            conditions[f"{table.flags} & ? {test} 0"] = [_bits("flags", flags, FLAG_BITS)]
    for test, moment in (">=", filters.get("since")), ("<", filters.get("until")):
        if moment:
            conditions[f"{table.time} {test} ?"] = [moment.timestamp()]
    return conditions


def _values(db: Connection, table: str, column: str, test: Callable[[str], bool]) -> list[str]:
    """The column's values that pass a test, which an encrypted database could not make itself."""
    values = db.execute(f"SELECT DISTINCT {column} FROM {table}").fetchall()
    return [text for (text,) in values if text and test(text)]


def _has_model(wanted: str, lines: str) -> bool:
    return any(wanted in (id, id.partition(":")[2]) for id in lines.casefold().split("\n"))


def _bits(option: str, given: Collection[str], known: Mapping[Any, int]) -> int:
    if not set(given) <= known.keys():
        raise ConfigurationError(f"{option} takes a list of these: {', '.join(known)}.")
    return sum(known[name] for name in set(given))


def _parsed(cursor: str) -> list[Any]:
    time, _, id = cursor.partition("_")
    try:
        return [float(time), bytes.fromhex(id).hex()]
    except ValueError:
        raise ConfigurationError("after= takes the `next` of the page before.") from None


# Scrubbing erased assets out of traces.

ERASED = "[erased]"
_HAS_INSTRUCTIONS = re.compile(rb'"instructions": ?"[^"]')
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

    The other traces since that time lose their instructions, which may have quoted any file.
    """
    mention = re.compile(_any_of(sorted({to_json(word)[1:-1] for word in (*keys, *names)})))
    db.execute("UPDATE spaces SET tainted = 1 WHERE id = ? AND holder IS NOT NULL", (namespace_id,))
    db.execute(
        "UPDATE spaces SET tainted = 1 WHERE library = ? AND holder IS NOT NULL", (namespace_id,)
    )
    for column in ("space", "library"):
        sql = f"SELECT id FROM traces WHERE {column} = ? AND ended_at >= ?"
        for (trace_id,) in db.execute(sql, (namespace_id, since)).fetchall():
            try:
                _scrub_trace(db, trace_id, mention, keys)
            except (ValueError, LookupError, StorageError):  # damaged, so it cannot be scrubbed
                db.execute("DELETE FROM traces WHERE id = ?", (trace_id,))


def _scrub_trace(
    db: Connection, trace_id: str, mention: re.Pattern[bytes], keys: Collection[str]
) -> None:
    row = one(db, "SELECT data FROM traces WHERE id = ?", trace_id)
    if row and mention.search(row[0]):
        data = scrubbed(row[0], lambda key: key not in keys)
    elif row and _HAS_INSTRUCTIONS.search(row[0]):
        data = to_json(_without_instructions(from_json(row[0])))
    else:
        return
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
        if labels := span.get("outline", {}).get("labels"):
            for label, item in zip(labels, span["attributes"]["media"], strict=False):
                label[1] = label[1] if is_kept(item["key"]) else None
    return to_json(_without_instructions(trace))


def _without_instructions(trace: dict[str, Any]) -> dict[str, Any]:
    for span in trace["spans"]:
        if span.get("outline", {}).get("instructions"):
            span["outline"]["instructions"] = None
    return trace
