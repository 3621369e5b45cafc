"""The SQL that finds turns: by words that were written in them, by an id, or in a session.

There is no index of words, because it would be a second copy that encryption and erasure had to
cover. An encrypted store can compare text only for equality, so messages and ids are read out and
compared here.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from multimodal_kit.storage.namespaces import Namespace
from multimodal_kit.storage.sql import Connection, one
from multimodal_kit.storage.trace_sql import FLAG_BITS

_BATCH = 2000


class Written(NamedTuple):
    """The text of a message of the user's or the model's."""

    text: str
    seq: int


def first_matches(
    db: Connection, namespace_ids: Sequence[str], words: Sequence[str]
) -> list[Written | None]:
    """For each session, its first message that has all of these casefolded words."""
    escaped = [to_json(word).decode()[1:-1] for word in words]

    def matches(namespace_id: str) -> Iterator[Written]:
        for seq, data in _messages(db, namespace_id):
            stored = data.decode(
                errors="replace"
            ).casefold()  # most are ruled out without being parsed
            if all(word in stored for word in escaped):
                text = _text_of(data, ("user", "assistant"))
                if all(word in text.casefold() for word in words):
                    yield Written(text, seq)

    return [next(matches(id), None) for id in namespace_ids]


def _messages(db: Connection, namespace_id: str) -> Iterator[tuple[int, bytes]]:
    sql = "SELECT seq, data FROM entries WHERE space = ? AND seq > ? AND kind = ? ORDER BY seq LIMIT ?"
    after = -1
    while True:
        rows = db.execute(sql, (namespace_id, after, "message", _BATCH)).fetchall()
        yield from rows
        if len(rows) < _BATCH:
            return
        after = rows[-1][0]


def _text_of(data: bytes, roles: Sequence[str]) -> str:
    with suppress(ValueError, LookupError):  # a damaged message has no words
        entry = from_json(data)
        if entry["message"]["role"] in roles and not entry.get("internal"):
            return " ".join(it["text"] for it in entry["message"]["parts"] if it["type"] == "text")
    return ""


def prompts(db: Connection, trace_ids: Sequence[str]) -> list[str]:
    """For each trace, the user's words that began its turn. Version 1 did not record where that is."""
    sql = (
        "SELECT e.data FROM traces t JOIN entries e ON e.space = t.space AND e.seq >= t.first_seq"
        " AND e.seq < t.end_seq WHERE t.id = ? AND e.kind = ? ORDER BY e.seq LIMIT 3"
    )
    found = (db.execute(sql, (id, "message")).fetchall() for id in trace_ids)
    return [_first_words([data for (data,) in rows]) for rows in found]


def _first_words(messages: Sequence[bytes]) -> str:
    """The user's. A turn that was resumed or regenerated has none, so its answer follows an arrow."""
    for role, mark in ("user", ""), ("assistant", "→ "):
        for data in messages:
            if text := _text_of(data, (role,)):
                return mark + text
    return ""


def trace_starting_with(db: Connection, start: str, owner_id: str | None) -> str | None:
    """The id of the latest trace whose id starts so."""
    owned, owner = ("AND owner = ?", [owner_id]) if owner_id else ("", [])
    sql = (
        f"SELECT ended_at, id FROM traces WHERE ended_at <= ? AND (ended_at, id) < (?, ?) {owned}"
        " ORDER BY ended_at DESC, id DESC LIMIT ?"
    )
    time, last = 1e18, ""
    while rows := db.execute(sql, (time, time, last, *owner, _BATCH)).fetchall():
        if found := next((id for _, id in rows if id.startswith(start)), None):
            return str(found)
        time, last = rows[-1]
    return None


class OpenTurn(NamedTuple):
    """A turn that holds its session, and so has no trace yet. If its lease has lapsed, it died."""

    trace_id: str
    user: str
    session_id: str
    state: Literal["running", "died"]


def open_turns(db: Connection, owner_id: str | None, namespace_id: str | None) -> list[OpenTurn]:
    """The latest first."""
    given = {"owner": owner_id, "id": namespace_id}
    tests = "".join(f" AND {column} = ?" for column, value in given.items() if value)
    sql = (
        "SELECT holder, owner_name, name, held_until FROM spaces"
        f" WHERE holder IS NOT NULL{tests} ORDER BY held_until DESC"
    )
    rows, now = db.execute(sql, [*filter(None, given.values())]).fetchall(), db.now()
    return [
        OpenTurn(id, user, name, "running" if until >= now else "died")
        for id, user, name, until in rows
    ]


def open_prompts(db: Connection, turns: Sequence[OpenTurn]) -> list[str]:
    """For each open turn, the user's words that began it, if they are among its latest messages."""
    sql = "SELECT data FROM entries WHERE space = ? AND kind = ? ORDER BY seq DESC LIMIT 50"

    def prompt(turn: OpenTurn) -> str:
        rows = db.execute(sql, (Namespace(turn.user, turn.session_id).id, "message")).fetchall()
        own = [data for (data,) in rows if turn.trace_id.encode() in data]
        return _first_words(own[::-1])

    return [prompt(turn) for turn in turns]


class EndedTurn(NamedTuple):
    trace_id: str
    ended_at: float
    status: str
    is_rewound: bool


def ended_turns(db: Connection, namespace_id: str) -> list[EndedTurn]:
    """A session's turns that have a trace, in order."""
    sql = (
        "SELECT id, ended_at, status, flags FROM traces WHERE space = ? AND flags & ? = 0"
        " ORDER BY ended_at"
    )
    rows = db.execute(sql, (namespace_id, FLAG_BITS["aside"])).fetchall()
    return [EndedTurn(id, at, how, bool(bits & FLAG_BITS["rewound"])) for id, at, how, bits in rows]


def fork_point(db: Connection, namespace_id: str) -> int:
    """The entries before this number were copied from another session."""
    sql = "SELECT max(seq) FROM entries WHERE space = ? AND kind = ?"
    found: Any = one(db, sql, namespace_id, "fork")[0]
    return int(found or 0)


def reading_names(db: Connection, content_id: str) -> list[str]:
    """The names under which a file's transcripts and OCR are kept."""
    rows = db.execute("SELECT name FROM derived WHERE source = ?", (content_id,)).fetchall()
    return [name for (name,) in rows if name.startswith("reading/")]
