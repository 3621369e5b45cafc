"""What the hosted image generators share: their inputs, their results and what a failure cost."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any, ClassVar, Unpack

from multimodal_kit import net
from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions
from multimodal_kit.adapters.images.inputs import InputLimits, fit_inputs, measured, png
from multimodal_kit.errors import (
    ConfigurationError,
    MediaError,
    ProviderConnectionError,
    ProviderError,
)
from multimodal_kit.limits import Limits
from multimodal_kit.messages import Attachment, Generated, Size
from multimodal_kit.protocols import with_price
from multimodal_kit.usage import Usage

_MASK_IN_WORDS = (
    "\n\nThe last image is a mask for the first. Change the first image only where the mask is "
    "white, and keep the rest exactly as it is. Do not draw the mask."
)


class GeneratorOptions(HostedOptions, total=False):
    options: Mapping[str, Any] | None
    """Fields of the service's own for every request, such as `{"quality": "low"}`."""
    allow_private: bool
    """Copy results from private addresses too, as a server on your own network needs."""


@dataclass(frozen=True)
class Job:
    prompt: str
    images: Sequence[Attachment]
    mask: Attachment | None
    ratio: float | None
    """Width over height."""

    def size(self, pixels: int) -> Size:
        """About this many pixels in the job's ratio, with sides in multiples of 16."""
        height = sqrt(pixels / (self.ratio or 1))
        return round(height * (self.ratio or 1) / 16) * 16, round(height / 16) * 16


@dataclass(frozen=True)
class Answer:
    results: Sequence[bytes | str]
    """Each image's bytes, base64 or URL."""
    usage: Usage
    text: str = ""


class HostedImageGenerator(HostedAdapter, ABC):
    input_limits: InputLimits
    takes_mask: ClassVar[bool] = False
    """If not, a mask goes as one more picture, and the prompt explains it."""
    bills_tokens: ClassVar[bool] = True
    max_ratio: ClassVar[int] = 16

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
    async def run(self, job: Job) -> Answer:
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
        job = await asyncio.to_thread(self._job, prompt, images, mask, aspect_ratio)
        try:
            answer = await self.run(job)
        except ProviderError as error:
            unanswered = isinstance(error, ProviderConnectionError) and not error.retryable
            if error.usage is None and (unanswered or error.status in (200, 504, 524)):
                error.usage = self.unfinished_usage()
            raise
        counts = {"input_images": len(job.images), "output_images": len(answer.results)}
        usage = await self.priced(answer.usage.model_copy(update=counts))
        return await self._collect(answer, usage)

    def unfinished_usage(self) -> Usage:
        """What to count for a call that may have run, but whose answer never came."""
        if self.bills_tokens:
            return Usage(estimated_calls=1)
        usage = Usage(input_tokens=0, output_tokens=0, output_images=1, estimated_calls=1)
        return with_price(self, usage)

    def _job(
        self, prompt: str, images: Sequence[Attachment], mask: Attachment | None, shape: str | None
    ) -> Job:
        from multimodal_kit.adapters.images import masks

        most = self.input_limits.max_images - bool(mask and not self.takes_mask)
        if not prompt.strip():
            raise ConfigurationError("The prompt is empty. Say what to draw or change.")
        if len(images) > most:
            raise ConfigurationError(f"{self.id} takes {most} images at most, not {len(images)}.")
        if mask and not images:
            raise ConfigurationError("A mask needs an image to edit.")
        ratio = self._ratio(shape) if shape else None
        area = masks.changed_area(mask.data, "plain") if mask else None
        fitted, area = fit_inputs(images, area, self.input_limits)
        if area is None:
            return Job(prompt, fitted, None, ratio)
        if self.takes_mask:
            return Job(prompt, fitted, png(masks.with_hole(area)), ratio)
        return Job(prompt + _MASK_IN_WORDS, [*fitted, png(area.convert("RGB"))], None, ratio)

    def _ratio(self, shape: str) -> float:
        found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*[:x/]\s*(\d+(?:\.\d+)?)\s*", shape)
        width, height = map(float, found.groups()) if found else (0, 0)
        if not 0 < max(width, height) <= self.max_ratio * min(width, height):
            raise ConfigurationError(
                f"For {self.id}, aspect_ratio is like '16:9' and lies between 1:{self.max_ratio} "
                f"and {self.max_ratio}:1; {shape[:40]!r} does not."
            )
        return width / height

    async def _collect(self, answer: Answer, usage: Usage) -> Generated:
        """Whatever arrived whole is kept, since all of it was paid for."""
        images, notes = [], [answer.text]
        for result in answer.results:
            try:
                images.append(await self._image(result))
            except (MediaError, ValueError) as error:
                notes.append(f"An image was made, but could not be read: {error}")
        text = " ".join(filter(None, notes))
        if not images:
            failure = ProviderError(f"{self.id} gave no image. {text[:1000]}".strip())
            failure.usage = usage
            raise failure
        return Generated(images, usage, text)

    async def _image(self, result: bytes | str) -> Attachment:
        if isinstance(result, str) and result.startswith(("http://", "https://", "data:")):
            result = await self._download(result)
        return await asyncio.to_thread(
            lambda: measured(net.from_base64(result) if isinstance(result, str) else result)
        )

    async def _download(self, url: str, attempt: int = 0) -> bytes:
        fetch = net.download(
            url, limits=Limits(), allow_private=self._allow_private, http_client=self._http_client
        )
        try:
            async with fetch as got:
                return await asyncio.to_thread(got.file.read)
        except MediaError:  # unlike the generation, the copy costs nothing to repeat
            if attempt >= self.service.max_retries:
                raise
        await asyncio.sleep(0.25 * 2**attempt)
        return await self._download(url, attempt + 1)
