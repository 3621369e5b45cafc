"""Jimeng 4 on Volcengine: a signed request starts a task, and others ask after it."""

import asyncio
import os
from datetime import UTC, datetime
from typing import Any, Unpack

from multimodal_kit.adapters.images.generator import (
    Answer,
    GeneratorOptions,
    HostedImageGenerator,
    Job,
)
from multimodal_kit.adapters.images.inputs import InputLimits
from multimodal_kit.adapters.images.volcengine import Signer
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import ConfigurationError, ContentFilterError, ProviderError
from multimodal_kit.net import Base64, Call, Response
from multimodal_kit.net.body import json_body
from multimodal_kit.usage import Usage

_SUCCESS = 10000
_MODERATED = "Risk Not Pass"  # the words of the codes 50411 to 50413, 50511 and 50512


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
        self._signer, self._poll_interval = Signer(access_key, secret_key), poll_interval

    async def run(self, job: Job) -> Answer:
        task = None
        try:
            started = await self.service.send(await asyncio.to_thread(self._submission, job))
            with started.reading() as data:
                task = self._checked(data)["task_id"]
            return await self._result(task)
        except ProviderError as error:
            if _MODERATED in str(error):
                raise ContentFilterError(str(error), status=400) from None
            if task:  # it may yet finish, and calling again would start another
                error.retryable, error.usage = False, self.unfinished_usage()
            raise

    def _submission(self, job: Job) -> Call:
        body: dict[str, Any] = {"prompt": job.prompt, "force_single": True, **self.options}
        if job.ratio:
            body["width"], body["height"] = job.size(body.pop("size", 2048**2))
        if job.images:
            body["binary_data_base64"] = [Base64(image.data) for image in job.images]
        return self._call("CVSync2AsyncSubmitTask", body, paid=True)

    async def _result(self, task: str) -> Answer:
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
        return Answer(results, Usage(input_tokens=0, output_tokens=0))

    def _call(self, action: str, body: dict[str, Any], *, paid: bool) -> Call:
        url = f"{self.endpoint.base_url.rstrip('/')}/?Action={action}&Version=2022-08-31"
        content = b"".join(json_body({"req_key": self.model, **body}).pieces())
        return self._sign(Call(url, content=content, paid=paid))

    def _sign(self, call: Call) -> Call:
        call.headers = self._signer.headers(call.path, call.content or b"", datetime.now(UTC))
        return call

    def _checked(self, data: Any) -> Any:
        if data["code"] != _SUCCESS:
            raise self.service.failure(data, 429 if data["code"] in (50429, 50430) else 400)
        return data["data"]
