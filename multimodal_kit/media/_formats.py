"""What every reader shares: the names of file types, how to tell them apart, and common refusals.

A file's content decides its type, and its name only breaks ties. Nothing here imports a decoder, so
any module of the package can import this one.
"""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import BinaryIO, NamedTuple

import filetype

from multimodal_kit.errors import MediaError, MediaLimitError, MultimodalKitError
from multimodal_kit.limits import Limits

PDF = "application/pdf"
SVG = "image/svg+xml"
RAW = "image/x-dcraw"
UNKNOWN = "application/octet-stream"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
PPTX = "application/vnd.openxmlformats-officedocument.presentationml.presentation"
XLSB = "application/vnd.ms-excel.sheet.binary.macroenabled.12"
DOC = "application/msword"
XLS = "application/vnd.ms-excel"
PPT = "application/vnd.ms-powerpoint"
RTF = "application/rtf"
EPUB = "application/epub+zip"
HTML = "text/html"
NOTEBOOK = "application/x-ipynb+json"
EML = "message/rfc822"
MSG = "application/vnd.ms-outlook"
ZIP = "application/zip"
COMPOUND_FILE = "application/x-ole-storage"
OFFICE = {DOCX, XLSX, PPTX}
_OPENDOCUMENT = "application/vnd.oasis.opendocument."
OPENDOCUMENT = {
    _OPENDOCUMENT + kind for kind in ("text", "spreadsheet", "presentation", "graphics")
}
OTHER_OFFICE = {DOC, XLS, PPT, XLSB, EPUB, MSG, *OPENDOCUMENT}
"""Documents that are stored as plain files where the `office` extra is not installed."""
COMPOUND_STREAMS = {
    "__properties_version1.0": MSG,
    "WordDocument": DOC,
    "Workbook": XLS,
    "Book": XLS,
    "PowerPoint Document": PPT,
}
_MAIN_PARTS = {
    DOCX: r"word/document[^/]*\.xml",
    XLSX: r"xl/workbook[^/]*\.xml",
    XLSB: r"xl/workbook\.bin",
    PPTX: r"ppt/presentation[^/]*\.xml",
    EPUB: r"meta-inf/container\.xml",
}
IMAGES = {f"image/{name}" for name in ("jpeg", "png", "webp", "gif", "bmp", "tiff", "avif", "heic")}
RECORDINGS = {
    *(f"audio/{name}" for name in ("wav", "mpeg", "mp4", "ogg", "flac", "aac", "aiff", "amr")),
    *(f"video/{name}" for name in ("mp4", "quicktime", "webm", "mpeg", "3gpp", "ogg")),
    *("audio/webm", "audio/x-matroska", "video/x-matroska", "video/x-msvideo"),
}
TEXTS = {
    ".txt": "text/plain",
    ".log": "text/plain",
    ".md": "text/markdown",
    ".markdown": "text/markdown",
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    ".json": "application/json",
    ".html": "text/html",
    ".htm": "text/html",
    ".xml": "text/xml",
}
HAVE_SIGNATURES = {*IMAGES, *RECORDINGS, *OFFICE, SVG, RAW, PDF}
"""A file that is named as one of these, and whose content is not, is damaged."""
READERS = {
    DOCX: "word.read_docx",
    XLSX: "sheets.read_xlsx",
    XLSB: "legacy.read_xlsb",
    PPTX: "slides.read_pptx",
    DOC: "legacy.read_doc",
    XLS: "legacy.read_xls",
    PPT: "legacy.read_ppt",
    RTF: "rtf.read_rtf",
    **dict.fromkeys(OPENDOCUMENT, "opendocument.read_opendocument"),
    EPUB: "web.read_epub",
    HTML: "web.read_html",
    NOTEBOOK: "text.read_notebook",
    EML: "containers.read_eml",
    MSG: "containers.read_msg",
    ZIP: "containers.read_zip",
}
"""For each type of document, its reader in `_readers`."""
_ALIASES_AND_SUFFIXES = {
    "image/jpeg": "image/jpg image/pjpeg .jpeg",
    "image/png": "image/apng image/x-png",
    "image/bmp": "image/x-bmp image/x-ms-bmp",
    "image/tiff": ".tiff",
    "image/heic": "image/heif .heif",
    "audio/wav": "audio/x-wav audio/wave audio/vnd.wave",
    "audio/mpeg": "audio/mp3 audio/x-mp3",
    "audio/mp4": "audio/m4a audio/x-m4a",
    "audio/ogg": "audio/opus application/ogg .opus .oga",
    "audio/flac": "audio/x-flac",
    "audio/aiff": "audio/x-aiff",
    "video/mp4": "video/x-m4v",
    "text/markdown": "text/x-markdown",
    "text/csv": "application/csv",
    "text/xml": "application/xml",
    HTML: "application/xhtml+xml .xhtml",
    DOCX: ".docm .dotx .dotm",
    XLSX: ".xlsm .xltx .xltm",
    PPTX: ".pptm .ppsx .ppsm .potx .potm",
    XLSB: ".xlsb",
    RTF: "text/rtf",
    NOTEBOOK: ".ipynb",
    EML: ".eml .mht .mhtml",
    ZIP: "application/x-zip-compressed",
    PDF: "application/x-pdf",
    SVG: ".svg",
}
_ALIASES = {
    alias: name for name, aliases in _ALIASES_AND_SUFFIXES.items() for alias in aliases.split()
}
_BITMAP = re.compile(rb"BM.{12}[\x0c-\x7c]\0\0\0", re.DOTALL)  # with the size of its header
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")  # a terminal's log has bells and backspaces
_SVG_START = re.compile(
    rb"(?:\xef\xbb\xbf|\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*(?:\[.*?\]\s*)?>)*+<(?:\w+:)?svg[\s>]",
    re.DOTALL,
)
# Canon, Olympus, Panasonic, Fujifilm and Minolta. Other makers' RAW files start as any TIFF does.
_RAW_START = re.compile(rb"II\*\0.{4}CR|II.{4}HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|\0MRM", re.S)
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")  # UTF-16 also looks like an MP3 frame
_MAIL_HEADERS = re.compile(rb"(?:\xef\xbb\xbf)?(?:From .*\n)?(?:[!-9;-~]+:.*\n(?:[ \t].*\n?)*+)++")
_MAIL_SIGNS = re.compile(
    rb"(?im)^(mime-version|received|message-id|return-path|content-type|from):"
)
_NOTEBOOK_START = re.compile(
    rb'\s*\{\s*"(?:cells"\s*:\s*\[.*"cell_type"\s*:\s*"(?:code|markdown|raw)"|nbformat")', re.DOTALL
)
_HTML_START = re.compile(
    rb"(?:\xef\xbb\xbf|\xff\xfe|\s|<\?.*?\?>|<!--.*?-->)*+"
    rb"<(?:!doctype html|html|head|body|meta|style|table)\b",
    re.IGNORECASE | re.DOTALL,
)
HEAD_BYTES = 8192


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
    unreliable: str | None = None
    """Why its text cannot be trusted alone, as a sentence. It is then sent as an image too."""
    losses: tuple[str, ...] = ()
    """What a person sees on it that its text lacks or gets wrong, each as a sentence."""
    pictures: tuple[tuple[int, int], ...] = ()
    """For each picture on it: its offset in `text`, and its number for `document_pictures`."""
    attachments: int = 0
    """On the first page of a mail or an archive: how many files `container_members` gives."""


class Member(NamedTuple):
    """A file inside a mail or an archive."""

    name: str
    """With its folders, if it is in an archive."""
    data: bytes
    mime_type: str | None = None
    """What the mail calls it."""


def check_limit(amount: float, unit: str, limits: Limits, setting: str) -> None:
    allowed = getattr(limits, setting)
    if amount > allowed:
        raise MediaLimitError(
            f"The file has {amount:,.0f} {unit}; the limit is {allowed:,.0f}. "
            f"Use a smaller file, or raise Limits({setting}=...)."
        )


def locked() -> MediaError:
    return MediaError("The file is locked with a password. Save a copy that has none.")


def check_page(page: int, pages: int) -> None:
    if not 1 <= page <= pages:
        raise MediaError(f"There is no page {page}. Choose a page from 1 to {pages}.")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turn a decoder's failure into a `MediaError`. On bad bytes, decoders raise any type."""
    try:
        yield
    except (MultimodalKitError, MemoryError):
        raise
    except Exception as error:
        cause = str(error)[:200].rstrip(".") or type(error).__name__
        raise MediaError(
            f"The {what} is cut off or damaged ({cause}). Save or download it again."
        ) from error


def canonical_type(mime_type: str) -> str:
    """The one name of a media type, without parameters: `audio/x-wav` is `audio/wav`."""
    name = mime_type.partition(";")[0].strip().lower()
    return _ALIASES.get(name, name)


def claimed_type(filename: str | None, mime_type: str | None) -> str:
    """What the name or else the sender says. The system's own table differs between machines."""
    suffix = PurePath(filename or "").suffix.lower()
    if named := TEXTS.get(suffix) or _ALIASES.get(suffix):
        return named
    if known := filetype.get_type(ext=suffix[1:]):
        return canonical_type(known.mime)
    declared = canonical_type(mime_type or "")
    return declared if re.fullmatch(r"[\w.+-]{1,60}/[\w.+-]{1,100}", declared, re.A) else UNKNOWN


def is_text(head: bytes) -> bool:
    return head.startswith(_WIDE_MARKS) or not _BINARY.search(head)


def is_text_type(mime_type: str) -> bool:
    return mime_type.startswith("text/") or mime_type == "application/json"


def signature_type(head: bytes) -> str | None:
    """The type that a file's first bytes announce, if any."""
    if re.match(rb"(?:\xef\xbb\xbf)?\s*%PDF-", head):
        return PDF
    if _SVG_START.match(head):
        return SVG
    if head.startswith(b"YUV4MPEG2 W"):  # light pixels look like text
        return "video/x-yuv4mpeg"
    if is_text(head):  # a table that starts with "BMI" is no bitmap
        return None
    if head[4:8] == b"ftyp":
        return _box_type(head)
    if _RAW_START.match(head):
        return RAW
    if head[:4] in (b"II*\0", b"MM\0*", b"II+\0"):
        return "image/tiff"
    if head[:4] == b"\x1aE\xdf\xa3":
        return "video/webm" if b"webm" in head[:64] else "video/x-matroska"
    if head[:4] == b"RF64":
        return "audio/wav"
    if head[:4] == b"PK\3\4":
        return ZIP
    if head[:4] == b"\xd0\xcf\x11\xe0":
        return COMPOUND_FILE
    if head[:2] == b"BM" and not _BITMAP.match(head):
        return None
    found = filetype.guess_mime(head)
    return canonical_type(found) if found else None


def content_type(file: BinaryIO) -> str | None:
    """`signature_type`, looking inside archives too. Leaves the file at its start."""
    file.seek(0)
    found = signature_type(file.read(HEAD_BYTES))
    if found == ZIP:
        with decoding("archive or Office file"), zipfile.ZipFile(file) as archive:
            found = _package_type(archive)
    file.seek(0)
    return found


def marked_up_type(head: bytes) -> str | None:
    """The type of a text file whose start shows that it is not meant to be read as it is written."""
    if head.startswith(b"{\\rtf"):
        return RTF
    if _NOTEBOOK_START.match(head):
        return NOTEBOOK
    headers = _MAIL_HEADERS.match(head)
    signs = set(_MAIL_SIGNS.findall(headers[0].lower())) if headers else set()
    return (
        EML if len(signs) > 1 and signs & {b"mime-version", b"message-id", b"return-path"} else None
    )


def is_html(head: bytes) -> bool:
    return bool(_HTML_START.match(head.replace(b"\0", b"")))


def _package_type(archive: zipfile.ZipFile) -> str:
    """Many formats are ZIP files, and differ in the parts that they have and declare."""

    def start_of(name: str) -> str:
        part = archive.getinfo(name) if name in archive.namelist() else None
        # With other methods of compression, even a short read can inflate to gigabytes.
        if not part or part.compress_type > zipfile.ZIP_DEFLATED or part.flag_bits & 1:
            return ""
        with archive.open(part) as file:
            return file.read(2**20).decode("latin-1")

    if (declared := start_of("mimetype").strip().removesuffix("-template")) in OPENDOCUMENT:
        return declared
    names = "\n".join(archive.namelist()).replace("\\", "/").lower()
    for kind, main_part in _MAIN_PARTS.items():
        if re.search(f"(?m)^/?{main_part}$", names):
            return kind
    types = start_of("[Content_Types].xml")  # some exporters choose other names for the parts
    return next((kind for kind in sorted(OFFICE) if f"{kind}.main+xml" in types), ZIP)


def _box_type(head: bytes) -> str | None:
    """AVIF, HEIC, MP4 and MOV share a container, and differ in the brands that it lists."""
    end = min(int.from_bytes(head[:4]), 256)
    brands = {head[at : at + 4] for at in range(8, end, 4)}
    if brands & {b"avif", b"avis"}:
        return "image/avif"
    if brands & _HEIF_BRANDS:
        return "image/heic"
    if b"crx " in brands:
        return RAW
    if head[8:10] == b"3g":
        return "video/3gpp"
    return "video/quicktime" if head[8:12] == b"qt  " else "video/mp4"
