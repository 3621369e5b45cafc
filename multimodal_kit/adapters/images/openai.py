"""OpenAI's Images API."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from multimodal_kit.adapters.images.base import (
    HostedImageGenerator,
    ImageRequest,
    ImageResponse,
    InputLimits,
)
from multimodal_kit.messages import Attachment
from multimodal_kit.net import Call
from multimodal_kit.usage import Usage

_SHORT_SIDE = 1024


class OpenAIImages(HostedImageGenerator):
    """A gpt-image model, or any server of the same API."""

    default_provider = "openai"
    input_limits = InputLimits(max_images=16, max_side=3840, transparency=True)
    takes_mask = True
    max_ratio = 3

    async def run(self, request: ImageRequest) -> ImageResponse:
        fields = {"model": self.model, "prompt": request.prompt, **self.options}
        if request.ratio:
            pixels = round(_SHORT_SIDE**2 * max(request.ratio, 1 / request.ratio))
            fields["size"] = "{}x{}".format(*request.size(pixels))
        with (await self.service.send(self._call(request, fields))).reading() as data:
            if data.get("error"):
                raise self.service.failure(data, 400)
            results = [item.get("b64_json") or item["url"] for item in data["data"]]
            return ImageResponse(results, _usage(data.get("usage") or {}))

    def _call(self, request: ImageRequest, fields: dict[str, Any]) -> Call:
        if not request.images:
            return Call("images/generations", json=fields, paid=True)
        if self.preset.name == "openai":
            fields.setdefault("store", False)  # some edits are otherwise kept for 30 days
        field = "image[]" if len(request.images) > 1 else "image"
        files = [(field, _with_filename(image)) for image in request.images]
        if request.mask:
            files.append(("mask", _with_filename(request.mask)))
        return Call("images/edits", form=fields, files=files, paid=True)


def _with_filename(image: Attachment) -> Attachment:
    return replace(image, filename=image.mime_type.replace("/", "."))


def _usage(reported: Mapping[str, Any]) -> Usage:
    sent, made = (reported.get(f"{side}_tokens_details") or {} for side in ("input", "output"))
    return Usage(
        input_tokens=reported.get("input_tokens"),
        output_tokens=reported.get("output_tokens"),
        input_image_tokens=sent.get("image_tokens", 0),
        output_image_tokens=made.get("image_tokens", reported.get("output_tokens") or 0),
    )
