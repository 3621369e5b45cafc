"""What one user may ask of one worker."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from multimodal_kit.limits import GatewayLimits
from multimodal_kit.web.failures import Refusal


class Rate:
    """A minute's allowance may be used at once, and comes back evenly."""

    def __init__(self, what: str, per_minute: int) -> None:
        self._what, self._per_minute = what, per_minute
        self._whole_at = OrderedDict[str, float]()
        """When each user has a whole allowance again; the longest idle come first."""

    def take(self, user: str) -> None:
        now, users = time.monotonic(), self._whole_at
        while users and next(iter(users.values())) <= now:
            users.popitem(last=False)
        owed = max(users.get(user, now) - now, 0) + 60 / self._per_minute
        if owed > 60:
            wait = math.ceil(owed - 60)
            raise Refusal(
                "too_many_requests",
                f"The limit is {self._per_minute:,} {self._what} a minute "
                f"(GatewayLimits.{self._what}_per_minute). Try again in {wait} s.",
                retry_after=wait,
            )
        users[user] = now + owed
        users.move_to_end(user)


class Allowances:
    def __init__(self, limits: GatewayLimits) -> None:
        self.requests = Rate("requests", limits.requests_per_minute)
        self.turns = Rate("turns", limits.turns_per_minute)
        self.downloads = Rate("downloads", limits.downloads_per_minute)
        self._most, self._under_way = limits.max_concurrent, Counter[str]()

    @contextmanager
    def slot(self, user: str) -> Iterator[None]:
        if self._under_way[user] >= self._most:
            raise Refusal(
                "too_many_requests",
                f"{self._most} turns, uploads and calls of yours are under way "
                "(GatewayLimits.max_concurrent). Try again when one has ended.",
                retry_after=1,
            )
        self._under_way[user] += 1
        try:
            yield
        finally:
            self._under_way[user] -= 1
            if not self._under_way[user]:
                del self._under_way[user]
