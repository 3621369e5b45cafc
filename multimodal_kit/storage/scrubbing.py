"""Taking what an erased asset left in traces out of them."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import groupby, takewhile
from typing import Any

from pydantic_core import from_json, to_json

from multimodal_kit.storage.database import Connection, one

ERASED = "[erased]"
# Any other text may quote a file's name or its content.
_HARMLESS = {
    *("key", "keys", "assets", "form", "renditions", "kind", "tools", "model", "chosen", "cost"),
    *("call_id", "error_type", "finish_reason", "provider_request_id", "repeat_of"),
}


def scrub_traces(
    db: Connection, space_id: str, keys: Collection[str], names: Collection[str], since: float
) -> None:
    """Scrub the traces that mention these keys or file names, and those of running turns."""
    mention = re.compile(_any_of(sorted({to_json(word)[1:-1] for word in (*keys, *names)})))
    db.execute("UPDATE spaces SET tainted = 1 WHERE id = ? AND holder IS NOT NULL", (space_id,))
    db.execute(
        "UPDATE spaces SET tainted = 1 WHERE library = ? AND holder IS NOT NULL", (space_id,)
    )
    for column in ("space", "library"):
        sql = f"SELECT id FROM traces WHERE {column} = ? AND ended_at >= ?"
        for (trace_id,) in db.execute(sql, (space_id, since)).fetchall():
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
