"""What a model takes and gives, and what media costs it.

Each request is fitted to its model's `Capabilities` before the adapter sees it. Images are shrunk
to the size that the provider would shrink them to, so no bytes are wasted and the coordinates that
the model gives refer to a size that we know.
"""

from bisect import bisect
from dataclasses import dataclass
from math import ceil, sqrt
from typing import Literal, Protocol

Modality = Literal["text", "image", "audio"]
Size = tuple[int, int]
IMAGE_TYPES = frozenset({"image/jpeg", "image/png", "image/webp", "image/gif"})


def scaled(size: Size, factor: float) -> Size:
    """`size` shrunk by `factor`; never enlarged, and never below one pixel."""
    if factor >= 1:
        return size
    return max(1, int(size[0] * factor + 1e-6)), max(1, int(size[1] * factor + 1e-6))


class ImageTokens(Protocol):
    """A provider's formula for images."""

    def fit(self, size: Size) -> Size:
        """The size to which the provider would shrink the image. More pixels are wasted."""

    def count(self, size: Size) -> int:
        """The input tokens for an image sent at this size."""


@dataclass(frozen=True)
class AreaTokens:
    """Tokens in proportion to area."""

    pixels_per_token: float = 750
    max_pixels: int = 1_150_000
    max_side: int = 1568

    def fit(self, size: Size) -> Size:
        by_area = sqrt(self.max_pixels / (size[0] * size[1]))
        return scaled(size, min(self.max_side / max(size), by_area))

    def count(self, size: Size) -> int:
        width, height = self.fit(size)
        return ceil(width * height / self.pixels_per_token)


@dataclass(frozen=True)
class PatchTokens:
    """Tokens for each square patch that covers the image.

    An image with too many patches is shrunk to a whole number of them, as OpenAI does.
    """

    patch: int = 32
    max_patches: int = 2500
    max_side: int = 2048
    multiplier: float = 1

    def fit(self, size: Size) -> Size:
        size = scaled(size, self.max_side / max(size))
        if self._patches(size) <= self.max_patches:
            return size
        factor = self.patch * sqrt(self.max_patches / (size[0] * size[1]))
        across = [side * factor / self.patch for side in size]
        return scaled(size, factor * min(max(1, int(n + 1e-6)) / n for n in across))

    def count(self, size: Size) -> int:
        return ceil(self._patches(self.fit(size)) * self.multiplier - 1e-6)

    def _patches(self, size: Size) -> int:
        return ceil(size[0] / self.patch) * ceil(size[1] / self.patch)


@dataclass(frozen=True)
class LargestFitTokens(PatchTokens):
    """Patches as Anthropic counts them: an image is shrunk only as far as the limits require."""

    def fit(self, size: Size) -> Size:
        longest = max(size)
        if longest <= self.max_side and self._patches(size) <= self.max_patches:
            return size

        def resized(long_side: int) -> Size:
            width, height = (max(1, round(side * long_side / longest)) for side in size)
            return width, height

        sides = range(1, min(longest, self.max_side) + 1)
        return resized(bisect(sides, self.max_patches, key=lambda n: self._patches(resized(n))))


@dataclass(frozen=True)
class TileTokens:
    """A base cost and a cost for each tile. With `per_tile=0`, a flat cost for any image."""

    base: int = 85
    per_tile: int = 170
    tile: int = 512
    max_side: int = 2048
    max_short_side: int = 768

    def fit(self, size: Size) -> Size:
        return scaled(size, min(self.max_side / max(size), self.max_short_side / min(size)))

    def count(self, size: Size) -> int:
        width, height = self.fit(size)
        return self.base + self.per_tile * ceil(width / self.tile) * ceil(height / self.tile)


@dataclass(frozen=True)
class CropTokens:
    """Tokens for each square crop, whose side is two thirds of the image's short side.

    This is how Gemini 2 counts. Above the size of a thumbnail, only the image's shape matters.
    """

    per_crop: int = 258
    thumbnail_side: int = 384
    max_side: int = 3072

    def fit(self, size: Size) -> Size:
        return scaled(size, self.max_side / max(size))

    def count(self, size: Size) -> int:
        width, height = self.fit(size)
        if max(width, height) <= self.thumbnail_side:
            return self.per_crop
        # Without a floor, a thin strip would be counted as hundreds of crops.
        crop = max(int(min(width, height) / 1.5), 256)
        return self.per_crop * ceil(width / crop) * ceil(height / crop)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """A model's abilities and hard limits. The defaults suit an unknown vision model.

    Change a known model's with `dataclasses.replace(adapter.capabilities, ...)`.
    """

    input_types: frozenset[str] = IMAGE_TYPES
    """The media types that it reads as they are. Empty for a text-only model."""
    output_modalities: frozenset[Modality] = frozenset({"text"})
    tools: bool = True
    builtin_tools: bool = True
    """Whether it is able enough to be offered `view_asset` and the like unasked."""
    provider_tools: tuple[str, ...] = ()
    """Which of `"web_search"` and `"code_execution"` its provider runs for it."""
    mixes_tools: bool = True
    """Whether one request may have both the provider's tools and functions."""
    sandbox_types: tuple[str, ...] | None = None
    """The media types of the files that its code can be given. `None` is any."""
    max_sandbox_bytes: int = 250_000_000
    """For each such file."""
    structured_output: bool = True
    """Whether it takes a JSON Schema for its answer. If not, the schema goes in the prompt."""
    binds_reasoning: bool = False
    """Whether signed reasoning is tied to all that came before it."""
    reads_small_print: bool = True
    """If not, an image goes with its OCR text when there is an engine."""
    coordinates: Literal["pixels", "thousandths"] = "pixels"
    """How it was trained to give places: in pixels, or from 0 to 1000 across and down an image."""
    context_tokens: int = 128_000
    """Input and output together."""
    max_input_tokens: int | None = None
    """A limit on the input alone, for a model that reserves part of its context for output."""
    max_output_tokens: int = 8_192
    max_images: int = 100
    max_image_side: int = 8_000
    many_images: tuple[int, int] | None = None
    """Past this many images in a request, the longest side allowed."""
    max_image_bytes: int = 10_000_000
    """Measured as base64, as `max_request_bytes` is."""
    max_request_bytes: int = 30_000_000
    max_upload_bytes: int = 0
    """The largest file that the adapter can send through a Files API; 0 without one."""
    max_pages: int = 100
    max_frames: int = 1_000
    """For one video. Lower it for a model that is slow to read each."""
    image_tokens: ImageTokens = AreaTokens()
    audio_tokens_per_second: float = 32
    video_tokens_per_second: float = 300
    page_tokens: int = 2_000

    @property
    def vision(self) -> bool:
        return not self.input_types.isdisjoint(IMAGE_TYPES)

    @property
    def hearing(self) -> bool:
        return any(mime_type.startswith("audio/") for mime_type in self.input_types)
