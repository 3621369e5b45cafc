"""What engines that read and make media must do.

An engine's `id` is `"provider:model"`; stored readings are filed under it.
"""

from collections.abc import Sequence
from typing import Protocol

from multimodal_kit.messages import Attachment, Embeddings, Generated, Reading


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
