"""Reading the messages of a speech service's WebSocket."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager
from typing import Any

from multimodal_kit.errors import MultimodalKitError, ProviderConnectionError, ProviderError
from multimodal_kit.net import Service
from multimodal_kit.net.calls import MISSHAPEN


def converse(
    service: Service, path: str, outgoing: AsyncIterable[bytes | dict[str, Any]]
) -> AsyncGenerator[Any, None]:
    from multimodal_kit.net import websocket  # it needs an extra

    return websocket.converse(service, path, outgoing)


@contextmanager
def reading(service: Service) -> Iterator[None]:
    """In the block, a missing or mistyped field is a `ProviderError`."""
    try:
        yield
    except MultimodalKitError:
        raise
    except MISSHAPEN as error:
        raise ProviderError(
            f"{service.name} sent JSON of an unexpected shape ({type(error).__name__})."
        ) from error


def closed_early(service: Service) -> ProviderError:
    return ProviderConnectionError(
        f"{service.name} closed the connection before it had answered.", retryable=True
    )
