"""Google Document AI."""

import re
from typing import Unpack

from multimodal_kit.adapters.images.inputs import InputLimits
from multimodal_kit.adapters.ocr import google
from multimodal_kit.adapters.ocr.lines import bounds, reading_of
from multimodal_kit.adapters.ocr.reader import HostedReader, Json, ReaderOptions
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.net import Base64, Call

_PROCESSOR = re.compile(
    r"projects/[\w.:-]+/locations/([a-z0-9-]+)/processors/([\w-]+(?:/processorVersions/[\w.-]+)?)"
)
_FIELDS = "text,error,pages.pageNumber,pages.lines,pages.detectedLanguages"


class DocumentAI(HostedReader):
    """Reads an image, or a PDF of up to 30 pages, with one of your OCR processors."""

    input_limits = InputLimits(max_side=6300)  # 40 megapixels
    max_file_bytes = 40_000_000

    def __init__(self, processor: str, **settings: Unpack[ReaderOptions]) -> None:
        if not (parts := _PROCESSOR.fullmatch(processor)):
            raise ConfigurationError(
                "Give the processor's full name: projects/PROJECT/locations/us/processors/ID."
            )
        super().__init__(
            f"document-ai/{parts[2]}", google.preset(f"{parts[1]}-documentai"), **settings
        )
        self._path = f"{processor}:process"

    async def read(self, image: Attachment) -> Reading:
        file = await self.fitted(image)
        body = {
            "rawDocument": {"content": Base64(file.data), "mimeType": file.mime_type},
            "imagelessMode": True,
            "fieldMask": _FIELDS,
        }
        return await self.interpret(await self.send(Call(self._path, json=body)), self._reading)

    def _reading(self, data: Json) -> Reading:
        document = google.checked(data["document"], self.service)
        text, pages = document.get("text", ""), document.get("pages", ())
        lines = [
            _line(line["layout"], text, page.get("pageNumber"))
            for page in pages
            for line in page.get("lines", ())
        ]
        usage = self.used(len(pages), images=len(pages))
        return reading_of(lines, text=text.strip(), language=google.language(pages), usage=usage)


def _line(layout: Json, text: str, page: int | None) -> Finding:
    spans = layout.get("textAnchor", {}).get("textSegments", ())
    pieces = (text[int(span.get("startIndex", 0)) : int(span.get("endIndex", 0))] for span in spans)
    return Finding(
        text="".join(pieces).strip(),
        confidence=layout.get("confidence"),
        box=bounds(google.corners(layout.get("boundingPoly", {}).get("normalizedVertices", ()))),
        page=page,
    )
