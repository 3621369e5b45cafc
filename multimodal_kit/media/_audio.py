"""Decode, convert and split sound, a video's too.

Speech models want one channel, so all of a file's channels and tracks are mixed into one. The
sound passes through in chunks, so that hours of it take no more memory than seconds.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from io import SEEK_END, BytesIO
from itertools import chain
from math import inf
from typing import Any, BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import MediaError
from multimodal_kit.media._formats import decoding
from multimodal_kit.media._recordings import (
    MICROSECONDS,
    Span,
    opened,
    sound_frames,
    sound_tracks,
    start_of,
)
from multimodal_kit.messages import Attachment

with needs_extra("av", "Reading audio or video"):
    import av
    import numpy as np

# By type: the container, codec and bits a second.
_ENCODINGS = {
    "audio/mpeg": ("mp3", "libmp3lame", 48_000),
    "audio/ogg": ("ogg", "libopus", 32_000),
    "audio/flac": ("flac", "flac", 0),
    "audio/wav": ("wav", "pcm_s16le", 0),
}
_MIX_SECONDS = 10  # how far one track may be stored ahead of another
_OGG_PAGE_BYTES = 2**16
_SEARCH_RATE, _QUIET_SECONDS, _SEARCH_SECONDS = 8000, 0.25, 30


class Resampler:
    """Changes the rate of a stream of mono, 16-bit PCM. A chunk may end inside a sample."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._rate, self._spare = from_rate, b""
        self._filter = av.AudioResampler("s16", "mono", to_rate) if from_rate != to_rate else None

    def feed(self, pcm: bytes) -> bytes:
        pcm = self._spare + pcm
        whole = len(pcm) // 2 * 2
        pcm, self._spare = pcm[:whole], pcm[whole:]
        if self._filter is None or not pcm:
            return pcm
        return _pcm(self._filter.resample(_frame(pcm, self._rate)))

    def flush(self) -> bytes:
        """The last samples, which end the stream."""
        return _pcm(self._filter.resample(None)) if self._filter else b""


def decode_audio(
    file: BinaryIO, *, sample_rate: int, seconds: Span | None = None
) -> Iterator[bytes]:
    """Chunks of mono, 16-bit little-endian PCM, with the file's sound tracks mixed."""
    start, end = seconds or (0, inf)
    position = None  # in samples
    for time, pcm in _decoded(file, sample_rate, start):
        position = round(time * sample_rate) * bool(start) if position is None else position
        first = max(round(start * sample_rate) - position, 0)
        last = min(end * sample_rate - position, len(pcm) // 2)
        if last <= 0 < len(pcm):
            return
        if first < last:
            yield pcm[2 * first : 2 * round(last)]
        position += len(pcm) // 2


def encode_audio(
    file: BinaryIO, mime_type: str, *, sample_rate: int = 16_000, seconds: Span | None = None
) -> Attachment:
    """Mono sound with no tags, as `audio/mpeg`, `audio/ogg`, `audio/flac` or `audio/wav`."""
    format, codec, bit_rate = _ENCODINGS[mime_type]
    out, samples = BytesIO(), 0
    with decoding("recording"), av.open(out, "w", format) as container:
        stream: Any = container.add_stream(codec, rate=sample_rate, layout="mono")
        stream.codec_context.bit_rate = bit_rate
        for pcm in decode_audio(file, sample_rate=sample_rate, seconds=seconds):
            frame = _frame(pcm, sample_rate)
            frame.pts, frame.time_base = samples, Fraction(1, sample_rate)
            samples += frame.samples
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Attachment(out.getvalue(), mime_type, f"audio.{format}", duration=samples / sample_rate)


def split_audio(file: BinaryIO, *, duration: float, max_seconds: float) -> list[Span]:
    """Stretches of at most `max_seconds` that cover the sound, each cut at a quiet moment."""
    cuts = [0.0]
    while duration - cuts[-1] > max_seconds:
        latest = cuts[-1] + max_seconds
        cuts.append(_quietest(file, (latest - min(max_seconds / 3, _SEARCH_SECONDS), latest)))
    return list(zip(cuts, [*cuts[1:], duration], strict=True))


def _quietest(file: BinaryIO, seconds: Span) -> float:
    pcm = b"".join(decode_audio(file, sample_rate=_SEARCH_RATE, seconds=seconds))
    loudness = np.abs(np.frombuffer(pcm, "<i2").astype(np.int64)).cumsum()
    width = int(_SEARCH_RATE * _QUIET_SECONDS)
    if len(loudness) <= width:
        return seconds[1]
    return (
        seconds[0]
        + (int((loudness[width:] - loudness[:-width]).argmin()) + width / 2) / _SEARCH_RATE
    )


def _decoded(file: BinaryIO, sample_rate: int, start: float) -> Iterator[tuple[float, bytes]]:
    """Each frame's time and samples, from shortly before `start`."""
    seeks = start > 1 and not _is_ogg_chain(file)
    with opened(file) as container:
        if not (tracks := sound_tracks(container)):
            raise MediaError("The file has no sound.")
        origin, time = start_of(container), 0.0
        if seeks:
            with suppress(OSError):  # some formats cannot seek, and are read through
                container.seek(int((origin + start - 1) * MICROSECONDS))
        if len(tracks) > 1:
            yield from _mixed(container, tracks, sample_rate, start)
            return
        resampler = av.AudioResampler("s16", "mono", sample_rate)
        for _, frame in sound_frames(container, tracks):
            time = (frame.time or origin) - origin
            yield time, _pcm(resampler.resample(frame))
        yield time, _pcm(resampler.resample(None))


def _mixed(
    container: Any, tracks: Sequence[Any], sample_rate: int, start: float
) -> Iterator[tuple[float, bytes]]:
    """The sum of the tracks from `start`, each at its own times, since one may begin late or pause."""
    half = _MIX_SECONDS * sample_rate
    window, first, filled = np.zeros(2 * half, np.int32), round(start * sample_rate), 0

    def oldest(count: int) -> tuple[float, bytes]:
        return first / sample_rate, window[:count].clip(-32768, 32767).astype("<i2").tobytes()

    for position, samples in _placed_samples(container, tracks, sample_rate):
        for offset in range(0, len(samples), half):
            piece, at = samples[offset : offset + half], position + offset
            while at + len(piece) > first + len(window):
                yield oldest(half)
                window[:half], window[half:] = window[half:], 0
                first, filled = first + half, max(filled - half, 0)
            if (end := at + len(piece) - first) > 0:
                window[max(at - first, 0) : end] += piece[max(first - at, 0) :]
                filled = max(filled, end)
    yield oldest(filled)


def _placed_samples(
    container: Any, tracks: Sequence[Any], sample_rate: int
) -> Iterator[tuple[int, Any]]:
    """Each frame's samples, and the number of the first one in the whole recording."""
    origin = start_of(container)
    latest = (container.duration or inf) / MICROSECONDS  # a damaged time would be hours of silence
    resamplers = {t.index: av.AudioResampler("s16", "mono", sample_rate) for t in tracks}
    ends: dict[int, int] = {}
    for index, frame in chain(sound_frames(container, tracks), dict.fromkeys(resamplers).items()):
        time = frame.time - origin if frame and frame.time is not None else 0
        stated = round(time * sample_rate) if time <= latest else 0
        # Times are rounded, so frames are laid end to end unless there is a real pause.
        is_pause = index not in ends or stated - ends[index] > sample_rate / 4
        position = stated if is_pause else ends[index]
        samples = np.frombuffer(_pcm(resamplers[index].resample(frame)), "<i2")
        ends[index] = position + len(samples)
        yield position, samples


def _is_ogg_chain(file: BinaryIO) -> bool:
    """Whether an Ogg file ends in another stream than it began with. A time is then not one place."""
    file.seek(0)
    if not (first := file.read(18)).startswith(b"OggS"):
        return False
    file.seek(max(file.seek(0, SEEK_END) - _OGG_PAGE_BYTES, 0))
    return file.read().rpartition(b"OggS")[2][10:14] != first[14:]  # their serial numbers


def _frame(pcm: bytes, sample_rate: int) -> Any:
    frame = av.AudioFrame("s16", "mono", len(pcm) // 2)
    frame.planes[0].update(pcm)
    frame.sample_rate = sample_rate
    return frame


def _pcm(frames: Iterable[Any]) -> bytes:
    return b"".join([bytes(frame.planes[0])[: 2 * frame.samples] for frame in frames])
