"""A least-recently-used cache that is bounded by the total weight of its values.

Renditions differ in size by orders of magnitude and must be dropped on erasure, and
`functools.lru_cache` can neither weigh values nor discard some of them.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from multimodal_kit._tasks import fork_safe_lock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_lock = fork_safe_lock()  # one for all caches, since it is held only for a moment


class Cache(Generic[K, V]):
    """Holds values up to a total weight of `capacity`. It is safe to share between threads."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        with _lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with _lock:
            self._free += self._items.pop(key, (None, 0))[1] - weight
            self._items[key] = value, weight
            while self._free < 0:
                self._free += self._items.popitem(last=False)[1][1]

    def discard(self, matches: Callable[[K], bool]) -> None:
        with _lock:
            for key in list(filter(matches, self._items)):
                self._free += self._items.pop(key)[1]
