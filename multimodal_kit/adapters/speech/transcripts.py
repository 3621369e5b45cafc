"""One transcript out of its stretches."""

import re
from collections.abc import Iterable, Sequence

from multimodal_kit.messages import Finding, Reading
from multimodal_kit.usage import Usage

UNSPACED = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
"""The characters of Chinese and Japanese, which put no space between words."""


def language_code(language: str) -> str:
    """`pt` for `pt-BR`."""
    return re.split("[-_]", language)[0].lower()


def joined(stretches: Iterable[str]) -> str:
    return re.sub(
        f"(?<=[{UNSPACED}])\0(?=[{UNSPACED}])", "", "\0".join(filter(None, stretches))
    ).replace("\0", " ")


def whole_reading(segments: Sequence[Finding], language: str | None, usage: Usage) -> Reading:
    """Its confidence is the segments' mean, weighted by their length."""
    rated = [(len(s.text), s.confidence) for s in segments if s.text and s.confidence is not None]
    length = sum(size for size, _ in rated)
    return Reading(
        text=joined(segment.text for segment in segments),
        segments=tuple(segments),
        confidence=sum(size * confidence for size, confidence in rated) / length if rated else None,
        language=language,
        usage=usage,
    )
