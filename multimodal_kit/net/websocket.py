"""One conversation with a service over a WebSocket. Its failures are the library's own errors."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from multimodal_kit import limits
from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import cancel_and_wait
from multimodal_kit.errors import (
    MultimodalKitError,
    ProviderConnectionError,
    ProviderError,
    ProviderTimeoutError,
)
from multimodal_kit.net.calls import SHAPE_ERRORS, shape_error
from multimodal_kit.net.pool import USER_AGENT, route
from multimodal_kit.net.service import Service

with needs_extra("voice", "Streaming speech"):
    from websockets.asyncio.client import ClientConnection, connect
    from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

Outgoing = AsyncIterable[bytes | dict[str, Any]]

_CLOSE_TIMEOUT = 1.0
_REFUSALS = (1003, 1007, 1008, 1009)  # close codes that blame what was sent
_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)  # at DEBUG, websockets logs the credential and the audio


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # the credential would go along to the new address


@asynccontextmanager
async def converse(
    service: Service, path: str, outgoing: Outgoing
) -> AsyncIterator[Callable[[], Awaitable[Any]]]:
    """Send `outgoing` (bytes as they are, the rest as JSON), and give a function for the next JSON.

    In the block, a closed connection and a missing or mistyped field are `ProviderError`s. Once all
    is sent, so is silence for the service's `stall_timeout`.
    """
    socket = await _open(service, path)
    sending = asyncio.create_task(_send_all(socket, outgoing))
    try:
        yield partial(_receive, service, socket, sending)
    except ConnectionClosed as closed:
        raise _closing_error(service, closed) from None
    except TimeoutError:
        raise ProviderTimeoutError(
            f"{service.name} stalled. The adapter's stall_timeout is {service.stall_timeout:g} s.",
            retryable=True,
        ) from None
    except MultimodalKitError:
        raise
    except SHAPE_ERRORS as error:
        raise shape_error(service.name, error) from error
    finally:
        await cancel_and_wait([sending])
        await socket.close()


async def _open(service: Service, path: str) -> ClientConnection:
    url = service.url(path).copy_with(userinfo=b"")
    headers = service.headers | await service.fresh_credential()
    context, proxy = await asyncio.to_thread(route, url)
    try:
        return await _ConnectWithoutRedirects(
            str(url).replace("http", "ws", 1),
            additional_headers=headers,
            user_agent_header=USER_AGENT,
            ssl=context if url.scheme == "https" else None,
            proxy=True if proxy else None,
            compression=None,
            open_timeout=limits.CONNECT_TIMEOUT,
            close_timeout=_CLOSE_TIMEOUT,
            max_size=service.max_event_bytes,
            logger=_log,
        )
    except InvalidStatus as refusal:
        answer = refusal.response
        headers = {name.lower(): value for name, value in answer.headers.raw_items()}
        raise service.failure(bytes(answer.body), answer.status_code, headers) from None
    except (OSError, EOFError, WebSocketException) as error:
        raise ProviderConnectionError(
            f"{service.name} could not be reached ({type(error).__name__}: {error}). Check the "
            "base_url and the network.",
            retryable=True,
        ) from error


async def _send_all(socket: ClientConnection, outgoing: Outgoing) -> None:
    with suppress(ConnectionClosed):  # the receiver hears of it too
        async for message in outgoing:
            if isinstance(message, bytes):
                await socket.send(message)
            else:
                await socket.send(to_json(message), text=True)


async def _receive(service: Service, socket: ClientConnection, sending: asyncio.Task[None]) -> Any:
    """The next message. Silence is no stall until all has been sent, and a failed send is raised."""
    receiving = asyncio.ensure_future(socket.recv())
    try:
        await asyncio.wait([receiving, sending], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()
        async with asyncio.timeout(service.stall_timeout):
            return _parse_json(service, await receiving)
    finally:
        if receiving.done() and not receiving.cancelled():
            receiving.exception()  # seen, so that asyncio does not log it
        await cancel_and_wait([receiving])


def _parse_json(service: Service, message: str | bytes) -> Any:
    try:
        return from_json(message)
    except ValueError:
        raise ProviderError(
            f"{service.name} sent a message that is not JSON. Check the base_url and any proxy."
        ) from None


def _closing_error(service: Service, closed: ConnectionClosed) -> ProviderError:
    said = closed.rcvd
    if said and (said.code in _REFUSALS or said.code >= 3000):
        return service.failure(said.reason, 400)
    cause = f"close code {said.code}" if said else "no closing message"
    return ProviderConnectionError(
        f"{service.name} closed the connection before it had answered ({cause}).", retryable=True
    )
