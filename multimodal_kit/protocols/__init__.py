"""What models, engines and caches must do. Implement these to bring your own."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Protocol, runtime_checkable

from multimodal_kit._value import Value
from multimodal_kit.events import StreamEvent
from multimodal_kit.messages import (
    Attachment,
    Capabilities,
    Embeddings,
    Generated,
    GenerateRequest,
    GenerateResponse,
    Reading,
)
from multimodal_kit.usage import Usage


class Engine(Protocol):
    @property
    def id(self) -> str: ...


class Transcriber(Engine, Protocol):
    async def transcribe(self, audio: Attachment, *, language: str | None = None) -> Reading:
        """Read a recording of any common type and any length."""


class Speaker(Engine, Protocol):
    async def synthesize(self, text: str, *, voice: str | None = None) -> Generated:
        """Speak text of any length as one audio file."""


class OcrEngine(Engine, Protocol):
    async def read(self, image: Attachment) -> Reading:
        """Read an upright JPEG or PNG. `segments` are its lines, in reading order."""


class VideoAnalyzer(Engine, Protocol):
    async def analyze(self, video: Attachment) -> Reading:
        """Find text, labels and object tracks."""


class Embedder(Engine, Protocol):
    async def embed(self, texts: Sequence[str]) -> Embeddings: ...


class ImageGenerator(Engine, Protocol):
    async def generate_image(
        self,
        prompt: str,
        *,
        images: Sequence[Attachment] = (),
        mask: Attachment | None = None,
        aspect_ratio: str | None = None,
    ) -> Generated:
        """Make an image, or edit the first of `images` with the others as references.

        `mask` is a PNG of the first image's size, transparent where the change goes.
        `aspect_ratio` is like `"16:9"`. A call that may have been paid for is never repeated.
        """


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


class ProviderFile(Value):
    account: str
    """The `FileHost.account` that holds it."""
    id: str
    uri: str | None = None
    expires_at: datetime | None = None


@runtime_checkable
class FileHost(Protocol):
    """An adapter that uploads, and can take an upload back."""

    @property
    def account(self) -> str:
        """The provider's name and a hash of its address and credential; never the credential."""

    async def delete_file(self, file: ProviderFile) -> None:
        """Remove the copy. One that is already gone is no error."""


class UploadCache(Protocol):
    """The copies of one attachment. They are removed when its asset is deleted."""

    async def get(self, host: FileHost) -> ProviderFile | None:
        """The copy in this account, unless it has expired."""

    async def put(self, host: FileHost, file: ProviderFile) -> None:
        """Remember a copy, in place of any earlier one in this account."""


__all__ = [
    "Embedder",
    "Engine",
    "FileHost",
    "ImageGenerator",
    "ModelAdapter",
    "OcrEngine",
    "Priced",
    "ProviderFile",
    "Speaker",
    "Transcriber",
    "UploadCache",
    "VideoAnalyzer",
    "with_price",
]
