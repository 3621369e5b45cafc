"""Places in an image or on a document's page, as tool arguments and outputs.

The model writes them in the pixels that it was shown. Code receives the original's upright pixels.
A document's page has no pixels of its own, so a place on one is in thousandths of the page for both.
"""

from typing import Self

from pydantic import ValidationInfo, model_validator

from multimodal_kit._value import Value


class Place(Value):
    image: str | None = None
    page: int | None = None

    @model_validator(mode="after")
    def _announce(self, info: ValidationInfo) -> Self:
        """Let whoever validates a model's words find the places among them, to map them."""
        if isinstance(info.context, dict) and "places" in info.context:
            info.context["places"][id(self)] = self
        return self


class Point(Place):
    """In an image's pixels as shown. On a document's `page`, 0 to 1000. `image` is the key, if unclear."""

    x: float
    y: float


class Box(Place):
    """In an image's pixels as shown. On a document's `page`, 0 to 1000. `image` is the key, if unclear."""

    left: float
    top: float
    right: float
    bottom: float

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: object) -> object:
        if isinstance(value, list | tuple) and len(value) == 4:
            return dict(zip(("left", "top", "right", "bottom"), value, strict=True))
        return value

    @model_validator(mode="after")
    def _has_area(self) -> Self:
        if not (self.right > self.left and self.bottom > self.top):
            raise ValueError("a box needs right > left and bottom > top")
        return self

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """Whole pixels, at least one each way, in the order that Pillow's `crop` takes."""
        left, top = int(self.left), int(self.top)
        return left, top, max(round(self.right), left + 1), max(round(self.bottom), top + 1)
