"""ByteDance's two image services on Volcengine: Seedream and Jimeng.

Seedream is on Ark, takes an API key and answers in one call. Jimeng is on the older visual API:
each request is signed with a key pair, one starts a task, and others ask after it.
"""

import asyncio
import hmac
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from math import prod
from typing import Any, Unpack
from urllib.parse import urlsplit

from multimodal_kit.adapters.images.base import (
    GeneratorOptions,
    HostedImageGenerator,
    ImageRequest,
    ImageResponse,
    InputLimits,
)
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import ConfigurationError, ContentFilterError, ProviderError
from multimodal_kit.messages import Size
from multimodal_kit.net import Base64, Call, Response
from multimodal_kit.net._base64 import json_body
from multimodal_kit.usage import Usage

_SUCCESS = 10000
_HTTP_STATUS = {50429: 429, 50430: 429, 50500: 500, 50501: 500}  # of Jimeng's codes; the rest, 400
_MODERATED = "Risk Not Pass"  # the words of the codes 50411 to 50413, 50511 and 50512
_LEAST_PIXELS, _MOST_PIXELS = 1024**2, 4096**2  # of Jimeng's results


class Seedream(HostedImageGenerator):
    """A model such as doubao-seedream-4-5-251128. It bills by the image."""

    default_provider = "ark"
    input_limits = InputLimits(
        max_images=14, max_side=4096, min_side=15, max_ratio=16, max_bytes=10_000_000
    )
    bills_tokens = False

    async def run(self, request: ImageRequest) -> ImageResponse:
        call = Call("images/generations", json=self._body(request), paid=True)
        with (await self.service.send(call)).reading() as data:
            items = data.get("data") or ()
            results = [
                found for item in items if (found := item.get("b64_json") or item.get("url"))
            ]
            # Of several images, one can fail alone.
            failures = [self.service.failure(x, 400) for x in (data, *items) if x.get("error")]
        if failures and not results:
            raise failures[0]
        return ImageResponse(
            results, Usage(input_tokens=0, output_tokens=0), " ".join(map(str, failures))
        )

    def _body(self, request: ImageRequest) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "prompt": request.prompt}
        body |= {"size": "2K", "response_format": "b64_json", "watermark": False, **self.options}
        if request.ratio:
            body["size"] = "{}x{}".format(
                *request.size(4000**2 if body["size"] == "4K" else 2048**2)
            )
        if images := [Base64(image.data, image.mime_type) for image in request.images]:
            body["image"] = images if len(images) > 1 else images[0]
        return body


class Jimeng(HostedImageGenerator):
    """`model` is the service's `req_key`. It bills by the image, and is asked for one at a time."""

    default_provider = Preset("jimeng", "https://visual.volcengineapi.com", needs_key=False)
    input_limits = InputLimits(max_images=10, max_side=4096, max_ratio=3, max_bytes=15_000_000)
    bills_tokens = False
    max_ratio = 3

    def __init__(
        self,
        model: str = "jimeng_t2i_v40",
        *,
        access_key: str | None = None,
        secret_key: str | None = None,
        poll_interval: float = 2,
        **settings: Unpack[GeneratorOptions],
    ) -> None:
        super().__init__(model, **settings)
        variables = os.environ if self.endpoint.official else dict[str, str]()
        access_key = (access_key or variables.get("VOLC_ACCESSKEY", "")).strip()
        secret_key = (secret_key or variables.get("VOLC_SECRETKEY", "")).strip()
        if not (access_key.isascii() and access_key.isprintable() and access_key and secret_key):
            raise ConfigurationError(
                "Jimeng needs a key pair. Pass access_key and secret_key, or set VOLC_ACCESSKEY "
                "and VOLC_SECRETKEY."
            )
        self._signer, self._poll_interval = VolcengineSigner(access_key, secret_key), poll_interval

    async def run(self, request: ImageRequest) -> ImageResponse:
        task = None
        try:
            started = await self.service.send(await asyncio.to_thread(self._submission, request))
            with started.reading() as data:
                task = self._checked(data)["task_id"]
            return await self._result(task)
        except ProviderError as error:
            if _MODERATED in str(error):
                raise ContentFilterError(str(error), status=400) from None
            if task:  # it may yet finish, and calling again would start another
                error.retryable, error.usage = False, self.unfinished_usage()
            raise

    def _submission(self, request: ImageRequest) -> Call:
        body: dict[str, Any] = {"prompt": request.prompt, "force_single": True, **self.options}
        if request.ratio:
            body["width"], body["height"] = _jimeng_size(request, body.pop("size", 2048**2))
        if request.images:
            body["binary_data_base64"] = [Base64(image.data) for image in request.images]
        return self._call("CVSync2AsyncSubmitTask", body, paid=True)

    async def _result(self, task: str) -> ImageResponse:
        call = self._call("CVSync2AsyncGetResult", {"task_id": task}, paid=False)
        found: dict[str, Any] = {}

        def done(response: Response) -> bool:
            self._sign(call)  # a signature does not last as long as a task can
            with response.reading() as data:
                found.update(self._checked(data))
                return found["status"] not in ("in_queue", "generating")

        await self.service.poll(call, done, interval=self._poll_interval)
        if found["status"] != "done":
            raise ProviderError(f"{self.id} lost the task {task} ({found['status']}).")
        results = found.get("binary_data_base64") or found.get("image_urls") or ()
        return ImageResponse(results, Usage(input_tokens=0, output_tokens=0))

    def _call(self, action: str, body: dict[str, Any], *, paid: bool) -> Call:
        url = f"{self.endpoint.base_url.rstrip('/')}/?Action={action}&Version=2022-08-31"
        content = b"".join(json_body({"req_key": self.model, **body}).pieces())
        return self._sign(Call(url, content=content, paid=paid))

    def _sign(self, call: Call) -> Call:
        call.headers = self._signer.headers(call.path, call.content or b"", datetime.now(UTC))
        return call

    def _checked(self, data: Any) -> Any:
        """The reply's `data`. The service, and the gateway before it, can fail under a 200."""
        if "ResponseMetadata" in data and "code" not in data:
            raise self.service.failure(data, 400)
        if data["code"] != _SUCCESS:
            raise self.service.failure(data, _HTTP_STATUS.get(data["code"], 400))
        return data["data"]


def _jimeng_size(request: ImageRequest, pixels: int) -> Size:
    """Rounding the sides must not take their product outside the range that Jimeng accepts."""
    pixels = min(max(pixels, _LEAST_PIXELS), _MOST_PIXELS)
    while prod(request.size(pixels)) < _LEAST_PIXELS:
        pixels += pixels // 100
    while prod(request.size(pixels)) > _MOST_PIXELS:
        pixels -= pixels // 100
    return request.size(pixels)


@dataclass(frozen=True, repr=False)
class VolcengineSigner:
    """Signs requests to the visual API, in Volcengine's variant of AWS Signature Version 4."""

    access_key: str
    secret_key: str

    def headers(self, url: str, body: bytes, now: datetime) -> dict[str, str]:
        """For a POST of JSON. The query must be sorted and escaped already; `now` is in UTC."""
        address, moment = urlsplit(url), now.strftime("%Y%m%dT%H%M%SZ")
        digest = sha256(body).hexdigest()
        signed = {
            "content-type": "application/json",
            "host": address.netloc.removesuffix(":443").removesuffix(":80"),
            "x-content-sha256": digest,
            "x-date": moment,
        }
        names, lines = ";".join(signed), "".join(f"{n}:{value}\n" for n, value in signed.items())
        canonical = "\n".join(("POST", address.path or "/", address.query, lines, names, digest))
        scope = f"{moment[:8]}/cn-north-1/cv/request"
        claim = "\n".join(("HMAC-SHA256", moment, scope, sha256(canonical.encode()).hexdigest()))
        key = self.secret_key.encode()
        for link in (*scope.split("/"), claim):
            key = hmac.digest(key, link.encode(), "sha256")
        proof = (
            f"Credential={self.access_key}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
        )
        return {**signed, "authorization": f"HMAC-SHA256 {proof}"}
