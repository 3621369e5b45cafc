"""Word, Excel, PowerPoint and text files as pages of text.

A worker process runs this package by itself. So that it starts quickly, nothing here imports the
rest of the library, and only built-in types go in and out.
"""

from collections.abc import Generator, Iterable, Iterator
from importlib import import_module

_PAGE_CHARACTERS = 3000


def convert(converter: str, data: bytes) -> Generator[tuple[str, str | None], None, None]:
    """Each page's text, and the code page if one had to be guessed."""
    if converter == "text":
        from .text import decoded

        text, code_page = decoded(data)
        yield from ((page, code_page) for page in _paged([text]))
    else:
        for section in import_module(f".{converter}", __name__).sections(data):
            yield from ((page, None) for page in _paged(section))


def _paged(pieces: Iterable[str]) -> Iterator[str]:
    """Cut at line ends, or else between words."""
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while (end := start + _PAGE_CHARACTERS) < len(text):
            half = end - _PAGE_CHARACTERS // 2
            end = text.rfind("\n", half, end) + 1 or text.rfind(" ", half, end) + 1 or end
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
