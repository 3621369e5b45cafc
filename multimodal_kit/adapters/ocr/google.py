"""Google Cloud's readers: Cloud Vision, Document AI and Video Intelligence.

Their JSON is made from protocol buffers. It leaves out every zero and empty field, so a corner at
the origin is `{}`, and it writes large integers and durations as strings. A result can hold an
error of its own under a 200, beside whatever part of the work succeeded.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from typing import Any, Unpack
from urllib.parse import quote

from multimodal_kit.adapters.images.base import InputLimits
from multimodal_kit.adapters.ocr.base import (
    HostedReader,
    Json,
    ReaderOptions,
    bounding_box,
    mean,
    name_with_settings,
    reading_of,
)
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.net import Base64, Call, Service
from multimodal_kit.net.failures import HTTP_STATUS_OF_GRPC

_BREAKS = {
    "SPACE": " ",
    "SURE_SPACE": " ",
    "EOL_SURE_SPACE": "\n",
    "LINE_BREAK": "\n",
    "HYPHEN": "-\n",
}
_PROCESSOR = re.compile(
    r"projects/[\w.:-]+/locations/([a-z0-9-]+)/processors/([\w-]+(?:/processorVersions/[\w.-]+)?)"
)
_DOCUMENT_FIELDS = "text,error,pages.pageNumber,pages.lines,pages.detectedLanguages"


class CloudVision(HostedReader):
    """Reads an image's text and, if asked, labels it and rates it with SafeSearch."""

    input_limits = InputLimits(max_side=8000, max_bytes=9_500_000)

    def __init__(
        self,
        *,
        labels: bool = False,
        safe_search: bool = False,
        languages: Sequence[str] = (),
        **settings: Unpack[ReaderOptions],
    ) -> None:
        name = name_with_settings(
            "cloud-vision", "labels" * labels, "safe-search" * safe_search, *languages
        )
        super().__init__(name, _preset("vision", "GOOGLE_API_KEY"), **settings)
        wanted = {"DOCUMENT_TEXT": True, "LABEL": labels, "SAFE_SEARCH": safe_search}
        self._request: dict[str, Any] = {
            "features": [{"type": f"{feature}_DETECTION"} for feature, on in wanted.items() if on],
            "imageContext": {"languageHints": list(languages)},
        }

    async def read(self, image: Attachment) -> Reading:
        request = {"image": {"content": Base64((await self.fitted(image)).data)}, **self._request}
        response = await self.send(Call("images:annotate", json={"requests": [request]}))
        return await self.interpret(response, self._reading)

    def _reading(self, data: Json) -> Reading:
        result = data["responses"][0]
        if "fullTextAnnotation" not in result:  # with the text, an error is about another feature
            _check(result, self.service)
        pages = result.get("fullTextAnnotation", {}).get("pages", ())
        return reading_of(
            [_vision_line(words, page) for page in pages for words in _words_by_line(page)],
            language=_language(page.get("property", {}) for page in pages),
            labels=[
                Finding(text=label["description"], confidence=label.get("score"))
                for label in result.get("labelAnnotations", ())
            ],
            safety=result.get("safeSearchAnnotation", {}),
            doubts=_partial_failures([result], self.service),
            usage=self.usage_for(1, images=1),
        )


def _words_by_line(page: Json) -> Iterator[list[Json]]:
    """The service has no lines, only words whose last symbol says what follows it."""
    for block in page.get("blocks", ()):
        for paragraph in block.get("paragraphs", ()):
            row = []
            for word in paragraph.get("words", ()):
                row.append(word)
                if _word_text(word).endswith("\n"):
                    yield row
                    row = []
            if row:
                yield row


def _word_text(word: Json) -> str:
    pieces = []
    for symbol in word.get("symbols", ()):
        gap = symbol.get("property", {}).get("detectedBreak", {})
        pair = [symbol.get("text", ""), _BREAKS.get(gap.get("type"), "")]
        pieces += pair[::-1] if gap.get("isPrefix") else pair
    return "".join(pieces)


def _vision_line(words: Sequence[Json], page: Json) -> Finding:
    vertices = (v for word in words for v in word.get("boundingBox", {}).get("vertices", ()))
    return Finding(
        text="".join(map(_word_text, words)).strip(),
        confidence=mean(word.get("confidence") for word in words),
        box=bounding_box(_corners(vertices), page.get("width", 0), page.get("height", 0)),
    )


class DocumentAI(HostedReader):
    """Reads an image, or a PDF of up to 30 pages, with one of your OCR processors."""

    input_limits = InputLimits(max_side=6300)  # 40 megapixels
    max_file_bytes = 40_000_000

    def __init__(self, processor: str, **settings: Unpack[ReaderOptions]) -> None:
        if not (parts := _PROCESSOR.fullmatch(processor)):
            raise ConfigurationError(
                "Give the processor's full name: projects/PROJECT/locations/us/processors/ID."
            )
        super().__init__(f"document-ai/{parts[2]}", _preset(f"{parts[1]}-documentai"), **settings)
        self._path = f"{processor}:process"

    async def read(self, image: Attachment) -> Reading:
        file = await self.fitted(image)
        body = {
            "rawDocument": {"content": Base64(file.data), "mimeType": file.mime_type},
            "imagelessMode": True,
            "fieldMask": _DOCUMENT_FIELDS,
        }
        return await self.interpret(await self.send(Call(self._path, json=body)), self._reading)

    def _reading(self, data: Json) -> Reading:
        document = _check(data["document"], self.service)
        text, pages = document.get("text", ""), document.get("pages", ())
        lines = [
            _document_line(line["layout"], text, page.get("pageNumber"))
            for page in pages
            for line in page.get("lines", ())
        ]
        usage = self.usage_for(len(pages), images=len(pages))
        return reading_of(lines, text=text.strip(), language=_language(pages), usage=usage)


def _document_line(layout: Json, text: str, page: int | None) -> Finding:
    spans = layout.get("textAnchor", {}).get("textSegments", ())
    pieces = (text[int(span.get("startIndex", 0)) : int(span.get("endIndex", 0))] for span in spans)
    return Finding(
        text="".join(pieces).strip(),
        confidence=layout.get("confidence"),
        box=bounding_box(_corners(layout.get("boundingPoly", {}).get("normalizedVertices", ()))),
        page=page,
    )


class VideoIntelligence(HostedReader):
    """Finds a video's text, labels and object tracks. Each of the three is billed apart.

    Google shuts this service down on 2027-09-14.
    """

    max_file_bytes = 375_000_000

    def __init__(
        self,
        *,
        text: bool = True,
        labels: bool = True,
        objects: bool = True,
        languages: Sequence[str] = (),
        **settings: Unpack[ReaderOptions],
    ) -> None:
        if not (text or labels or objects):
            raise ConfigurationError("Ask for at least one of text, labels and objects.")
        name = name_with_settings(
            "video-intelligence", "text" * text, "labels" * labels, "objects" * objects, *languages
        )
        super().__init__(name, _preset("videointelligence", "GOOGLE_API_KEY"), **settings)
        wanted = {"TEXT_DETECTION": text, "LABEL_DETECTION": labels, "OBJECT_TRACKING": objects}
        self._request: dict[str, Any] = {
            "features": [feature for feature, on in wanted.items() if on],
            "videoContext": {"textDetectionConfig": {"languageHints": list(languages)}},
        }

    async def analyze(self, video: Attachment) -> Reading:
        body = {"inputContent": Base64(self.within_limit(video).data), **self._request}
        with (await self.send(Call("videos:annotate", json=body, paid=True))).reading() as job:
            path = quote(job["name"])
        try:
            response = await self.wait_for(path, lambda job: bool(job.get("done")))
        except ProviderError as error:  # the job goes on, and is billed
            error.retryable, error.usage = False, self.usage_for(_minutes(video.duration))
            raise
        return await self.interpret(response, lambda job: self._reading(job, video))

    def _reading(self, job: Json, video: Attachment) -> Reading:
        results = _check(job, self.service)["response"]["annotationResults"]
        if results and all(result.get("error") for result in results):
            _check(results[0], self.service)

        def every(field: str) -> list[Json]:
            return [item for result in results for item in result.get(field, ())]

        texts = [found for text in every("textAnnotations") for found in _text_appearances(text)]
        labels = [
            Finding(text=_name(label), confidence=each.get("confidence"), seconds=_span(each))
            for label in every("segmentLabelAnnotations") + every("shotLabelAnnotations")
            for each in label.get("segments", ())
        ]
        duration = video.duration or max((_span(result)[1] for result in results), default=0)
        return reading_of(
            sorted(texts, key=lambda text: (text.seconds or (0,), text.box[1] if text.box else 0)),
            labels=list(dict.fromkeys(labels)),
            tracks=[tuple(_track(thing)) for thing in every("objectAnnotations")],
            doubts=_partial_failures(results, self.service),
            usage=self.usage_for(_minutes(duration)),
        )


def _text_appearances(text: Json) -> Iterator[Finding]:
    for each in text.get("segments", ()):
        first = (each.get("frames") or [{}])[0]
        yield Finding(
            text=text["text"],
            confidence=each.get("confidence"),
            box=bounding_box(_corners(first.get("rotatedBoundingBox", {}).get("vertices", ()))),
            seconds=_span(each),
        )


def _track(thing: Json) -> Iterator[Finding]:
    for frame in thing.get("frames", ()):
        box, at = frame.get("normalizedBoundingBox", {}), _seconds(frame, "timeOffset")
        diagonal = [
            (box.get(x, 0), box.get(y, 0)) for x, y in (("left", "top"), ("right", "bottom"))
        ]
        yield Finding(
            text=_name(thing),
            confidence=thing.get("confidence"),
            box=bounding_box(diagonal),
            seconds=(at, at),
        )


def _name(annotation: Json) -> Any:
    return annotation.get("entity", {}).get("description", "")


def _span(holder: Json) -> tuple[float, float]:
    segment = holder.get("segment", {})
    return _seconds(segment, "startTimeOffset"), _seconds(segment, "endTimeOffset")


def _seconds(holder: Json, field: str) -> float:
    return float(holder.get(field, "0s").removesuffix("s"))


def _minutes(seconds: float | None) -> int | None:
    return ceil(seconds / 60) if seconds else None


def _preset(host: str, *key_variables: str) -> Preset:
    return Preset(
        "google", f"https://{host}.googleapis.com/v1", key_variables, key_header="x-goog-api-key"
    )


def _check(result: Json, service: Service) -> Json:
    """The result, unless it holds an error."""
    if error := result.get("error"):
        raise _failure(error, service)
    return result


def _partial_failures(results: Sequence[Json], service: Service) -> list[str]:
    """The errors that came beside a usable result, as a reading's doubts."""
    errors = [result["error"] for result in results if result.get("error")]
    return [f"Part of the reading is missing: {_failure(error, service)}" for error in errors]


def _failure(error: Json, service: Service) -> ProviderError:
    return service.failure(error, HTTP_STATUS_OF_GRPC.get(error.get("code", 0), 500))


def _corners(vertices: Iterable[Json]) -> list[tuple[float, float]]:
    return [(vertex.get("x", 0), vertex.get("y", 0)) for vertex in vertices]


def _language(pages: Iterable[Json]) -> str | None:
    detected = (each for page in pages for each in page.get("detectedLanguages", ()))
    best = max(detected, key=lambda each: each.get("confidence", 0), default=None)
    return best.get("languageCode") if best else None
