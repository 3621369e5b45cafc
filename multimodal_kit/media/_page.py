"""A page of any document."""

from typing import NamedTuple


class Page(NamedTuple):
    text: str
    pictured: bool = False
    """It shows something that its text leaves out: a picture, a drawing, a filled-in form."""
    scanned: bool = False
    """Its words are in a picture."""
    code_page: str | None = None
    """What a text file that is not Unicode was taken to be in. Such a file does not say."""
