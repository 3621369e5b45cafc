"""Plain values, which can be made without importing a decoder."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Cut:
    """A request for part of an image."""

    region: tuple[int, int, int, int] | None
    """Left, top, right and bottom in the original's upright pixels; `None` for all of it."""
    size: tuple[int, int]
    """The width and height of the result."""


class Page(NamedTuple):
    """A page of any document."""

    text: str
    pictured: bool = False
    """It shows something that its text leaves out: a picture, a drawing, a filled-in form."""
    scanned: bool = False
    """Its words are in a picture."""
    code_page: str | None = None
    """What a text file that is not Unicode was taken to be in. Such a file does not say."""
