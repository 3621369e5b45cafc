"""When a failed call goes again."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from multimodal_kit.errors import ProviderError
from multimodal_kit.limits import MAX_RETRY_WAIT

if TYPE_CHECKING:
    from tenacity import AttemptManager


class Retries:
    """The attempts of one call. It costs nothing until one of them fails."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._attempts: AsyncIterator[AttemptManager] | None = None
        self._at_least = 0.0

    async def wait_or_raise(self, error: ProviderError) -> None:
        """Return when it is time for the next attempt, or raise `error` if there is none."""
        self._at_least = error.retry_after or 0
        if not error.retryable or not self._max_retries or self._at_least > MAX_RETRY_WAIT:
            raise error
        if self._attempts is None:
            self._attempts = self._schedule()
            self._attempt = await anext(self._attempts)
        with self._attempt:
            raise error
        self._attempt = await anext(self._attempts)

    def _schedule(self) -> "AsyncIterator[AttemptManager]":
        from tenacity import AsyncRetrying, stop_after_attempt, wait_random_exponential

        backoff = wait_random_exponential(multiplier=0.5, min=0.25, max=8)
        return aiter(
            AsyncRetrying(
                stop=stop_after_attempt(self._max_retries + 1),
                wait=lambda state: self._at_least or backoff(state),
                reraise=True,
            )
        )
