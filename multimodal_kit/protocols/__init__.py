"""What models and engines must do. Implement these to bring your own.

An engine reads or makes media: OCR, transcription, speech, embeddings or images. Its `id` is
`"provider:model"`, and what it has read is cached under that id.
"""

from collections.abc import AsyncIterator, Sequence
from decimal import Decimal
from typing import NamedTuple, Protocol, runtime_checkable

from multimodal_kit.messages import (
    Attachment,
    Capabilities,
    Embeddings,
    Generated,
    GenerateRequest,
    GenerateResponse,
    Reading,
)
from multimodal_kit.messages.deltas import StreamEvent
from multimodal_kit.messages.generation import FileHost, ProviderFile, UploadCache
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
    """One model behind one API. Failures are `ProviderError`s.

    These four members are all that an adapter needs. It may also be `Priced`, `Startable`,
    `Closable` or a `FileHost`, and bring engines of its own, as `HasEngines` describes.
    """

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


class Startable(Protocol):
    """An adapter that must load something before its `capabilities` are known."""

    async def start(self) -> None:
        """It is called before every request, so later calls must return at once."""


class Closable(Protocol):
    """An adapter that holds connections or processes."""

    async def aclose(self) -> None: ...


class Captioner(Engine, Protocol):
    """A vision model that describes pictures for recall. Any `ModelAdapter` that sees is one."""

    @property
    def capabilities(self) -> Capabilities: ...

    async def generate(self, request: GenerateRequest) -> GenerateResponse: ...


class HasEngines(Protocol):
    """An adapter that brings engines, which are used where the application gives none.

    It may have any of these.
    """

    @property
    def ocr(self) -> OcrEngine | None: ...

    @property
    def transcriber(self) -> Transcriber | None: ...

    @property
    def speaker(self) -> Speaker | None: ...

    @property
    def captioner(self) -> Captioner | None: ...


class Engines(NamedTuple):
    ocr: OcrEngine | None = None
    transcriber: Transcriber | None = None
    speaker: Speaker | None = None
    captioner: Captioner | None = None


def engines_of(adapter: ModelAdapter, given: Engines) -> Engines:
    """The given engines, with the adapter's own in place of those that are missing."""
    return Engines(
        given.ocr or getattr(adapter, "ocr", None),
        given.transcriber or getattr(adapter, "transcriber", None),
        given.speaker or getattr(adapter, "speaker", None),
        given.captioner or getattr(adapter, "captioner", None),
    )


async def start_adapter(adapter: ModelAdapter | Captioner) -> None:
    """Start the adapter, if it is `Startable`."""
    if start := getattr(adapter, "start", None):
        await start()


async def close_adapter(adapter: ModelAdapter) -> None:
    """Close the adapter, if it is `Closable`."""
    if close := getattr(adapter, "aclose", None):
        await close()


def with_price(adapter: object, usage: Usage) -> Usage:
    """The usage at this adapter's prices. Its cost is `None` if they are unknown."""
    cost = adapter.cost(usage) if isinstance(adapter, Priced) else None
    return usage.model_copy(update={"cost": cost})


__all__ = [
    "Captioner",
    "Closable",
    "Embedder",
    "Engine",
    "Engines",
    "FileHost",
    "HasEngines",
    "ImageGenerator",
    "ModelAdapter",
    "OcrEngine",
    "Priced",
    "ProviderFile",
    "Speaker",
    "Startable",
    "Transcriber",
    "UploadCache",
    "VideoAnalyzer",
    "close_adapter",
    "engines_of",
    "start_adapter",
    "with_price",
]
