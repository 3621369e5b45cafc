"""Open, measure and copy audio and video files.

PyAV reads them, and is imported on first use: a WAV file is measured and sent without it.
"""

import gc
import struct
import wave
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from io import BytesIO
from typing import Any, BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import at_fork
from multimodal_kit.errors import LimitError, MediaError
from multimodal_kit.limits import Limits
from multimodal_kit.media._formats import check_limit, decoding
from multimodal_kit.messages import Measures

Span = tuple[float, float]
"""From and to, in seconds."""

MICROSECONDS = 1_000_000  # in a second; a container's times are in these

# The formats that are opened, by FFmpeg's name for each, with their types. It also knows playlists
# and scripts, which would have it open other files and addresses; text and still pictures; and
# formats with so faint a signature that random bytes pass for them.
_TYPES = {
    **{
        name: f"audio/{name}"
        for name in ("wav", "flac", "aac", "aiff", "amr", "ac3", "eac3", "qcp")
    },
    **{
        name: f"audio/x-{name}"
        for name in ("caf", "w64", "ape", "tta", "tak", "voc", "dsf", "dss", "oma", "xwma", "mlp")
    },
    **{name: f"video/x-{name}" for name in ("flv", "nut", "ivf", "wtv", "dhav", "dv")},
    **dict.fromkeys(("mpeg", "mpegvideo"), "video/mpeg"),
    **dict.fromkeys(("mpc", "mpc8"), "audio/x-musepack"),
    **dict.fromkeys(("dts", "dtshd"), "audio/vnd.dts"),
    **dict.fromkeys(("obu", "av1"), "video/av1"),
    "mp3": "audio/mpeg",
    "au": "audio/basic",
    "loas": "audio/mp4a-latm",
    "nistsphere": "audio/x-nist",
    "truehd": "audio/vnd.dolby.mlp",
    "wv": "audio/x-wavpack",
    "asf": "video/x-ms-asf",
    "avi": "video/x-msvideo",
    "h264": "video/h264",
    "hevc": "video/h265",
    "m4v": "video/mp4v-es",
    "matroska": "video/x-matroska",
    "mov": "video/quicktime",
    "mpegts": "video/mp2t",
    "mxf": "video/x-mxf",
    "ogg": "video/ogg",
    "rm": "video/vnd.rn-realvideo",
    "yuv4mpegpipe": "video/x-yuv4mpeg",
}
_AS_AUDIO = {
    **dict.fromkeys(("video/mp4", "video/quicktime", "video/3gpp"), "audio/mp4"),
    "video/mpeg": "audio/x-mpeg-program",  # not `audio/mpeg`, which is MP3
    "video/x-ms-asf": "audio/x-ms-wma",
}
_ONE_TRACK = {f"audio/{name}" for name in ("wav", "mpeg", "flac", "aac", "aiff", "amr")}
_WITH_LOCATION = {
    "audio/mp4": "mp4",
    "video/mp4": "mp4",
    "video/quicktime": "mov",
    "video/3gpp": "3gp",
}
_MAX_SKIPPED = 40  # packets, which is about a second
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # and above, or 0: what a recorder writes while it still streams
_MAX_WAV_CHUNKS = 100

# PyAV's filters and codecs own threads, and only the garbage collector frees them. A forked child
# that freed one would wait for ever for threads that it does not have.
at_fork(before=gc.collect, after=lambda in_child: None)


@contextmanager
def opened(file: BinaryIO) -> Iterator[Any]:
    """PyAV's container. Failures inside the block are `MediaError`s."""
    with needs_extra("av", "Reading audio or video"):
        import av

    # Tags need not be UTF-8. PyAV 19 allows for that itself, but Python 3.11 cannot have it.
    any_tags: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
    file.seek(0)
    with (
        decoding("recording"),
        av.open(file, "r", options={"format_whitelist": ",".join(_TYPES)}, **any_tags) as container,
    ):
        yield container


def video_stream(container: Any) -> Any:
    """The moving picture, if there is one. An album's cover is not."""
    return next(
        (s for s in container.streams.video if not s.disposition & s.disposition.attached_pic), None
    )


def sound_tracks(container: Any) -> list[Any]:
    """The tracks to mix: a call has one for each speaker, and a screen recording one for each source.

    Those in another language than the default track's are translations, and would drown it.
    """
    tracks = [stream for stream in container.streams.audio if stream.codec_context]
    tracks.sort(key=lambda stream: not stream.disposition & stream.disposition.default)
    language = _language(tracks[0]) if tracks else None
    return [track for track in tracks if not language or _language(track) in (None, language)]


def _language(track: Any) -> str | None:
    return None if track.language in (None, "", "und") else str(track.language)


def sound_frames(container: Any, tracks: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Each decoded frame, with the index of its stream.

    As a player does, it skips a few packets that are not sound: tags, padding, a join of two files.
    """
    from av import InvalidDataError

    skipped = 0
    for packet in container.demux(*tracks):
        try:
            for frame in packet.decode():
                yield packet.stream.index, frame
        except InvalidDataError:
            if (skipped := skipped + 1) > _MAX_SKIPPED:
                raise


def start_of(container: Any) -> float:
    return float(container.start_time or 0) / MICROSECONDS


def is_bare_stream(container: Any) -> bool:
    """Whether it is a codec's output with no container, which has neither times nor an index."""
    from av.format import Flags

    return bool(container.format.flags & Flags.no_timestamps.value)


def measure_recording(file: BinaryIO, size: int, mime_type: str, limits: Limits) -> Measures:
    """`mime_type` is what the file's first bytes or its name say, and its format may correct."""
    if mime_type == "audio/wav" and (found := _measure_wav(file, size)):
        return found
    with opened(file) as container:
        video, tracks = video_stream(container), sound_tracks(container)
        if video is None and not container.streams.audio:
            raise MediaError("The file holds neither sound nor video. Save or download it again.")
        if not (video.codec_context if video else tracks):
            raise MediaError("The recording is in a codec that cannot be read. Convert it to MP4.")
        mime_type = _type_of(container, mime_type)
        if video:
            codec = video.codec_context
            check_limit(codec.width * codec.height, "pixels", limits, "max_pixels")
            width, height = shown_size(video, next(container.decode(video)))
        else:
            next(sound_frames(container, tracks))
    with opened(file) as container:  # decoding the first frame may have read all of a short file
        duration = _duration(container)
    if video is None:
        mime_type = _AS_AUDIO.get(mime_type) or mime_type.replace("video/", "audio/")
        return Measures(kind="audio", mime_type=mime_type, duration=duration)
    return Measures(
        kind="video",
        mime_type=mime_type.replace("audio/", "video/"),
        width=width,
        height=height,
        duration=duration,
        has_audio=bool(tracks),
    )


def probe_recording(file: BinaryIO, size: int, limits: Limits) -> Measures | None:
    """Measure a file of no known type, if it turns out to be a recording."""
    if not find_spec("av"):
        return None
    try:
        return measure_recording(file, size, "", limits)
    except LimitError:
        raise
    except MediaError:
        return None


def _type_of(container: Any, said: str) -> str:
    """FFmpeg has one name for MP4, MOV and 3GP, and one for WebM and Matroska."""
    family = container.format.name.partition(",")[0]
    variants = {"mov": ("mp4", "3gpp"), "matroska": ("webm",)}.get(family, ())
    return said if said.partition("/")[2] in variants else _TYPES[family]


def shown_size(stream: Any, frame: Any) -> tuple[int, int]:
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    return (frame.height, width) if round(frame.rotation / 90) % 2 else (width, frame.height)


def _duration(container: Any) -> float:
    """By the last packet, since a browser's recording states none and a cut-off file's is wrong."""
    video = video_stream(container)
    if container.format.name == "ogg" and not video:
        return _ogg_duration(container)
    if video and is_bare_stream(container):
        return sum(packet.size > 0 for packet in container.demux(video)) / frame_rate(video)
    stated = float(container.duration or 0) / MICROSECONDS
    if container.format.name in ("mp3", "aac", "amr") or is_bare_stream(container):
        stated = 0  # it may be a guess from the bit rate
    if stated:
        with suppress(OSError):  # some formats cannot seek, and are read through
            container.seek(int((start_of(container) + max(stated - 2, 0)) * MICROSECONDS))
    ends = (
        float((time + (p.duration or 0)) * p.time_base)
        for p in container.demux()
        if (time := p.dts if p.pts is None else p.pts) is not None
    )
    found = max(ends, default=0) - start_of(container)
    if found < stated - max(2, stated / 50):
        raise EOFError(f"it should last {stated:.0f} seconds")
    return stated or found


def frame_rate(video: Any) -> float:
    return float(video.codec_context.framerate or video.guessed_rate or 25)


def _ogg_duration(container: Any) -> float:
    """A stream's recorder writes Ogg files one after another, and time starts again in each."""
    stream, earlier, end = container.streams.audio[0], 0, 0
    for packet in container.demux(stream):
        if packet.pts is not None:
            earlier += end * (packet.pts < end - 1 / stream.time_base)
            end = packet.pts + (packet.duration or 0)
    return float((earlier + end) * stream.time_base) - start_of(container)


def unheard_sound(file: BinaryIO, mime_type: str) -> str | None:
    """A sentence on the sound tracks that `decode_audio` leaves out, if there are any."""
    if mime_type in _ONE_TRACK or not find_spec("av"):
        return None
    with opened(file) as container:
        heard, tracks = sound_tracks(container), container.streams.audio
        if tracks and not heard:
            return "Its sound is in a codec that cannot be read."
        # Beside a track that can be read, one that cannot is the same sound in a richer format.
        others = {str(_language(t)) for t in tracks if t.codec_context and t not in heard}
    languages = ", ".join(sorted(language[:8] for language in others))
    return f"Its sound tracks in other languages ({languages}) were left out." if others else None


def sendable_copy(file: BinaryIO, mime_type: str) -> bytes | None:
    """The recording as a provider can be sent it, or `None` if it has to be converted.

    That is so if its location cannot be removed, or if it has several sound tracks, of which a
    provider would hear only the first.
    """
    try:
        if mime_type not in _ONE_TRACK and find_spec("av"):
            with opened(file) as container:
                if len(sound_tracks(container)) > 1:
                    return None
        return strip_location(file, mime_type)
    except MediaError:
        return None


def strip_location(file: BinaryIO, mime_type: str) -> bytes:
    """The recording without the tags and data tracks in which a phone notes its GPS position."""
    if mime_type not in _WITH_LOCATION:
        file.seek(0)
        return file.read()
    try:
        return _copy(file, _WITH_LOCATION[mime_type])
    except MediaError:  # MP4 does not allow some codecs, such as a phone's AMR
        return _copy(file, "mov")


def _copy(file: BinaryIO, format: str) -> bytes:
    """The picture and the sound in a new container, without encoding them again."""
    with opened(file) as source:
        import av

        with av.open(out := BytesIO(), "w", format) as copy:
            kept = [stream for stream in (video_stream(source), *sound_tracks(source)) if stream]
            copies = {stream.index: copy.add_stream_from_template(stream) for stream in kept}
            for packet in source.demux(kept):
                if packet.dts is not None:
                    packet.stream = copies[packet.stream.index]
                    copy.mux(packet)
    return out.getvalue()


def wav(pcm: bytes, sample_rate: int) -> bytes:
    """A file of mono, 16-bit little-endian samples."""
    out = BytesIO()
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes(pcm)
    return out.getvalue()


def _measure_wav(file: BinaryIO, size: int) -> Measures | None:
    """`None` if the header does not say. The `wave` module refuses float and 24-bit files."""
    byte_rate = 0
    file.seek(12)
    for _ in range(_MAX_WAV_CHUNKS):
        if len(header := file.read(8)) < 8:
            break
        name, length = struct.unpack("<4sI", header)
        start = file.tell()
        if name == b"fmt ":
            byte_rate = int.from_bytes(file.read(12)[8:], "little")
        elif name == b"data" and byte_rate:
            if start == size or size - start + 1 < length < _UNKNOWN_WAV_SIZE:
                raise MediaError("The recording is empty or cut off. Save or download it again.")
            seconds = min(length or size, size - start) / byte_rate
            return Measures(kind="audio", mime_type="audio/wav", duration=seconds)
        file.seek(start + length + length % 2)
    return None
