"""What a chat model's adapter must do, and what it may do besides."""

from collections.abc import AsyncIterator
from decimal import Decimal
from typing import Protocol, runtime_checkable

from multimodal_kit.events import StreamEvent
from multimodal_kit.messages import Capabilities, GenerateRequest, GenerateResponse
from multimodal_kit.usage import Usage


class ModelAdapter(Protocol):
    """One model behind one API. Failures are `ProviderError`s."""

    @property
    def id(self) -> str:
        """`"provider:model"`."""

    @property
    def capabilities(self) -> Capabilities: ...

    async def generate(self, request: GenerateRequest) -> GenerateResponse: ...

    def stream(self, request: GenerateRequest) -> AsyncIterator[StreamEvent]:
        """Yield deltas and then one `ResponseEnd`. Closing the iterator closes the connection."""


@runtime_checkable
class Priced(Protocol):
    """An adapter that knows its prices. A money ceiling needs one."""

    def cost(self, usage: Usage) -> Decimal | None:
        """US dollars, or `None` when the price is unknown."""


def with_price(adapter: object, usage: Usage) -> Usage:
    """The usage at this adapter's prices. Its cost is `None` if they are unknown."""
    cost = adapter.cost(usage) if isinstance(adapter, Priced) else None
    return usage.model_copy(update={"cost": cost})
