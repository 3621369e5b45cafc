"""The manners of Google Cloud's APIs, whose JSON leaves out every zero."""

from collections.abc import Iterable

from multimodal_kit.adapters.ocr.reader import Json
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.net import Service

_HTTP_STATUS = {3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 14: 503, 16: 401}


def preset(host: str, *key_variables: str) -> Preset:
    return Preset(
        "google", f"https://{host}.googleapis.com/v1", key_variables, key_header="x-goog-api-key"
    )


def checked(result: Json, service: Service) -> Json:
    """A result can hold an error of its own under a 200, with a gRPC code."""
    if error := result.get("error"):
        raise service.failure(result, _HTTP_STATUS.get(error.get("code"), 500))
    return result


def corners(vertices: Iterable[Json]) -> list[tuple[float, float]]:
    return [(vertex.get("x", 0), vertex.get("y", 0)) for vertex in vertices]


def language(pages: Iterable[Json]) -> str | None:
    detected = (each for page in pages for each in page.get("detectedLanguages", ()))
    best = max(detected, key=lambda each: each.get("confidence", 0), default=None)
    return best.get("languageCode") if best else None
