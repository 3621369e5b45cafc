"""Gemini's image models, which answer generateContent."""

from math import isclose
from typing import Any

from multimodal_kit.adapters.gemini import GeminiDecoder, GeminiService, inline_part, model_path
from multimodal_kit.adapters.images.base import (
    HostedImageGenerator,
    ImageRequest,
    ImageResponse,
    InputLimits,
)
from multimodal_kit.errors import ConfigurationError, ContentFilterError, ProviderError
from multimodal_kit.messages import GenerateRequest
from multimodal_kit.net import Call

_WIDE = ((1, 1), (5, 4), (4, 3), (3, 2), (16, 9), (4, 1), (8, 1))
_RATIOS = {f"{w}:{h}": w / h for pair in _WIDE for w, h in (pair, pair[::-1])} | {"21:9": 21 / 9}


class GeminiImages(GeminiService, HostedImageGenerator):
    """A model such as gemini-3.1-flash-image. `options` are fields of `imageConfig`."""

    input_limits = InputLimits(max_images=14, max_bytes=9_000_000, max_total_bytes=19_000_000)

    async def run(self, request: ImageRequest) -> ImageResponse:
        path = model_path(self.model, "generateContent")
        response = await self.service.send(Call(path, json=self._body(request), paid=True))
        decoder = GeminiDecoder(self.service)
        try:
            await decoder.read(response)
            (message, media, reason), usage = await decoder.finish(GenerateRequest([]), self.id)
            if reason == "refusal" and not media:
                raise ContentFilterError(f"{self.id} declined to make the image. {message.text}")
        except ProviderError as error:
            error.retryable = False
            if decoder.reported:
                error.usage = await self.priced(decoder.usage())
            raise
        return ImageResponse([image.data for image in media.values()], usage, message.text)

    def _body(self, request: ImageRequest) -> dict[str, Any]:
        parts = [*map(inline_part, request.images), {"text": request.prompt}]
        config: dict[str, Any] = {"responseModalities": ["TEXT", "IMAGE"]}
        if shape := self.options | (
            {"aspectRatio": _ratio_name(request.ratio)} if request.ratio else {}
        ):
            config["imageConfig"] = shape
        contents = [{"role": "user", "parts": parts}]
        return {"contents": contents, "generationConfig": config, **self.preset.body}


def _ratio_name(ratio: float) -> str:
    for name, known in _RATIOS.items():
        if isclose(ratio, known, rel_tol=0.025):
            return name
    raise ConfigurationError(f"For Gemini, aspect_ratio is one of {', '.join(_RATIOS)}.")
