"""Open, measure and copy audio and video files."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any, BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import MediaError
from multimodal_kit.limits import Limits
from multimodal_kit.media._formats import check_limit, decoding
from multimodal_kit.messages import Measures

with needs_extra("av", "Reading audio or video"):
    import av

Span = tuple[float, float]
"""From and to, in seconds."""

# Playlists and scripts are formats too, and would have the decoder open other files and addresses.
_SAFE = {"format_whitelist": "mov,matroska,ogg,wav,mp3,flac,aac,aiff,amr,avi,mpeg,mpegts"}
# Tags need not be UTF-8. PyAV 19 allows for that itself, but Python 3.11 cannot have it.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
_MAX_SKIPPED = 40  # about a second
_AS_AUDIO = {
    "video/mp4": "audio/mp4",
    "video/quicktime": "audio/mp4",
    "video/3gpp": "audio/mp4",
    "video/webm": "audio/webm",
    "video/ogg": "audio/ogg",
    "video/x-matroska": "audio/x-matroska",
}
_WITH_PLACES = {
    "audio/mp4": "mp4",
    "video/mp4": "mp4",
    "video/quicktime": "mov",
    "video/3gpp": "3gp",
}


@contextmanager
def opened(file: BinaryIO) -> Iterator[Any]:
    file.seek(0)
    with (
        decoding("recording"),
        av.open(file, "r", options=_SAFE, **_ANY_TAGS) as container,
    ):
        yield container


def video_stream(container: Any) -> Any:
    """The moving picture, if there is one. An album's cover is not."""
    cover = av.stream.Disposition.attached_pic
    return next((s for s in container.streams.video if not s.disposition & cover), None)


def sound_frames(container: Any) -> Iterator[Any]:
    """As a player does, skip a few packets that are not sound: tags, padding, a join of two files."""
    skipped = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (skipped := skipped + 1) > _MAX_SKIPPED:
                raise


def start_of(container: Any) -> float:
    return float(container.start_time or 0) / av.time_base


def measure_recording(file: BinaryIO, mime_type: str, limits: Limits) -> Measures:
    with opened(file) as container:
        video, has_audio = video_stream(container), bool(container.streams.audio)
        if video is None and not has_audio:
            raise MediaError("The file holds neither sound nor video. Save or download it again.")
        if video:
            codec = video.codec_context
            check_limit(codec.width * codec.height, "pixels", limits, "max_pixels")
        first = next(container.decode(video) if video else sound_frames(container))
        duration = _duration(container)
        if video is None:
            return Measures(
                kind="audio", mime_type=_AS_AUDIO.get(mime_type, mime_type), duration=duration
            )
        width, height = shown_size(video, first)
    mime_type = mime_type.replace("audio/", "video/")
    return Measures(
        kind="video",
        mime_type=mime_type,
        width=width,
        height=height,
        duration=duration,
        has_audio=has_audio,
    )


def shown_size(stream: Any, frame: Any) -> tuple[int, int]:
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    return (frame.height, width) if round(frame.rotation / 90) % 2 else (width, frame.height)


def _duration(container: Any) -> float:
    """By the last packet, since a browser's recording states none and a cut-off file's is wrong."""
    if container.format.name == "ogg" and not video_stream(container):
        return _ogg_duration(container)
    stated = float(container.duration or 0) / av.time_base
    guessed = container.format.name in ("mp3", "aac", "amr")  # from the bit rate, perhaps
    if stated and not guessed:
        container.seek(int(max(stated - 2, 0) * av.time_base))
    ends = (
        float((p.pts + (p.duration or 0)) * p.time_base)
        for p in container.demux()
        if p.pts is not None
    )
    found = max(ends, default=0) - start_of(container)
    if stated and not guessed and found < stated - max(2, stated / 50):
        raise EOFError(f"it should last {stated:.0f} seconds")
    return found if guessed or not stated else stated


def _ogg_duration(container: Any) -> float:
    """A stream's recorder writes Ogg files one after another, and time starts again in each."""
    stream, earlier, end = container.streams.audio[0], 0, 0
    for packet in container.demux(stream):
        if packet.pts is not None:
            earlier += end * (packet.pts < end - 1 / stream.time_base)
            end = packet.pts + (packet.duration or 0)
    return float((earlier + end) * stream.time_base) - start_of(container)


def strip_location(file: BinaryIO, mime_type: str) -> bytes:
    """The recording without the tags and tracks in which a phone notes where it was made."""
    if mime_type not in _WITH_PLACES:
        file.seek(0)
        return file.read()
    try:
        return _copy(file, _WITH_PLACES[mime_type])
    except MediaError:  # MP4 has no place for some codecs, such as a phone's AMR
        return _copy(file, "mov")


def _copy(file: BinaryIO, format: str) -> bytes:
    out = BytesIO()
    with opened(file) as source, av.open(out, "w", format) as copy:
        kept = [stream for stream in (video_stream(source), *source.streams.audio[:1]) if stream]
        copies = {stream.index: copy.add_stream_from_template(stream) for stream in kept}
        for packet in source.demux(kept):
            if packet.dts is not None:
                packet.stream = copies[packet.stream.index]
                copy.mux(packet)
    return out.getvalue()
