"""Choose the frames that stand for a video, and make them look as a player shows them.

Frames are found by seeking, so a long video costs little more than a short one. Each is compared
with the last by a tiny copy, its thumbprint, so that a slide which stays up is sent once.
"""

import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from math import ceil
from typing import Any, BinaryIO, NamedTuple

from PIL import Image, ImageChops

from multimodal_kit.media._images import HDR_TRANSFERS, TURNS, fit, tone_mapped
from multimodal_kit.media._recordings import (
    Span,
    frame_rate,
    is_bare_stream,
    opened,
    shown_size,
    start_of,
    video_stream,
)
from multimodal_kit.messages import Attachment, Size

_PROBES, _MIN_STEP = 96, 0.25  # how closely scene changes are looked for
_SEEK_GAP = 2  # seconds; anything nearer is reached by decoding on
_THUMBPRINT = (96, 54)  # fine enough to tell two slides apart by one changed word
# The EXIF orientation that a display matrix stands for, by the signs of its first four terms.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_NOISE, _SAME = 14, 2  # levels that differ by chance; pixels that may differ in the same picture


class Frame(NamedTuple):
    seconds: float
    image: Attachment


class Sample(NamedTuple):
    frames: list[Frame]
    thinned: bool
    """There were more distinct frames than were allowed."""


def sample_frames(
    file: BinaryIO,
    *,
    seconds: Span,
    count: int,
    size: Callable[[Size], Size],
    interval: float | None = None,
    types: Collection[str] = ("image/jpeg",),
    max_bytes: int = 2**30,
) -> Sample:
    """Up to `count` upright frames with no near-duplicates, at an interval or by change of scene.

    `size` gives a frame's size from the video's.
    """
    start, end = seconds
    length = end - start
    step = max(interval, length / count) if interval else max(length / _PROBES, _MIN_STEP)
    times = [start + step * number for number in range(max(ceil(length / step - 1e-6), 1))]
    frames, thumbprints = list[Frame](), list[Image.Image]()
    with opened(file) as container:
        stream = video_stream(container)
        for time, frame in _frames_at(container, stream, times, 0 if interval else step / 2):
            thumbprint = _scaled(frame, _THUMBPRINT, "AREA")
            if not thumbprints or _difference(thumbprints[-1], thumbprint) > _SAME:
                picture = _as_shown(frame, size(shown_size(stream, frame)))
                frames.append(
                    Frame(time, fit(picture, lossless=False, types=types, max_bytes=max_bytes))
                )
                thumbprints.append(thumbprint)
    kept = _most_distinct(thumbprints, count)
    return Sample(
        [frames[index] for index in kept], len(kept) < len(frames) or step > (interval or step)
    )


def _frames_at(
    container: Any, stream: Any, times: Sequence[float], slack: float
) -> Iterator[tuple[float, Any]]:
    """The frame that shows at each time, or one that is up to `slack` seconds earlier."""
    origin = start_of(container)
    can_seek, decoded = not is_bare_stream(container), _timed_frames(container, stream)
    shown, coming = None, next(decoded, None)
    for time in times:
        if can_seek and coming is not None and _worth_seeking(stream, coming.time, origin + time):
            shown, (coming, decoded) = None, _seek(container, stream, origin + time)
            if coming is not None and coming.time >= origin + time - slack:
                yield max(coming.time - origin, 0), coming
                continue
        while coming is not None and (shown is None or coming.time <= origin + time + 1e-3):
            shown, coming = coming, next(decoded, None)
        if shown is not None:
            yield time, shown


def _seek(container: Any, stream: Any, time: float) -> tuple[Any, Iterator[Any]]:
    """The last key frame up to `time`, and the frames that follow it.

    A format with no index, such as a camcorder's MPEG-TS, lands past it and is tried further back.
    """
    for seconds_back in 0, 2, 8, 32:
        earlier = max(time - seconds_back, start_of(container) - 1)
        container.seek(int(earlier / stream.time_base), stream=stream)
        first = next(decoded := _timed_frames(container, stream), None)
        if first is not None and first.time <= time + 0.1:
            break
    return first, decoded


def _timed_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Frames that all have a time. One that the file gives none follows the one before."""
    is_bare, step, next_time = is_bare_stream(container), 1 / frame_rate(stream), 0.0
    for frame in container.decode(stream):
        if is_bare or frame.time is None:
            frame.time_base = stream.time_base
            frame.pts = round((next_time or start_of(container)) / stream.time_base)
        next_time = frame.time + step
        yield frame


def _worth_seeking(stream: Any, now: float, wanted: float) -> bool:
    """Not if the seek would land behind what is already decoded, as with few key frames."""
    if wanted - now <= _SEEK_GAP:
        return False
    entries = stream.index_entries
    found = entries.search_timestamp(int(wanted / stream.time_base)) if len(entries) else -1
    return bool(found < 0 or entries[found].timestamp * stream.time_base > now)


def _as_shown(frame: Any, size: Size) -> Image.Image:
    """Turned and mirrored as the file says, and in ordinary colours if it is HDR."""
    orientation = _orientation(frame)
    is_hdr = frame.color_trc in HDR_TRANSFERS
    method = _exact_scaling() if is_hdr else "AREA"
    picture = _scaled(frame, (size[1], size[0]) if orientation > 4 else size, method)
    if is_hdr:
        picture = tone_mapped(picture, int(frame.color_trc), int(frame.color_primaries))
    return picture.transpose(TURNS[orientation]) if orientation in TURNS else picture


def _scaled(frame: Any, size: Size, method: str | int) -> Image.Image:
    # PyAV keeps each thread's scaler. If that has threads of its own, a later fork() hangs on them.
    picture: Image.Image = frame.to_image(
        width=size[0], height=size[1], interpolation=method, threads=1
    )
    return picture


def _exact_scaling() -> int:
    """The quick way rounds down by two levels, which an HDR curve makes a tenth of the light."""
    from av.video.reformatter import Interpolation

    return Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def _orientation(frame: Any) -> int:
    """PyAV's `rotation` takes a mirrored picture, as from a front camera, for one upside down."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    terms = (0, b, c, 0) if abs(b) > abs(a) else (a, 0, 0, d)
    return _ORIENTATIONS.get(tuple((term > 0) - (term < 0) for term in terms), 1)


def _difference(one: Image.Image, other: Image.Image) -> int:
    return sum(ImageChops.difference(one, other).convert("L").histogram()[_NOISE:])


def _most_distinct(thumbprints: Sequence[Image.Image], count: int) -> list[int]:
    """Drop the frame that adds least to the one before it, until few enough are left."""
    kept = list(range(len(thumbprints)))
    gains = [_difference(thumbprints[index - 1], thumbprints[index]) for index in kept[1:]]
    while len(kept) > count:
        # Between equals, thin out where frames are closest, so that they stay spread over time.
        least = min(range(len(gains)), key=lambda n: gains[n] ** 0.5 * (kept[n + 1] - kept[n]))
        del kept[least + 1], gains[least]
        if least < len(gains):
            gains[least] = _difference(thumbprints[kept[least]], thumbprints[kept[least + 1]])
    return kept
