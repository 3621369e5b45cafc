"""The SQL that rewinds a session or forks it.

Both begin from a `LogCut`, which is a place in the log. Assets and aliases record how long the log was
when they were added, so the same place divides them too. A fork copies rows inside the database and
shares every blob, so it never reads a message or a file.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from multimodal_kit._value import new_id
from multimodal_kit.errors import HistoryError
from multimodal_kit.storage import asset_sql, erasure, session_sql, trace_sql
from multimodal_kit.storage.erasure import Erased
from multimodal_kit.storage.namespaces import INSERT_NAMESPACE, Namespace, claim
from multimodal_kit.storage.session_sql import NewEntry, Position
from multimodal_kit.storage.sql import Connection, marks, one

_UNUSED = "entries = 0 AND assets = 0 AND held_until < ?"  # as a turn that failed early leaves it


class LogCut(NamedTuple):
    seq: int
    """Of the first entry that is left out."""
    last_kept: int
    """The entry of the last message before it that is not a closing result, or -1."""
    attached: Set[str]
    """The keys that only messages after it hold, apart from those that the model merely viewed."""
    uploads: Set[str]
    """Those of them that may have been stored just before it, for the message that follows."""
    keeps_title: bool
    """Whether the message that gave the default title is kept."""


class ToErase(NamedTuple):
    start: int
    """The first entry. It lies before the cut if earlier tries at that message were rewound."""
    traces: Sequence[str]


class RewoundStretch(NamedTuple):
    """A part of the log that has left the conversation, which may have gone on since."""

    seqs: range
    attached: Set[str]
    """The keys that its messages hold, and no earlier one does."""
    traces: Sequence[str]


def _later_keys(db: Connection, namespace: Namespace, cut: LogCut) -> list[str]:
    """The keys of the assets from after the cut.

    An upload is stored just before its message, so those are among them too. Rows that version 1
    wrote have no `seq`, and go by their messages alone.
    """
    sql = "SELECT key, seq, rewound FROM assets WHERE space = ? AND (seq > ? OR seq IS NULL)"
    return [
        key
        for key, seq, rewound in db.execute(sql, (namespace.id, cut.last_kept)).fetchall()
        if rewound or (seq or 0) > cut.seq or key in (cut.attached if seq is None else cut.uploads)
    ]


def rewind(
    db: Connection,
    namespace: Namespace,
    holder: str,
    cut: LogCut,
    entries: Sequence[NewEntry],
    erase: ToErase | None,
) -> Erased:
    """Add the entries that record a rewind, and set aside the assets and aliases from after the cut.

    With `erase`, all that was removed is erased as well.
    """
    erased = Erased(db, namespace.owner_id)
    claim(db, namespace, holder)
    keys = _later_keys(db, namespace, cut)
    for key in keys:
        db.execute("UPDATE assets SET rewound = 1 WHERE space = ? AND key = ?", (namespace.id, key))
    _drop_later(db, namespace, cut, keys)
    trace_sql.mark_rewound(db, namespace.id, cut.seq)
    if erase:
        erased = erasure.erase_from(db, namespace.id, erase.start, keys)
        _erase_traces(db, namespace, erase)
    sql = "UPDATE spaces SET revision = ? WHERE id = ? RETURNING revision, entries"
    session_sql.append(
        db, namespace, holder, Position(*one(db, sql, new_id(), namespace.id)), entries
    )
    return erased


def erase_rewound(
    db: Connection, namespace: Namespace, holder: str, stretch: RewoundStretch
) -> Erased:
    """Erase what an earlier rewind set aside. An asset that has been attached again stays."""
    claim(db, namespace, holder)
    start, end = stretch.seqs.start, stretch.seqs.stop
    sql = "SELECT key, seq FROM assets WHERE space = ? AND rewound = 1"
    keys = [
        key
        for key, seq in db.execute(sql, (namespace.id,)).fetchall()
        if key in stretch.attached or start < (seq or 0) <= end
    ]
    erased = erasure.erase_from(db, namespace.id, start, keys, end)
    sql = "DELETE FROM traces WHERE space = ? AND end_seq > ? AND end_seq <= ?"
    db.execute(sql, (namespace.id, start, end))
    for id in stretch.traces:  # those that version 1 saved do not say where they are in the log
        db.execute("DELETE FROM traces WHERE space = ? AND id = ?", (namespace.id, id))
    db.execute("UPDATE spaces SET revision = ? WHERE id = ?", (new_id(), namespace.id))
    return erased


def _drop_later(db: Connection, namespace: Namespace, cut: LogCut, keys: Sequence[str]) -> None:
    """Undo the aliases and the default title from after the cut."""
    db.execute("DELETE FROM aliases WHERE space = ? AND seq > ?", (namespace.id, cut.seq))
    asset_sql.drop_aliases_of(db, namespace.id, keys)
    if not cut.keeps_title:
        db.execute("UPDATE spaces SET first_words = NULL WHERE id = ?", (namespace.id,))


def _erase_traces(db: Connection, namespace: Namespace, erase: ToErase) -> None:
    """Those turns' traces and all later ones, since a turn that failed may have left no message."""
    db.execute("DELETE FROM traces WHERE space = ? AND end_seq > ?", (namespace.id, erase.start))
    # Those that version 1 saved do not say where they are in the log.
    sql = "SELECT ended_at FROM traces WHERE id = ? AND space = ?"
    if ends := [row[0] for id in erase.traces if (row := one(db, sql, id, namespace.id))]:
        sql = "DELETE FROM traces WHERE space = ? AND ended_at >= ?"
        db.execute(sql, (namespace.id, min(ends)))


def fork(
    db: Connection,
    source: Namespace,
    target: Namespace,
    known: Position,
    cut: LogCut,
    rewound: Sequence[range],
    entries: Sequence[NewEntry],
) -> bool:
    """Make `target` a copy of `source` up to the cut, without the `rewound` stretches of its log.

    Entries keep their numbers. False if the source has been rewound or erased since `known`.
    """
    db.lock(source.owner_id)
    sql = (
        "UPDATE spaces SET family = coalesce(family, ?) WHERE id = ? AND revision = ?"
        " RETURNING family, assets, uploads, results, kinds, title, first_words, metadata"
    )
    if (inherited := one(db, sql, new_id(), source.id, known.revision)) is None:
        return False
    start = _create(db, target, (known.next_seq, source.name, *inherited))
    _copy_log(db, source, target, cut.seq, rewound)
    _copy_assets(db, source, target, cut)
    session_sql.append(db, target, None, start, entries)
    return True


def check_unused(db: Connection, target: Namespace) -> None:
    if one(db, f"SELECT 1 FROM spaces WHERE id = ? AND NOT ({_UNUSED})", target.id, db.now()):
        raise _in_use(target)


def _in_use(target: Namespace) -> HistoryError:
    return HistoryError(
        f"The user has a session {target.name!r} already. Fork to a new id, or delete that one."
    )


def _create(db: Connection, target: Namespace, values: Sequence[object]) -> Position:
    db.execute(f"DELETE FROM spaces WHERE id = ? AND {_UNUSED}", (target.id, db.now()))
    row = *target.new_row(db.now()), *values
    sql = (
        f"{INSERT_NAMESPACE}, entries, forked_from, family, assets, uploads, results, kinds, title,"
        f" first_words, metadata) VALUES ({marks(row)}) ON CONFLICT DO NOTHING"
        " RETURNING revision, entries"
    )
    if (made := one(db, sql, *row)) is None:
        raise _in_use(target)
    return Position(*made)


def _copy_log(
    db: Connection, source: Namespace, target: Namespace, end: int, rewound: Sequence[range]
) -> None:
    """What was spent, and the replies to idempotency keys, are the source's alone."""
    copy = (
        "INSERT INTO entries (space, seq, kind, data) SELECT ?, seq, kind, data FROM entries"
        " WHERE space = ? AND "
    )
    cite = (
        "INSERT INTO citations (asset_space, key, space, seq)"
        " SELECT CASE WHEN asset_space = space THEN ? ELSE asset_space END, key, ?, seq"
        " FROM citations WHERE space = ? AND seq >= ? AND seq < ?"
    )
    skipped, start = ("receipt", *session_sql.OUTLAST_REWINDS), 0
    for gap in [*(gap for gap in rewound if gap.start < end), range(end, end)]:
        db.execute(
            f"{copy} seq >= ? AND seq < ? AND kind NOT IN ({marks(skipped)})",
            (target.id, source.id, start, gap.start, *skipped),
        )
        db.execute(cite, (target.id, target.id, source.id, start, gap.start))
        start = gap.stop
    # What the user heard of an answer may be reported only after their next message.
    length = "(SELECT entries FROM spaces WHERE id = ?)"
    db.execute(f"{copy} kind = ? AND seq < {length}", (target.id, source.id, "heard", target.id))


def _copy_assets(db: Connection, source: Namespace, target: Namespace, cut: LogCut) -> None:
    """Expiry times are kept. What lasts only for a running turn becomes a tombstone."""
    lasting = ", ".join(
        f"CASE WHEN turn IS NULL THEN {column} END" for column in ("content", "info", "expires_at")
    )
    db.execute(
        "INSERT INTO assets (space, key, position, seq, created_at, content, info, expires_at)"
        f" SELECT ?, key, position, seq, created_at, {lasting} FROM assets"
        " WHERE space = ? AND rewound = 0",
        (target.id, source.id),
    )
    db.execute(
        "INSERT INTO aliases (space, name, position, key, seq)"
        " SELECT ?, name, position, key, seq FROM aliases WHERE space = ?",
        (target.id, source.id),
    )
    keys = _later_keys(db, target, cut)
    for key in keys:
        db.execute("DELETE FROM assets WHERE space = ? AND key = ?", (target.id, key))
    _drop_later(db, target, cut, keys)
