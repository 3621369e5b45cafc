"""Seedream on Volcengine Ark and BytePlus ModelArk."""

from typing import Any

from multimodal_kit.adapters.images.generator import Answer, HostedImageGenerator, Job
from multimodal_kit.adapters.images.inputs import InputLimits
from multimodal_kit.net import Base64, Call
from multimodal_kit.usage import Usage


class Seedream(HostedImageGenerator):
    """A model such as doubao-seedream-4-5-251128. It bills by the image."""

    default_provider = "ark"
    input_limits = InputLimits(
        max_images=14, max_side=4096, min_side=15, max_ratio=16, max_bytes=10_000_000
    )
    bills_tokens = False

    async def run(self, job: Job) -> Answer:
        call = Call("images/generations", json=self._body(job), paid=True)
        with (await self.service.send(call)).reading() as data:
            items = data.get("data") or ()
            results = [
                found for item in items if (found := item.get("b64_json") or item.get("url"))
            ]
            # Of several images, one can fail alone.
            failures = [self.service.failure(x, 400) for x in (data, *items) if x.get("error")]
        if failures and not results:
            raise failures[0]
        return Answer(results, Usage(input_tokens=0, output_tokens=0), " ".join(map(str, failures)))

    def _body(self, job: Job) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "prompt": job.prompt}
        body |= {"size": "2K", "response_format": "b64_json", "watermark": False, **self.options}
        if job.ratio:
            body["size"] = "{}x{}".format(*job.size(4000**2 if body["size"] == "4K" else 2048**2))
        if images := [Base64(image.data, image.mime_type) for image in job.images]:
            body["image"] = images if len(images) > 1 else images[0]
        return body
