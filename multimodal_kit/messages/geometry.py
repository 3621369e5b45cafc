"""Places in an image, as tool arguments and outputs.

The model writes them in the pixels that it was shown. Code receives the original's upright pixels.
"""

from typing import Self

from pydantic import model_validator

from multimodal_kit._value import Value


class Point(Value):
    """Pixels as shown."""

    x: float
    y: float
    image: str | None = None


class Box(Value):
    """Pixels as shown."""

    left: float
    top: float
    right: float
    bottom: float
    image: str | None = None

    @model_validator(mode="after")
    def _has_area(self) -> Self:
        if self.right <= self.left or self.bottom <= self.top:
            raise ValueError("a box needs right > left and bottom > top")
        return self

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """Whole pixels, at least one each way, in the order that Pillow's `crop` takes."""
        left, top = int(self.left), int(self.top)
        return left, top, max(round(self.right), left + 1), max(round(self.bottom), top + 1)
