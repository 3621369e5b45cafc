"""The names of assets: which ones an application may choose, and how the others are given out.

A key stands for the same bytes for ever. An alias has the same form, and can be moved.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import count, pairwise

from multimodal_kit.errors import AssetKeyError
from multimodal_kit.storage import Namespace, asset_sql
from multimodal_kit.storage.namespaces import advance
from multimodal_kit.storage.sql import Connection

LIBRARY_PREFIX = "asset_"
KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_MAX_CHOSEN = 80  # leaves room for a suffix


def check_chosen(key: str, namespace: Namespace) -> None:
    """Refuse a key or an alias that the application chose, if it is malformed or of the wrong kind."""
    if not KEY.fullmatch(key) or len(key) > _MAX_CHOSEN:
        raise AssetKeyError(
            f"{key[:100]!r} cannot be a key or an alias. Use up to {_MAX_CHOSEN} ASCII letters, digits, '_' "
            "and '-', such as 'edited_final'."
        )
    if namespace.name and key.startswith(LIBRARY_PREFIX):
        raise AssetKeyError(
            f"Keys that start with '{LIBRARY_PREFIX}' belong to a library. Choose another than "
            f"{key!r}, or add it to store.library(owner)."
        )
    if not namespace.name and not key.startswith(LIBRARY_PREFIX):
        raise AssetKeyError(f"A library's keys have a prefix: use '{LIBRARY_PREFIX}{key}'.")


def allocate(db: Connection, namespace: Namespace, chosen: str | None, tool: str | None) -> str:
    """A key that this session or library has never given out."""
    if chosen and not tool and asset_sql.is_taken(db, namespace, chosen):
        raise AssetKeyError(
            f"The key {chosen!r} is taken, and a key is never given out twice, even after its "
            "asset is deleted. Choose another, leave it out, or use an alias, which can move."
        )
    candidates = _candidates(db, namespace, chosen, tool)
    return next(key for key in candidates if not asset_sql.is_taken(db, namespace, key))


def _candidates(
    db: Connection, namespace: Namespace, chosen: str | None, tool: str | None
) -> Iterator[str]:
    for attempt in count(1):
        if chosen:
            yield chosen if attempt == 1 else f"{chosen}_{attempt}"
        elif not namespace.name:
            yield f"{LIBRARY_PREFIX}{advance(db, namespace, 'uploads'):03}"
        elif tool:
            yield f"gen_v{advance(db, namespace, 'results')}_{tool}"
        else:
            yield f"user_upload_{advance(db, namespace, 'uploads'):03}"


def likeliest_first(key: str, known: Iterable[str]) -> list[str]:
    """By the pairs of letters that they share with `key`, which is far quicker than `nearest`."""
    pairs = set(pairwise(f"^{key[:100]}$"))
    return sorted(known, key=lambda other: len(pairs.symmetric_difference(pairwise(f"^{other}$"))))


def nearest(key: str, known: Iterable[str]) -> list[str]:
    from difflib import get_close_matches

    return get_close_matches(key[:100], known, n=5, cutoff=0)
