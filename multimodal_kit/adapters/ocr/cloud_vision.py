"""Google Cloud Vision."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

from multimodal_kit.adapters.images.inputs import InputLimits
from multimodal_kit.adapters.ocr import google
from multimodal_kit.adapters.ocr.lines import bounds, mean, reading_of
from multimodal_kit.adapters.ocr.reader import HostedReader, Json, ReaderOptions, variant
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.net import Base64, Call

_BREAKS = {
    "SPACE": " ",
    "SURE_SPACE": " ",
    "EOL_SURE_SPACE": "\n",
    "LINE_BREAK": "\n",
    "HYPHEN": "-\n",
}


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
        name = variant("cloud-vision", "labels" * labels, "safe-search" * safe_search, *languages)
        super().__init__(name, google.preset("vision", "GOOGLE_API_KEY"), **settings)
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
        result = google.checked(data["responses"][0], self.service)
        pages = result.get("fullTextAnnotation", {}).get("pages", ())
        return reading_of(
            [_line(words, page) for page in pages for words in _rows(page)],
            language=google.language(page.get("property", {}) for page in pages),
            labels=[
                Finding(text=label["description"], confidence=label.get("score"))
                for label in result.get("labelAnnotations", ())
            ],
            safety=result.get("safeSearchAnnotation", {}),
            usage=self.used(1, images=1),
        )


def _rows(page: Json) -> Iterator[list[Json]]:
    """The service has no lines, only words whose last symbol says what follows it."""
    for block in page.get("blocks", ()):
        for paragraph in block.get("paragraphs", ()):
            row = []
            for word in paragraph.get("words", ()):
                row.append(word)
                if _spelled(word).endswith("\n"):
                    yield row
                    row = []
            if row:
                yield row


def _spelled(word: Json) -> str:
    pieces = []
    for symbol in word.get("symbols", ()):
        gap = symbol.get("property", {}).get("detectedBreak", {})
        pair = [symbol.get("text", ""), _BREAKS.get(gap.get("type"), "")]
        pieces += pair[::-1] if gap.get("isPrefix") else pair
    return "".join(pieces)


def _line(words: Sequence[Json], page: Json) -> Finding:
    vertices = (v for word in words for v in word.get("boundingBox", {}).get("vertices", ()))
    return Finding(
        text="".join(map(_spelled, words)).strip(),
        confidence=mean(word.get("confidence") for word in words),
        box=bounds(google.corners(vertices), page.get("width", 0), page.get("height", 0)),
    )
