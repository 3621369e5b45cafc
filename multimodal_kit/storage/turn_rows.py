"""The SQL of a session's queue of turns."""

import time

from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import Space, claim


def try_hold(db: Connection, space: Space, holder: str, lease: float) -> bool:
    """Join the queue, or keep one's place in it. True once `holder` is at its head."""
    claim(db, space)
    now = time.time()
    db.execute("DELETE FROM turns WHERE space = ? AND expires_at < ?", (space.id, now))
    sql = "SELECT holder, ticket FROM turns WHERE space = ? ORDER BY ticket"
    queue = dict(db.execute(sql, (space.id,)).fetchall())
    if holder in queue:
        renew(db, space, holder, lease)
    else:
        ticket = max(queue.values(), default=0) + 1
        db.execute("INSERT INTO turns VALUES (?, ?, ?, ?)", (space.id, ticket, holder, now + lease))
    return bool(next(iter(queue), holder) == holder)


def renew(db: Connection, space: Space, holder: str, lease: float) -> None:
    sql = "UPDATE turns SET expires_at = ? WHERE space = ? AND holder = ?"
    db.execute(sql, (time.time() + lease, space.id, holder))


def release(db: Connection, space: Space, holder: str) -> bool:
    """Leave the queue. False if the place had been lost."""
    sql = "DELETE FROM turns WHERE space = ? AND holder = ?"
    return db.execute(sql, (space.id, holder)).rowcount > 0


def is_held(db: Connection, space: Space, holder: str) -> bool:
    sql = "SELECT 1 FROM turns WHERE space = ? AND holder = ? AND expires_at >= ?"
    return db.execute(sql, (space.id, holder, time.time())).fetchone() is not None
