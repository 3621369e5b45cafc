"""One try at a call: its deadline, and the place where httpx's errors become ours."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING, Any

import httpx

from multimodal_kit.errors import ProviderConnectionError, ProviderError, ProviderTimeoutError
from multimodal_kit.net.calls import Call, Response
from multimodal_kit.net.exchange import BROKEN

if TYPE_CHECKING:
    from multimodal_kit.net.service import Service

_ROUND_TRIP = 1.0  # seconds: a connection that is lost later than this was in use
_SLOW_UPLINK = 100_000  # bytes a second: sending a large body is not a stall


class Attempt:
    """A context in which a successful response is read. Leaving it frees the connection."""

    def __init__(self, service: "Service", call: Call, *, streamed: bool) -> None:
        self._service, self._call, self._streamed = service, call, streamed
        self._status: int | None = None

    async def __aenter__(self) -> "Attempt":
        service = self._service
        self._exchange, size = await service.exchange(self._call)
        patience = service.stall_timeout + size / _SLOW_UPLINK
        self._deadline = asyncio.timeout(patience if self._streamed else service.timeout)
        try:
            await self._deadline.__aenter__()
            self._status = status = (await self._start()).status_code
            self.headers = self._exchange.headers
            if status >= 300:
                raise service.failure(await self._exchange.read_all(65536), status, self.headers)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        self.read, self.drain = self._exchange.read, self._exchange.drain
        if self._streamed:
            self._deadline.reschedule(None)
            self._exchange.watch(service.stall_timeout)
        return self

    async def _start(self) -> httpx.Response:
        """A server may close an idle connection just as it is reused; llama.cpp often does.

        That is no failure of the call, which goes again at once on a new connection. A paid call
        could not, so it starts on a new one.
        """
        began = monotonic()
        try:
            return await self._exchange.start(reuse=not self._call.paid)
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            if not self._exchange.reused or monotonic() - began > _ROUND_TRIP:
                raise
        await self._exchange.aclose()
        self._exchange, _ = await self._service.exchange(self._call)
        return await self._exchange.start(reuse=False)

    async def whole(self) -> Response:
        name, limit = self._service.name, self._service.max_event_bytes
        content = await self._exchange.read_all(limit)
        if len(content) > limit:
            raise ProviderError(
                f"{name} sent over {limit:,} bytes. If that is expected, raise the adapter's "
                "max_event_bytes."
            )
        return Response(name, self._status or 200, self.headers, content)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            await self._deadline.__aexit__(kind, error, traceback)
        except TimeoutError as late:
            error = late
        finally:
            await self._exchange.aclose()
        if isinstance(error, BROKEN):
            raise self._broken(error) from error
        if isinstance(error, ProviderError) and self._call.paid and self._status != 429:
            error.retryable = False

    def _broken(self, error: Exception) -> ProviderError:
        service = self._service
        unsent = self._status is None and _never_connected(error)
        retryable = unsent or not self._call.paid
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        late = isinstance(error, TimeoutError | httpx.TimeoutException)
        if unsent:
            words = f"could not be reached ({cause}). Check the base_url and the network."
        elif late and self._streamed:
            words = f"stalled. The adapter's stall_timeout is {service.stall_timeout:g} s."
        elif late:
            words = f"did not answer in time. The adapter's timeout is {service.timeout:g} s."
        else:
            words = f"broke off before its response was whole ({cause})."
        kind = ProviderTimeoutError if late else ProviderConnectionError
        return kind(f"{service.name} {words}", retryable=retryable)


def _never_connected(error: Exception) -> bool:
    cause = type(error.__cause__)
    if cause.__module__.startswith("aiohttp"):  # its transport calls any lost connection this
        return "Connector" in cause.__name__ or cause.__name__ == "ConnectionTimeoutError"
    return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)
