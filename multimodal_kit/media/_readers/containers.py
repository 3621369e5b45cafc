"""Mails and ZIP archives: the text of the container itself, and the files that it holds.

An Outlook message is first rebuilt as a standard one, so that there is one reader for mail.
"""

import codecs
import email.policy
import re
import struct
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.message import EmailMessage
from email.utils import format_datetime
from importlib.util import find_spec
from io import BytesIO
from typing import Any
from urllib.parse import unquote
from zipfile import ZipFile, ZipInfo

from multimodal_kit.limits import Limits
from multimodal_kit.media._formats import EML, MSG, ZIP, Member, check_limit, locked
from multimodal_kit.media._readers.content import DocumentContent, one_line
from multimodal_kit.media._readers.text import decoded

_HEADERS = "From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject"
_SYSTEM_FILE = re.compile(r"(^|/)(__MACOSX/|\.DS_Store$|Thumbs\.db$|desktop\.ini$)")
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1  # flags of a ZIP member
# Mails that declare the first often use the second, whose euro sign and quotes the first lacks.
_SUPERSETS = {"iso8859-1": "cp1252", "iso8859-9": "cp1254", "tis-620": "cp874"}
_CODE_PAGES = {
    65001: "utf-8",
    20127: "ascii",
    20866: "koi8-r",
    28591: "cp1252",
    28592: "iso8859-2",
    28605: "iso8859-15",
    50220: "iso2022-jp",
    51932: "euc-jp",
    54936: "gb18030",
}


def members(data: bytes, mime_type: str, content: DocumentContent) -> list[Member]:
    if mime_type != ZIP:
        return _Mail(_outlook(data) if mime_type == MSG else _parsed(data), content).attachments
    with ZipFile(BytesIO(data)) as archive:
        entries = _entries(archive, content.limits)
        return [
            Member(name, file) for name, entry in entries if (file := _extracted(archive, entry))
        ]


def read_zip(data: bytes, content: DocumentContent) -> str:
    lines = []
    with ZipFile(BytesIO(data)) as archive:
        entries = _entries(archive, content.limits)
        if entries and all(entry.flag_bits & _ENCRYPTED for _, entry in entries):
            raise locked()
        for name, entry in entries:
            if not entry.file_size:
                lines.append(f"- {name} (empty)")
            elif _extracted(archive, entry):
                lines.append(f"- {name}")
                content.attachments += 1
            else:
                lost = content.loss("A file in it is locked or damaged, and was not read.")
                lines.append(f"- {name} (locked or damaged){lost}")
    return "\n".join(["Files in the archive:", *lines]) if lines else "The archive is empty."


def _entries(archive: ZipFile, limits: Limits) -> list[tuple[str, ZipInfo]]:
    named = ((_name(entry), entry) for entry in archive.infolist())
    found = [(n, e) for n, e in named if not n.endswith("/") and not _SYSTEM_FILE.search(n)]
    check_limit(len(found), "files inside it", limits, "max_members")
    size = sum(entry.file_size for _, entry in found)
    check_limit(size, "bytes when unpacked", limits, "max_decoded_bytes")
    return found


def _name(entry: ZipInfo) -> str:
    """macOS and Linux write names in UTF-8 without saying so."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAME:
        as_utf8 = name.encode("cp437", "replace").decode(errors="replace")
        name = name if "\ufffd" in as_utf8 else as_utf8
    return one_line(name.replace("\\", "/"))


def _extracted(archive: ZipFile, entry: ZipInfo) -> bytes | None:
    try:
        with archive.open(entry) as file:
            return file.read(entry.file_size)  # a bound on what a false size can inflate
    except MemoryError:
        raise
    except Exception:  # each method of compression fails with errors of its own
        return None


def read_eml(data: bytes, content: DocumentContent) -> str:
    return _Mail(_parsed(data), content).text


def read_msg(data: bytes, content: DocumentContent) -> str:
    return _Mail(_outlook(data), content).text


def _parsed(data: bytes) -> EmailMessage:
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = decoded(data)[0].encode()
    return email.message_from_bytes(data.lstrip(), policy=email.policy.default)


class _Mail:
    """A message as a mail program shows it: pictures in the body, and other files attached."""

    def __init__(self, message: EmailMessage, content: DocumentContent) -> None:
        self._content = content
        self._others: list[EmailMessage] = []
        self._by_address = {
            str(part[header]).strip("<> "): part
            for part in message.walk()
            for header in ("Content-ID", "Content-Location")
            if part.get_content_maintype() == "image" and part[header]
        }
        self._shown: set[int] = set()
        body = list(self._body(message))
        files = (part for part in self._others if id(part) not in self._shown)
        attachments = [_member(part, number) for number, part in enumerate(files, 1)]
        self.attachments = [member for member in attachments if member.data]
        content.attachments = len(self.attachments)
        check_limit(content.attachments, "files inside it", content.limits, "max_members")
        lines = [f"{name}: {value}" for name in _HEADERS for value in _header(message, name)]
        if attachments:
            names = (each.name + ("" if each.data else " (empty)") for each in attachments)
            lines.append(f"Attachments: {', '.join(names)}")
        self.text = "\n\n".join(filter(None, ["\n".join(lines), *body]))

    def _body(self, part: Any) -> Iterator[str]:
        kind = part.get_content_type()
        if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
            yield "[Encrypted]" + self._content.loss("The message is encrypted, and was not read.")
        elif kind == "multipart/alternative" and part.is_multipart():
            yield from self._alternative(list(part.iter_parts()))
        elif kind.startswith("multipart/") and part.is_multipart():
            for child in part.iter_parts():
                yield from self._body(child)
        elif kind in ("message/delivery-status", "message/disposition-notification"):
            yield "\n".join(block.as_string().strip() for block in part.get_payload())
        elif kind.endswith("-signature") or (kind == "text/css" and not part.get_filename()):
            return
        elif part.is_attachment() or part.get_filename():
            self._others.append(part)
        elif kind == "text/html":
            yield self._html(_text(part))
        elif kind.startswith(("text/", "multipart/")) and kind != "text/calendar":
            yield _text(part).strip()
        else:
            self._others.append(part)

    def _alternative(self, forms: list[EmailMessage]) -> Iterator[str]:
        """The richest form that has any text. An invitation is listed among the forms too."""
        self._others += [form for form in forms if form.get_content_type() == "text/calendar"]
        ranks = {"text/plain": 1, "text/html": 2 if find_spec("anydoc") else 0}
        forms = [form for form in forms if form.get_content_type() != "text/calendar"]
        forms.sort(key=lambda f: -ranks.get(f.get_content_type(), 3 if f.is_multipart() else -1))
        for form in forms:
            if any(texts := list(self._body(form))):
                yield from texts
                return

    def _html(self, source: str) -> str:
        if not find_spec("anydoc"):
            return source
        from multimodal_kit.media._readers.web import html_text

        return html_text(source, self._content, self._picture)

    def _picture(self, address: str, alt: str) -> str | None:
        part = self._by_address.get(unquote(address.removeprefix("cid:")))
        if part is None:
            return None
        self._shown.add(id(part))
        return self._content.picture_of(_payload(part), alt)


def _header(message: EmailMessage, name: str) -> Iterator[str]:
    """Read as plain text, since the parsers for addresses and dates drop what they cannot parse."""
    for key, value in message.raw_items():
        if key.lower() == name.lower():
            text = value if value.isascii() else decoded(value.encode(errors="surrogateescape"))[0]
            if shown := one_line(email.policy.default.header_factory("Subject", one_line(text))):
                yield shown


def _payload(part: Any) -> bytes:
    data: bytes | None = part.get_payload(decode=True)
    return data or b""


def _text(part: EmailMessage) -> str:
    try:
        declared = codecs.lookup(part.get_content_charset("ascii")).name
        text = _payload(part).decode(_SUPERSETS.get(declared, declared))
    except (LookupError, UnicodeError):  # the charset is missing or wrong
        return decoded(_payload(part))[0]
    return text.replace("\r\n", "\n")


def _member(part: Any, number: int) -> Member:
    name, kind = one_line(part.get_filename() or ""), part.get_content_type()
    if not part.is_multipart():
        return Member(name or f"attachment-{number}", _payload(part), kind)
    inner = part.get_payload(0)
    as_it_came = email.policy.default.clone(refold_source="none", utf8=True)
    name = name or next(_header(inner, "Subject"), f"attachment-{number}").replace("/", " ")
    return Member(name.removesuffix(".eml") + ".eml", inner.as_bytes(policy=as_it_came), EML)


def _outlook(data: bytes) -> EmailMessage:
    import olefile

    with olefile.OleFileIO(BytesIO(data)) as file:
        return _Outlook(file, "", 32).message()


class _Outlook:
    """One folder of an MSG file. The properties' numbers are those of Microsoft's [MS-OXPROPS]."""

    def __init__(self, file: Any, folder: str, header_size: int, encoding: str = "cp1252") -> None:
        self._file, self._folder = file, folder
        table = self._stream("__properties_version1.0")[header_size:]
        entries = struct.iter_unpack("<HHIQ", table[: len(table) // 16 * 16])
        self._numbers = {
            id: value & 0xFFFFFFFF if kind == 3 else value for kind, id, _, value in entries
        }
        self._encoding = self._code_page(0x3FFD) or self._code_page(0x3FDE) or encoding

    def message(self) -> EmailMessage:
        message = EmailMessage()
        people: dict[int, list[str]] = {}
        for person in self._children("__recip"):
            address = person._string(0x39FE) or person._string(0x3003)
            people.setdefault(person._numbers.get(0x0C15, 1), []).append(
                _mailbox(person._string(0x3001), address)
            )
        ticks = self._numbers.get(0x0039) or self._numbers.get(0x0E06)
        sent = datetime(1601, 1, 1, tzinfo=UTC) + timedelta(microseconds=(ticks or 0) // 10)
        headers = {
            "From": _mailbox(self._string(0x0C1A), self._string(0x5D01) or self._string(0x0C1F)),
            "To": ", ".join(people.get(1, ())) or self._string(0x0E04),
            "Cc": ", ".join(people.get(2, ())) or self._string(0x0E03),
            "Bcc": ", ".join(people.get(3, ())),
            "Date": format_datetime(sent) if ticks else "",
            "Subject": self._string(0x0037),
        }
        for name, value in headers.items():
            if value:
                message.set_raw(name, one_line(value).encode().decode("ascii", "surrogateescape"))
        message.set_content(plain := self._string(0x1000))
        if html := self._stream("__substg1.0_10130102"):
            message.add_alternative(
                html, "text", "html", params={"charset": self._code_page(0x3FDE) or "ascii"}
            )
        elif source := self._string(0x1013):
            message.add_alternative(source, subtype="html")
        elif not plain.strip() and (rtf := self._stream("__substg1.0_10090102")):
            from compressed_rtf import decompress

            message.add_attachment(decompress(rtf), "application", "rtf", filename="body.rtf")
        for attachment in self._children("__attach"):
            attachment._attach_to(message)
        return message

    def _attach_to(self, message: EmailMessage) -> None:
        name = one_line(self._string(0x3707) or self._string(0x3704) or self._string(0x3001))
        if self._numbers.get(0x3705) == 5:  # another message
            inner = _Outlook(self._file, f"{self._folder}__substg1.0_3701000D/", 24, self._encoding)
            message.add_attachment(inner.message())
            return
        data, id = self._stream("__substg1.0_37010102"), one_line(self._string(0x3712))
        kind = "image" if id else "application"  # only a picture is looked for by its id
        message.add_attachment(data, kind, "octet-stream", filename=name or None, cid=id or None)

    def _children(self, prefix: str) -> "Iterator[_Outlook]":
        for path in self._file.listdir(streams=False, storages=True):
            if path[-1].startswith(prefix) and "/".join([*path[:-1], ""]) == self._folder:
                yield _Outlook(self._file, "/".join([*path, ""]), 8, self._encoding)

    def _stream(self, name: str) -> bytes:
        path = self._folder + name
        return bytes(self._file.openstream(path).read()) if self._file.exists(path) else b""

    def _string(self, id: int) -> str:
        wide, narrow = (self._stream(f"__substg1.0_{id:04X}001{kind}") for kind in "FE")
        try:
            text = wide.decode("utf-16-le", "replace") or narrow.decode(self._encoding)
        except (LookupError, UnicodeError):
            text = decoded(narrow.rstrip(b"\0"))[0]
        return text.rstrip("\0")

    def _code_page(self, id: int) -> str | None:
        number = self._numbers.get(id)
        return _CODE_PAGES.get(number, f"cp{number}") if number else None


def _mailbox(name: str, address: str) -> str:
    """Exchange's own addresses, which have no @, mean nothing to a reader."""
    return f"{name} <{address}>".strip() if "@" in address and address != name else name
