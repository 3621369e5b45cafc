"""A request for part of an image, which can be made without importing Pillow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cut:
    region: tuple[int, int, int, int] | None
    """Left, top, right and bottom in the original's upright pixels; `None` for all of it."""
    size: tuple[int, int]
    """The width and height of the result."""
