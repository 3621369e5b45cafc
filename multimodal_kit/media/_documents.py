"""Any document as numbered pages of text, with its pictures and the files that it contains.

The work is done by the modules of `_readers`, in a worker process, so that a hostile file can
neither crash the application nor hold up its event loop.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from typing import BinaryIO, TypeVar

from multimodal_kit._imports import needs_extra
from multimodal_kit.limits import Limits
from multimodal_kit.media import _formats, _workers
from multimodal_kit.media._formats import Member, Page, decoding
from multimodal_kit.media._readers.content import DocumentContent, cut

T = TypeVar("T")

_QUICK_TEXT = 2_000_000  # bytes, which are decoded in a few milliseconds
_DEFAULT_LIMITS = Limits()


def document_pages(file: BinaryIO, mime_type: str, limits: Limits = _DEFAULT_LIMITS) -> list[Page]:
    """A PDF's own pages. Other documents are cut at line ends; a slide or a sheet starts a page."""
    if mime_type == _formats.PDF:
        from multimodal_kit.media._pdf import read_pages

        return read_pages(file, limits)
    file.seek(0)
    head = file.read(_QUICK_TEXT + 1)
    if len(head) <= _QUICK_TEXT and not _reader(head, mime_type):
        return _pages(head, mime_type, limits)
    return _in_worker(_pages, file, mime_type, limits)


def document_pictures(
    file: BinaryIO, mime_type: str, numbers: Sequence[int], limits: Limits = _DEFAULT_LIMITS
) -> list[bytes]:
    """The pictures that `Page.pictures` numbers, as they are stored. A damaged one is empty.

    The document is read again to find them, so ask for many at a time.
    """
    return _in_worker(_pictures, file, mime_type, limits, numbers)


def container_members(
    file: BinaryIO, mime_type: str, limits: Limits = _DEFAULT_LIMITS
) -> list[Member]:
    """The attachments of a mail, or the files in a ZIP archive, in order."""
    return _in_worker(_members, file, mime_type, limits)


def compound_file_type(file: BinaryIO, limits: Limits) -> str | None:
    """Which of the formats that share Microsoft's compound file this is, if any that is read."""
    return _in_worker(_compound_type, file, _formats.COMPOUND_FILE, limits)


def has_office_extra() -> bool:
    return find_spec("anydoc") is not None


def _in_worker(
    job: Callable[..., T], file: BinaryIO, mime_type: str, limits: Limits, *more: object
) -> T:
    file.seek(0)
    with decoding("document"), needs_extra("office", "Reading this kind of document"):
        return _workers.run(job, file.read(), mime_type, limits, *more, limits=limits)


def _reader(data: bytes, mime_type: str) -> Callable[[bytes, DocumentContent], str] | None:
    """`None` for what is shown as it is written."""
    if mime_type == "text/plain":  # release 0.1.0 stored mails, notebooks and RTF under this type
        mime_type = _formats.marked_up_type(data[: _formats.HEAD_BYTES]) or mime_type
    is_source = mime_type in (_formats.HTML, _formats.RTF) and not has_office_extra()
    if is_source or mime_type not in _formats.READERS:
        return None

    def read(data: bytes, content: DocumentContent) -> str:
        module, name = _formats.READERS[mime_type].split(".")
        text: str = getattr(import_module(f"{__package__}._readers.{module}"), name)(data, content)
        return text

    return read


def _pages(data: bytes, mime_type: str, limits: Limits) -> list[Page]:
    if read := _reader(data, mime_type):
        content = DocumentContent(limits, _embedded)
        return content.pages(read(data, content))
    from multimodal_kit.media._readers.text import decoded

    text, code_page = decoded(data)
    return [Page(page, code_page=code_page) for page in cut(text)]


def _embedded(data: bytes, content: DocumentContent) -> str:
    from multimodal_kit.media._readers.text import decoded

    head = data[: _formats.HEAD_BYTES]
    found = _formats.content_type(BytesIO(data)) or _formats.marked_up_type(head)
    found = found or (
        _formats.HTML if head.lstrip(b"\xef\xbb\xbf\xff\xfe \r\n").startswith(b"<") else ""
    )
    read = _reader(data, found)
    return read(data, content) if read else decoded(data)[0]


def _pictures(data: bytes, mime_type: str, limits: Limits, numbers: Sequence[int]) -> list[bytes]:
    content = DocumentContent(limits, _embedded)
    if read := _reader(data, mime_type):
        read(data, content)

    def load(number: int) -> bytes:
        try:
            return content.pictures[number - 1]()
        except MemoryError:
            raise
        except Exception:  # each method of compression fails with errors of its own
            return b""

    return [load(number) for number in numbers]


def _members(data: bytes, mime_type: str, limits: Limits) -> list[Member]:
    from multimodal_kit.media._readers.containers import members

    return members(data, mime_type, DocumentContent(limits, _embedded))


def _compound_type(data: bytes, mime_type: str, limits: Limits) -> str | None:
    import olefile

    with olefile.OleFileIO(BytesIO(data)) as file:
        if file.exists("EncryptedPackage"):  # the wrapper of a newer file that has a password
            raise _formats.locked()
        found = (kind for stream, kind in _formats.COMPOUND_STREAMS.items() if file.exists(stream))
        return next(found, None)
