"""Namespaces: a session or a library, each with its own asset keys.

Every row belongs to a namespace, and every namespace to one owner. A write begins by locking its
namespace's row with `claim`, which is also where a turn finds out that it has lost its session.

Some sessions are no user's conversation: those of runs that were given none, of `map` jobs, and of
agents that a tool calls. Their owners' names start with a control character, which no login has and
which the servers refuse, so nobody can reach them by choosing a user name.
"""

from hashlib import sha256

from multimodal_kit._value import new_id
from multimodal_kit.errors import ConfigurationError, SessionBusyError
from multimodal_kit.storage.blobs import OWNER_DIGITS
from multimodal_kit.storage.sql import Connection, one

_MAX_NAME = 512
_FIRST_WORDS = 60  # characters
_RESERVED = "\x01"
NO_USER = f"{_RESERVED}(no user)"
"""The owner of runs that were given no session."""
_JOB, _HELPERS = f"{_RESERVED}(job) ", f"{_RESERVED}(helpers of) "
INSERT_NAMESPACE = (
    "INSERT INTO spaces (id, owner, owner_name, name, revision, created_at, updated_at"
)


def checked_name(value: str, what: str) -> str:
    """Return `value` if every database can store it unchanged. Errors call it `what`."""
    if not isinstance(value, str):
        raise TypeError(f"A {what} is a str, not {type(value).__name__}: pass str(value).")
    if (
        not 0 < len(value.removeprefix(_HELPERS).removeprefix(_JOB)) <= _MAX_NAME
        or "\0" in value
        or value.encode(errors="replace").decode() != value
    ):
        raise ConfigurationError(
            f"A {what} needs 1 to {_MAX_NAME} characters of valid text with no NUL: {value[:40]!r}"
        )
    return value


def is_reserved(owner: str) -> bool:
    """Whether this is one of the library's own owners, which no client may act as."""
    return owner.startswith(_RESERVED)


def job_owner(job: str) -> str:
    return _JOB + checked_name(job, "job name")


def helpers_of(owner: str) -> str:
    """The owner of the runs and jobs that are started inside `owner`'s turns.

    They may hold that owner's files, so they are exported and erased with the owner.
    """
    return owner if owner.startswith(_HELPERS) else _HELPERS + owner


def owner_id(owner: str) -> str:
    return sha256(owner.encode()).hexdigest()[:OWNER_DIGITS]


class Namespace:
    """One owner's session, or their library if `name` is empty.

    Paths and indexes hold only hashes of the owner and the name, so no choice of either can reach
    another owner's data.
    """

    __slots__ = ("id", "name", "owner", "owner_id")

    def __init__(self, owner: str, name: str) -> None:
        self.owner, self.name, self.owner_id = owner, name, owner_id(owner)
        self.id = self.owner_id + sha256(f"{owner}\0{name}".encode()).hexdigest()[:24]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Namespace) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def new_row(self, now: float) -> tuple[object, ...]:
        """The values for `INSERT_NAMESPACE`."""
        return self.id, self.owner_id, self.owner, self.name, new_id(), now, now

    def lost(self) -> SessionBusyError:
        """The error for a turn that no longer holds this session."""
        return SessionBusyError(
            f"This turn lost the session {self.name!r}: it was deleted, or the process stalled for "
            "longer than Limits.turn_lease. Nothing more was written; run the turn again."
        )


def claim(
    db: Connection, namespace: Namespace, holder: str | None, entries: int = 0
) -> tuple[str, int]:
    """Begin a write by locking the namespace's row.

    With `holder`, that turn must still hold the session; without, the row is created if need be. It
    also reserves room for `entries` in the log, and returns the log's revision and new length.
    """
    if holder is None:
        db.execute(
            f"{INSERT_NAMESPACE}) VALUES (?, ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET updated_at = excluded.updated_at",
            namespace.new_row(db.now()),
        )
    found = one(
        db,
        f"UPDATE spaces SET entries = entries + ? WHERE id = ? {'AND holder = ?' if holder else ''}"
        " RETURNING revision, entries",
        *((entries, namespace.id, holder) if holder else (entries, namespace.id)),
    )
    if found is None:
        raise namespace.lost()
    return found[0], found[1]


def advance(db: Connection, namespace: Namespace, counter: str) -> int:
    """Add one to a counter of a claimed namespace, and return the new value."""
    sql = f"UPDATE spaces SET {counter} = {counter} + 1 WHERE id = ? RETURNING {counter}"
    return int(one(db, sql, namespace.id)[0])


def set_first_words(db: Connection, namespace_id: str, text: str) -> None:
    """Make the start of a message the session's default title."""
    words = " ".join(text.lstrip()[: 10 * _FIRST_WORDS].split())
    if len(words) > _FIRST_WORDS:
        space = words.rfind(" ", _FIRST_WORDS // 2, _FIRST_WORDS)
        words = f"{words[: space if space > 0 else _FIRST_WORDS - 1]}…"
    db.execute("UPDATE spaces SET first_words = ? WHERE id = ?", (words.encode(), namespace_id))


def describe(
    db: Connection, namespace: Namespace, title: bytes | None, metadata: bytes | None
) -> None:
    """Set those of the two that are given. An empty title brings back the default one."""
    claim(db, namespace, None)
    for column, value in ("title", title), ("metadata", metadata):
        if value is not None:
            sql = f"UPDATE spaces SET {column} = ? WHERE id = ?"
            db.execute(sql, (value or None, namespace.id))
