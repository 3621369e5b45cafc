"""What one user may ask of one worker."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.limits import MB
from multimodal_kit.web.gateway.failures import Refusal


@dataclass(frozen=True, kw_only=True)
class GatewayLimits:
    """Pass your own as `Gateway(limits=GatewayLimits(...))`. Rates are for each user and worker."""

    max_request_bytes: int = 32 * MB
    """A JSON body, with its base64."""
    max_upload_bytes: int = 512 * MB
    max_parts: int = 50
    max_text: int = 200_000
    """Characters in one message."""
    requests_per_minute: int = 600
    turns_per_minute: int = 60
    downloads_per_minute: int = 3_000
    """Requests for signed URLs' media, counted against its owner."""
    max_concurrent: int = 16
    """Turns, uploads and calls that are under way."""
    link_seconds: float = 600
    """The life of a signed URL."""
    keep_alive: float = 5
    """Seconds of silence after which a stream gets a space."""
    client_timeout: float = 60
    """Seconds that a client may neither send what it owes nor read what it is sent."""
    max_call_seconds: float = 3600
    """Of one voice connection, whose user is checked only at its start."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (isinstance(value, int | float) and value > 0):
                raise ConfigurationError(f"GatewayLimits.{name} must be above 0, not {value!r}.")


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
