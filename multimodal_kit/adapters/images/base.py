"""What the hosted image generators share: everything around the one call that differs.

`HostedImageGenerator` checks a request before anything is paid, fits its pictures to the service's
limits, turns its mask into the form that the service takes, and copies the results. A subclass
supplies only `run`. Generation is billed whether or not its answer arrives, so a failure says what
it may have cost.

The functions after the class work on pictures and masks. They block, so callers run them in a
thread. The hosted OCR engines fit their inputs with them too.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from io import BytesIO
from math import ceil, sqrt
from typing import Any, ClassVar, Unpack, cast

from PIL import Image, ImageChops, ImageOps, ImageStat

from multimodal_kit import media, net
from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions
from multimodal_kit.errors import (
    ConfigurationError,
    MediaError,
    ProviderConnectionError,
    ProviderError,
)
from multimodal_kit.limits import Limits
from multimodal_kit.messages import Attachment, Generated, Size
from multimodal_kit.messages.capabilities import scaled
from multimodal_kit.protocols import with_price
from multimodal_kit.usage import Usage

_PNG, _JPEG = "image/png", "image/jpeg"
_THUMBNAIL = (128, 128)  # the size at which a mask is examined
_MASK_IN_WORDS = (
    "\n\nThe last image is a mask for the first. Change the first image only where the mask is "
    "white, and keep the rest exactly as it is. Do not draw the mask."
)


@dataclass(frozen=True, kw_only=True)
class InputLimits:
    """What a service takes. Bytes are measured as base64."""

    max_images: int = 16
    max_side: int = 3072
    min_side: int = 1
    max_ratio: float = float("inf")
    """Of the long side to the short one. A narrower or smaller picture gets a white margin."""
    max_bytes: int = 20_000_000
    max_total_bytes: int = 60_000_000
    transparency: bool = False
    """Whether it respects an alpha channel. If not, pictures are given a background."""


class GeneratorOptions(HostedOptions, total=False):
    options: Mapping[str, Any] | None
    """Fields of the service's own for every request, such as `{"quality": "low"}`."""
    allow_private: bool
    """Copy results from private addresses too, as a server on your own network needs."""


@dataclass(frozen=True)
class ImageRequest:
    """A checked request, whose pictures and mask already fit the service."""

    prompt: str
    images: Sequence[Attachment]
    mask: Attachment | None
    ratio: float | None
    """Width over height."""

    def size(self, pixels: int) -> Size:
        """About this many pixels in the request's ratio, with sides in multiples of 16."""
        ratio = self.ratio or 1
        elongation = max(ratio, 1 / ratio)
        short = round(sqrt(pixels / elongation) / 16) * 16
        long = round(short * elongation / 16) * 16  # from `short`, so that 3:1 is never exceeded
        return (long, short) if ratio > 1 else (short, long)


@dataclass(frozen=True)
class ImageResponse:
    """What a service answered, before its images are copied and decoded."""

    results: Sequence[bytes | str]
    """Each image's bytes, base64 or URL."""
    usage: Usage
    text: str = ""


class HostedImageGenerator(HostedAdapter, ABC):
    """A service that makes and edits images."""

    input_limits: InputLimits
    takes_mask: ClassVar[bool] = False
    """If not, a mask goes as one more picture, and the prompt explains it."""
    bills_tokens: ClassVar[bool] = True
    max_ratio: ClassVar[int] = 16
    """The most by which a result's long side may exceed its short one."""

    def __init__(
        self,
        model: str,
        *,
        options: Mapping[str, Any] | None = None,
        allow_private: bool = False,
        **settings: Unpack[HostedOptions],
    ) -> None:
        super().__init__(model, **settings)
        self.options, self._allow_private = dict(options or {}), allow_private
        self._http_client = settings.get("http_client")

    @abstractmethod
    async def run(self, request: ImageRequest) -> ImageResponse:
        """Call the service once."""

    async def generate_image(
        self,
        prompt: str,
        *,
        images: Sequence[Attachment] = (),
        mask: Attachment | None = None,
        aspect_ratio: str | None = None,
    ) -> Generated:
        """Make an image, or edit the first of `images`, which may be of any type and size.

        `mask` is transparent, or else white, where the change goes. If a failed call was or may
        have been billed, its error has `usage`.
        """
        request = await asyncio.to_thread(self._prepare, prompt, images, mask, aspect_ratio)
        try:
            response = await self.run(request)
        except ProviderError as error:
            unanswered = isinstance(error, ProviderConnectionError) and not error.retryable
            if error.usage is None and (unanswered or error.status in (200, 504, 524)):
                error.usage = self.unfinished_usage()
            raise
        counts = {"input_images": len(request.images), "output_images": len(response.results)}
        usage = await self.priced(response.usage.model_copy(update=counts))
        return await self._collect(response, usage)

    def unfinished_usage(self) -> Usage:
        """What to count for a call that may have run, but whose answer never came."""
        if self.bills_tokens:
            return Usage(estimated_calls=1)
        usage = Usage(input_tokens=0, output_tokens=0, output_images=1, estimated_calls=1)
        return with_price(self, usage)

    def _prepare(
        self, prompt: str, images: Sequence[Attachment], mask: Attachment | None, shape: str | None
    ) -> ImageRequest:
        most = self.input_limits.max_images - bool(mask and not self.takes_mask)
        if not prompt.strip():
            raise ConfigurationError("The prompt is empty. Say what to draw or change.")
        if len(images) > most:
            raise ConfigurationError(f"{self.id} takes {most} images at most, not {len(images)}.")
        if mask and not images:
            raise ConfigurationError("A mask needs an image to edit.")
        ratio = self._parse_ratio(shape) if shape else None
        area = changed_area(mask.data, "plain") if mask else None
        fitted, area = fit_inputs(images, area, self.input_limits)
        if area is None:
            return ImageRequest(prompt, fitted, None, ratio)
        if self.takes_mask:
            return ImageRequest(prompt, fitted, png(with_hole(area)), ratio)
        return ImageRequest(
            prompt + _MASK_IN_WORDS, [*fitted, png(area.convert("RGB"))], None, ratio
        )

    def _parse_ratio(self, shape: str) -> float:
        found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*[:x/]\s*(\d+(?:\.\d+)?)\s*", shape)
        width, height = map(float, found.groups()) if found else (0, 0)
        if not 0 < max(width, height) <= self.max_ratio * min(width, height):
            raise ConfigurationError(
                f"For {self.id}, aspect_ratio is like '16:9' and lies between 1:{self.max_ratio} "
                f"and {self.max_ratio}:1; {shape[:40]!r} does not."
            )
        return width / height

    async def _collect(self, response: ImageResponse, usage: Usage) -> Generated:
        """Whatever arrived whole is kept, since all of it was paid for."""
        images, notes = [], [response.text]
        for result in response.results:
            try:
                images.append(await self._read_result(result))
            except (MediaError, ValueError) as error:
                notes.append(f"An image was made, but could not be read: {error}")
        text = " ".join(filter(None, notes))
        if not images:
            failure = ProviderError(f"{self.id} gave no image. {text[:1000]}".strip())
            failure.usage = usage
            raise failure
        return Generated(images, usage, text)

    async def _read_result(self, result: bytes | str) -> Attachment:
        if isinstance(result, str) and result.startswith(("http://", "https://", "data:")):
            result = await self._download(result)
        return await asyncio.to_thread(
            lambda: _inspect_image(net.from_base64(result) if isinstance(result, str) else result)
        )

    async def _download(self, url: str) -> bytes:
        # Unlike the generation, the copy costs nothing to repeat.
        async for attempt in net.retrying(self.service.max_retries, on=MediaError):
            with attempt:
                async with net.download(
                    url,
                    limits=Limits(),
                    allow_private=self._allow_private,
                    http_client=self._http_client,
                ) as copy:
                    data = await asyncio.to_thread(copy.file.read)
        return data


def fit_inputs(
    images: Sequence[Attachment], area: Image.Image | None, limits: InputLimits
) -> tuple[list[Attachment], Image.Image | None]:
    """The pictures, and the area to change (white on black) at the size of the first of them."""
    share = min(limits.max_bytes, limits.max_total_bytes // max(len(images), 1))
    fitted = [_shrink(image.data, replace(limits, max_bytes=share)) for image in images]
    if area:
        area = _add_margins(_stretch_mask(area, _size(fitted[0])), limits, "black")
    return [_pad(image, limits) for image in fitted], area


def png(picture: Image.Image) -> Attachment:
    return Attachment(media.encode_image(picture), _PNG, None, *picture.size)


def _inspect_image(data: bytes) -> Attachment:
    """An image with its true type and upright size."""
    found = media.inspect(BytesIO(data))
    if found.kind != "image":
        raise MediaError(f"An image is needed, but the file is {found.mime_type}.")
    return Attachment(data, found.mime_type, None, found.width, found.height)


def _shrink(data: bytes, limits: InputLimits) -> Attachment:
    original = _inspect_image(data)
    size = scaled(_size(original), limits.max_side / max(_size(original)))
    # Results are edited again and again, and JPEG would lose a little each time.
    if original.mime_type not in (_JPEG, "image/heic"):
        exact = _as_png(data, size, limits.transparency)
        if net.base64_length(len(exact.data)) <= limits.max_bytes:
            return exact
    cuts = [media.Cut(None, size)]
    return media.render_image(data, cuts, types=[_JPEG], max_bytes=limits.max_bytes)[0]


def _as_png(data: bytes, size: Size, transparency: bool) -> Attachment:
    if transparency:
        return png(media.open_image(data).resize(size, reducing_gap=3))
    return media.render_image(data, [media.Cut(None, size)], types=[_PNG], max_bytes=2**40)[0]


def _pad(image: Attachment, limits: InputLimits) -> Attachment:
    if min(_size(image)) >= _shortest_allowed_side(_size(image), limits):
        return image
    padded = png(_add_margins(media.open_image(image.data), limits, "white"))
    fits = net.base64_length(len(padded.data)) <= limits.max_bytes
    return padded if fits else _shrink(padded.data, limits)


def _add_margins(picture: Image.Image, limits: InputLimits, colour: str) -> Image.Image:
    across, down = (
        max(0, _shortest_allowed_side(picture.size, limits) - side) for side in picture.size
    )
    margins = (across // 2, down // 2, across - across // 2, down - down // 2)
    return ImageOps.expand(picture, margins, colour)


def _shortest_allowed_side(size: Size, limits: InputLimits) -> int:
    return max(limits.min_side, ceil(max(size) / limits.max_ratio))


def _size(image: Attachment) -> Size:
    return image.width or 1, image.height or 1


def changed_area(data: bytes, marks: str | None = None) -> Image.Image:
    """The area that a mask says to change, as white on black.

    People and tools mark that area in different ways, and `marks` says which: white, black,
    transparent or painted. With `None` it is worked out from the mask. `"plain"` means transparent
    if any of the mask is, and otherwise white.
    """
    mask = media.open_image(data)
    alpha = _alpha(mask)
    marks = marks or _guess_marks(mask, alpha)
    if marks == "plain":
        marks = "transparent" if alpha else "white"
    if marks in ("transparent", "painted"):
        area = _threshold(alpha or Image.new("L", mask.size, 255))
    else:
        levels = reduce(ImageChops.lighter, mask.split()[:3])  # red on black is as good as white
        if alpha:
            unmarked = Image.new("L", mask.size, 0 if marks == "white" else 255)
            levels = Image.composite(levels, unmarked, alpha)
        _refuse_photograph(levels)
        area = _threshold(levels)
    if marks in ("transparent", "black"):
        area = ImageChops.invert(area)
    if area.getbbox() is None:
        raise MediaError(f"The mask marks nothing: no part of it is {marks}.")
    return area


def _stretch_mask(area: Image.Image, size: Size) -> Image.Image:
    """The area at the image's size. Segmenting tools give masks a size of their own, often square."""
    shapes = area.width / area.height, size[0] / size[1]
    if max(shapes) > 1.1 and min(shapes) < 1 / 1.1:
        raise MediaError(
            "Of the mask and the image, one is wide and the other tall. Make the mask from the "
            "upright image, with its EXIF rotation applied."
        )
    return _threshold(area.resize(size, Image.Resampling.BILINEAR))


def with_hole(area: Image.Image) -> Image.Image:
    """The area as OpenAI takes a mask: black, and transparent where the change goes."""
    mask = Image.new("RGBA", area.size)
    mask.putalpha(ImageChops.invert(area))
    return mask


def _alpha(mask: Image.Image) -> Image.Image | None:
    """The alpha channel, unless it is all opaque, as canvases and screenshots often save it."""
    alpha = mask.getchannel("A") if mask.mode == "RGBA" else None
    return alpha if alpha and _extremes(alpha)[0] < 250 else None


def _guess_marks(mask: Image.Image, alpha: Image.Image | None) -> str:
    if alpha is None:
        return "white"
    solid = _threshold(alpha).resize(_THUMBNAIL, Image.Resampling.NEAREST)
    inner = solid.crop((1, 1, _THUMBNAIL[0] - 1, _THUMBNAIL[1] - 1))
    solid_edge = solid.histogram()[255] - inner.histogram()[255]
    if solid_edge > sum(_THUMBNAIL) or solid.getbbox() is None:
        return "transparent"  # a hole in something that reaches the edges
    colours = ImageStat.Stat(
        mask.resize(_THUMBNAIL, Image.Resampling.NEAREST).convert("RGB"), solid
    )
    if max(colours.stddev) > 8:
        return "transparent"  # the picture itself, cut out
    if max(colours.mean) - min(colours.mean) > 48:
        return "painted"  # a coloured brush on an empty layer
    raise MediaError(
        "The mask is a plain shape on a transparent ground, and either could be the area to "
        "change. Give mask_marks: 'painted' for the shape, or 'transparent' for the ground."
    )


def _threshold(levels: Image.Image) -> Image.Image:
    """Split midway between the extremes, which suits labels of 0 and 1 and faint brushes too."""
    low, high = _extremes(levels)
    middle = (low + high) / 2 if high > low else 127
    return levels.point(lambda level: 255 * (level > middle))


def _refuse_photograph(levels: Image.Image) -> None:
    low, high = _extremes(levels)
    margin = (high - low) // 5 + 1
    if sum(levels.histogram()[low + margin : high - margin + 1]) > levels.width * levels.height / 2:
        raise MediaError(
            "The mask looks like an ordinary picture. A mask is white on black, or transparent, "
            "where the change goes."
        )


def _extremes(band: Image.Image) -> tuple[int, int]:
    return cast(tuple[int, int], band.getextrema())
