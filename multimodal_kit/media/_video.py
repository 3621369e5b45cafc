"""The frames that stand for a video, found by seeking so that length costs little."""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import ceil
from typing import Any, BinaryIO, NamedTuple

from PIL import Image, ImageChops

from multimodal_kit.media._images import fit
from multimodal_kit.media._recordings import Span, opened, shown_size, start_of, video_stream
from multimodal_kit.messages import Attachment, Size

_PROBES, _MIN_STEP = 96, 0.25  # how closely scene changes are looked for
_SEEK_GAP = 2  # seconds; anything nearer is reached by decoding on
_PRINT = (96, 54)  # fine enough to tell two slides apart by one changed word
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
    frames, prints = list[Frame](), list[Image.Image]()
    with opened(file) as container:
        stream = video_stream(container)
        for time, frame in _frames_at(container, stream, times, 0 if interval else step / 2):
            mark = frame.to_image(width=_PRINT[0], height=_PRINT[1], interpolation="AREA")
            if not prints or _difference(prints[-1], mark) > _SAME:
                picture = _upright(frame, size(shown_size(stream, frame)))
                frames.append(
                    Frame(time, fit(picture, lossless=False, types=types, max_bytes=max_bytes))
                )
                prints.append(mark)
    kept = _most_distinct(prints, count)
    return Sample(
        [frames[index] for index in kept], len(kept) < len(frames) or step > (interval or step)
    )


def _frames_at(
    container: Any, stream: Any, times: Sequence[float], slack: float
) -> Iterator[tuple[float, Any]]:
    """The frame that shows at each time, or one that is up to `slack` seconds earlier."""
    origin = start_of(container)
    decoded: Iterator[Any] = container.decode(stream)
    shown, coming = None, next(decoded, None)
    for time in times:
        if coming is not None and _worth_seeking(stream, coming.time, origin + time):
            container.seek(int((origin + time) / stream.time_base), stream=stream)
            decoded = container.decode(stream)
            shown, coming = None, next(decoded, None)
            if coming is not None and coming.time >= origin + time - slack:
                yield max(coming.time - origin, 0), coming
                continue
        while coming is not None and (shown is None or coming.time <= origin + time + 1e-3):
            shown, coming = coming, next(decoded, None)
        if shown is not None:
            yield time, shown


def _worth_seeking(stream: Any, now: float, wanted: float) -> bool:
    """Not if the seek would land behind what is already decoded, as with few key frames."""
    if wanted - now <= _SEEK_GAP:
        return False
    entries = stream.index_entries
    found = entries.search_timestamp(int(wanted / stream.time_base)) if len(entries) else -1
    return bool(found < 0 or entries[found].timestamp * stream.time_base > now)


def _upright(frame: Any, size: Size) -> Image.Image:
    turns = round(frame.rotation / 90)
    width, height = size[::-1] if turns % 2 else size
    picture: Image.Image = frame.to_image(width=width, height=height, interpolation="AREA")
    return picture.rotate(90 * turns, expand=True) if turns else picture


def _difference(one: Image.Image, other: Image.Image) -> int:
    return sum(ImageChops.difference(one, other).convert("L").histogram()[_NOISE:])


def _most_distinct(prints: Sequence[Image.Image], count: int) -> list[int]:
    """Drop the frame that adds least to the one before it, until few enough are left."""
    kept = list(range(len(prints)))
    gains = [_difference(prints[index - 1], prints[index]) for index in kept[1:]]
    while len(kept) > count:
        # Between equals, thin out where frames are closest, so that they stay spread over time.
        least = min(range(len(gains)), key=lambda n: gains[n] ** 0.5 * (kept[n + 1] - kept[n]))
        del kept[least + 1], gains[least]
        if least < len(gains):
            gains[least] = _difference(prints[kept[least]], prints[kept[least + 1]])
    return kept
