"""Google Video Intelligence."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any, Unpack
from urllib.parse import quote

from multimodal_kit.adapters.ocr import google
from multimodal_kit.adapters.ocr.lines import bounds, reading_of
from multimodal_kit.adapters.ocr.reader import HostedReader, Json, ReaderOptions, variant
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.net import Base64, Call


class VideoIntelligence(HostedReader):
    """Finds a video's text, labels and object tracks. Each of the three is billed apart."""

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
        name = variant(
            "video-intelligence", "text" * text, "labels" * labels, "objects" * objects, *languages
        )
        super().__init__(name, google.preset("videointelligence", "GOOGLE_API_KEY"), **settings)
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
            error.retryable, error.usage = False, self.used(_minutes(video.duration))
            raise
        return await self.interpret(response, lambda job: self._reading(job, video))

    def _reading(self, job: Json, video: Attachment) -> Reading:
        results = google.checked(job, self.service)["response"]["annotationResults"]
        results = [google.checked(result, self.service) for result in results]

        def every(field: str) -> list[Json]:
            return [item for result in results for item in result.get(field, ())]

        texts = [found for text in every("textAnnotations") for found in _sightings(text)]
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
            usage=self.used(_minutes(duration)),
        )


def _sightings(text: Json) -> Iterator[Finding]:
    for each in text.get("segments", ()):
        first = (each.get("frames") or [{}])[0]
        yield Finding(
            text=text["text"],
            confidence=each.get("confidence"),
            box=bounds(google.corners(first.get("rotatedBoundingBox", {}).get("vertices", ()))),
            seconds=_span(each),
        )


def _track(thing: Json) -> Iterator[Finding]:
    for frame in thing.get("frames", ()):
        box, at = frame.get("normalizedBoundingBox", {}), _seconds(frame, "timeOffset")
        corners = [
            (box.get(x, 0), box.get(y, 0)) for x, y in (("left", "top"), ("right", "bottom"))
        ]
        yield Finding(
            text=_name(thing),
            confidence=thing.get("confidence"),
            box=bounds(corners),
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
