"""Server-sent events, split on bytes: only CR and LF end a line."""

from multimodal_kit.errors import ProviderError
from multimodal_kit.limits import MAX_EVENT_BYTES

_BOM = b"\xef\xbb\xbf"


class SseParser:
    """Turns chunks, cut anywhere, into `(name, data)` events in linear time."""

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._limit = max_event_bytes
        self._partial: list[bytes] = []
        self._partial_size = 0
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0
        self.held = 0
        """The bytes that wait for the end of their event."""
        self.stray = bytearray()
        """Lines that are not SSE. Some services put a bare JSON error or answer there."""

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        events = []
        whole_lines = chunk[-1:] == b"\n" and not (self._partial or self._after_cr)
        for line in chunk.splitlines() if whole_lines else self._lines(chunk):
            if not line:
                if self._data:
                    events.append((self._name, b"\n".join(self._data)))
                    self._data.clear()
                self._name, self._size = b"", 0
            elif line[:6] == b"data: ":
                self._data.append(line[6:])
                self._size += len(line)
                if self._size > self._limit:
                    raise self._too_large()
            else:
                self._field(line.removeprefix(_BOM))
        self.held = held = self._size + self._partial_size + len(self.stray)
        if held > self._limit:
            raise self._too_large()
        return events

    def finish(self) -> list[tuple[bytes, bytes]]:
        """The last event, if no blank line followed it. It may have been cut short."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _lines(self, chunk: bytes) -> list[bytes]:
        if self._after_cr and chunk:
            chunk, self._after_cr = chunk.removeprefix(b"\n"), False
        lines = chunk.splitlines()
        last = chunk[-1:]
        if last == b"\r":
            self._after_cr = True
        tail = b"" if last in b"\r\n" else lines.pop()
        if lines:
            lines[0] = b"".join((*self._partial, lines[0]))
            self._partial, self._partial_size = [], 0
        if tail:
            self._partial.append(tail)
            self._partial_size += len(tail)
        return lines

    def _field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        if name == b"event":
            self._name = value.strip()
        elif name == b"data":
            self._data.append(value.removeprefix(b" "))
            self._size += len(line)
        elif name not in (b"", b"id", b"retry"):
            self.stray += line + b"\n"

    def _too_large(self) -> ProviderError:
        return ProviderError(
            f"A streamed event is over {self._limit:,} bytes. If that is expected, raise the "
            "adapter's max_event_bytes."
        )
