"""The Read model of Azure Document Intelligence.

A reading is a job: one call submits the file, others poll for the result, and a last deletes it.
"""

import asyncio
import logging
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Unpack
from urllib.parse import quote, urlsplit

from multimodal_kit import media
from multimodal_kit._tasks import uninterrupted
from multimodal_kit.adapters.images.base import InputLimits
from multimodal_kit.adapters.ocr.base import (
    HostedReader,
    Json,
    ReaderOptions,
    bounding_box,
    mean,
    reading_of,
)
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import ConfigurationError, MediaError, MissingExtraError, ProviderError
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.net import Base64, Call

_MODEL = "documentintelligence/documentModels/prebuilt-read"
_DELETE_TIMEOUT = 10
_FREE_PAGES = 2  # of a PDF, the free tier reads no more
_log = logging.getLogger("multimodal_kit")


class AzureRead(HostedReader):
    """Reads an image or a PDF, and then deletes the result, which Azure would keep for a day."""

    input_limits = InputLimits(max_side=10_000, min_side=50)
    max_file_bytes = 500_000_000

    def __init__(
        self, endpoint: str | None = None, *, api_version: str, **settings: Unpack[ReaderOptions]
    ) -> None:
        usual = os.environ.get("DOCUMENTINTELLIGENCE_ENDPOINT")
        if not (address := endpoint or settings.get("base_url") or usual):
            raise ConfigurationError(
                "AzureRead needs your resource's endpoint. Pass it, or set "
                "DOCUMENTINTELLIGENCE_ENDPOINT."
            )
        # The key in the environment belongs to the resource that the environment names.
        at_home = not usual or usual.rstrip("/") == address.rstrip("/")
        on_azure = usual or (urlsplit(address).hostname or "").endswith(".azure.com")
        variables = ("DOCUMENTINTELLIGENCE_API_KEY",) if at_home and on_azure else ()
        preset = Preset("azure", address, variables, key_header="ocp-apim-subscription-key")
        settings["base_url"] = address
        super().__init__(f"read/{api_version}", preset, **settings)
        self._query = f"?api-version={quote(api_version, safe='')}"

    async def read(self, image: Attachment) -> Reading:
        path = await self._submit(await self.fitted(image))
        try:
            response = await self.wait_for(
                path, lambda job: job["status"] not in ("notStarted", "running")
            )
        finally:
            await uninterrupted(self._delete(path))
        return await self.interpret(response, partial(self._reading, image))

    def _reading(self, file: Attachment, job: Json) -> Reading:
        if job["status"] != "succeeded":
            error = job.get("error") or {"message": f"The job's status is {job['status']}."}
            raise self.service.failure(error, 400)
        result = job["analyzeResult"]
        pages = result.get("pages", ())
        doubts = [f"{self.id} warned: {each['message']}" for each in result.get("warnings", ())]
        if len(pages) == _FREE_PAGES and file.mime_type == media.PDF:
            with suppress(MediaError, MissingExtraError):  # its pages cannot be counted
                if (total := media.inspect(BytesIO(file.data)).pages or 0) > _FREE_PAGES:
                    doubts.append(f"{self.id} read only {_FREE_PAGES} of {total} pages.")
        return reading_of(
            [line for page in pages for line in _lines(page)],
            text=result.get("content", ""),
            doubts=doubts,
            usage=self.usage_for(len(pages), images=len(pages)),
        )

    async def _submit(self, file: Attachment) -> str:
        """The result's path. Only its id is taken from the answer, so credentials stay at home."""
        body = {"base64Source": Base64(file.data)}
        started = await self.send(Call(f"{_MODEL}:analyze{self._query}", json=body, paid=True))
        result = started.headers.get("operation-location", "").partition("?")[0].rpartition("/")[2]
        if not result:
            raise ProviderError(f"{self.id} named no job. Check the endpoint and the api_version.")
        return f"{_MODEL}/analyzeResults/{quote(result, safe='')}{self._query}"

    async def _delete(self, path: str) -> None:
        try:
            async with asyncio.timeout(_DELETE_TIMEOUT):
                await self.send(Call(path, "DELETE"))
        except (ProviderError, TimeoutError) as error:
            _log.warning("Azure keeps %s for a day, as deleting it failed: %r", path, error)


def _lines(page: Json) -> Iterator[Finding]:
    """Only words have a confidence, and a line's words are those within its spans."""
    words = sorted(page.get("words", ()), key=lambda word: word["span"]["offset"])
    offsets = [word["span"]["offset"] for word in words]
    for line in page.get("lines", ()):
        inside = [
            words[index]
            for span in line.get("spans", ())
            for index in range(
                bisect_left(offsets, span["offset"]),
                bisect_left(offsets, span["offset"] + span["length"]),
            )
        ]
        polygon = line.get("polygon", ())
        corners = list(zip(polygon[::2], polygon[1::2], strict=True))
        yield Finding(
            text=line["content"],
            confidence=mean(word.get("confidence") for word in inside),
            box=bounding_box(corners, page.get("width", 0), page.get("height", 0)),
            page=page["pageNumber"],
        )
