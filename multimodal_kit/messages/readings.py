"""What engines read from media, or make from text. Confidence runs from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from multimodal_kit._value import Value
from multimodal_kit.messages.generation import Attachment
from multimodal_kit.usage import Usage


class Finding(Value):
    """A line of text, a stretch of speech, a label or an object, and where it was found."""

    text: str
    confidence: float | None = None
    box: tuple[float, float, float, float] | None = None
    """Left, top, right and bottom, as fractions of the image, page or frame."""
    page: int | None = None
    seconds: tuple[float, float] | None = None


class Reading(Value):
    """A transcript, or the result of OCR or video analysis."""

    text: str
    segments: tuple[Finding, ...] = ()
    confidence: float | None = None
    language: str | None = None
    labels: tuple[Finding, ...] = ()
    tracks: tuple[tuple[Finding, ...], ...] = ()
    """For each object followed through a video, its places in order of time."""
    safety: dict[str, str] = Field(default_factory=dict)
    """A likelihood for each category of sensitive content."""
    doubts: tuple[str, ...] = ()
    """Why it may be worse than was asked for. Each becomes a degradation."""
    usage: Usage = Field(default_factory=Usage)


@dataclass(frozen=True)
class Generated:
    """Images or speech, with any words that came along."""

    media: Sequence[Attachment]
    usage: Usage
    text: str = ""


@dataclass(frozen=True)
class Embeddings:
    vectors: Sequence[Sequence[float]]
    usage: Usage
