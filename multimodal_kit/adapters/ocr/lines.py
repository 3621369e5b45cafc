"""From the lines that an engine found to a `Reading`."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from multimodal_kit.messages import Finding, Reading


def bounds(
    points: Sequence[tuple[float, float]], width: float = 1, height: float = 1
) -> tuple[float, float, float, float] | None:
    """The box around the points, as fractions of the page."""
    if not (points and width and height):
        return None
    xs = [min(1, max(0, x / width)) for x, _ in points]
    ys = [min(1, max(0, y / height)) for _, y in points]
    return min(xs), min(ys), max(xs), max(ys)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def reading_of(lines: Sequence[Finding], **fields: Any) -> Reading:
    fields.setdefault("text", "\n".join(line.text for line in lines))
    confidence = mean(line.confidence for line in lines)
    return Reading(segments=tuple(lines), confidence=confidence, **fields)
