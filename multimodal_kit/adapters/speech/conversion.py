"""Changing audio's rate and container. Results are mono, 16-bit little-endian PCM."""

import io
import wave
from collections.abc import Iterator
from typing import BinaryIO

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import MediaError
from multimodal_kit.protocols.voice import SAMPLE_RATE

_BLOCK = SAMPLE_RATE // 10  # samples whose loudness is measured together


class Resampler:
    """Takes interleaved 16-bit PCM that is cut anywhere, even inside a sample."""

    def __init__(self, from_rate: int, to_rate: int, *, channels: int = 1) -> None:
        self._rate, self._width, self._rest = from_rate, 2 * channels, b""
        self._filter = None
        if (from_rate, channels) != (to_rate, 1):
            with needs_extra("av", "Resampling audio"):
                import av
            self._filter, self._frame = av.AudioResampler("s16", "mono", to_rate), av.AudioFrame

    def feed(self, pcm: bytes) -> bytes:
        pcm = self._rest + pcm
        samples = len(pcm) // self._width
        pcm, self._rest = pcm[: samples * self._width], pcm[samples * self._width :]
        if not (self._filter and pcm):
            return pcm
        frame = self._frame("s16", "mono" if self._width == 2 else "stereo", samples)
        frame.sample_rate = self._rate
        frame.planes[0].update(pcm)
        return b"".join(
            bytes(out.planes[0])[: 2 * out.samples] for out in self._filter.resample(frame)
        )


def wav(pcm: bytes, sample_rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()


def decode_audio(file: BinaryIO, sample_rate: int = SAMPLE_RATE) -> Iterator[bytes]:
    with needs_extra("av", "Decoding audio"):
        import av
    resampler = av.AudioResampler("s16", "mono", sample_rate)
    try:
        with av.open(file, "r") as container:
            if not container.streams.audio:
                raise MediaError("The file has no sound.")
            for frame in container.decode(audio=0):
                yield from (out.to_ndarray().tobytes() for out in resampler.resample(frame))
        yield from (out.to_ndarray().tobytes() for out in resampler.resample(None))
    except av.FFmpegError as error:
        raise MediaError(f"The recording cannot be decoded: {error.strerror}.") from error


def split_audio(file: BinaryIO, seconds: float) -> Iterator[bytes]:
    """Pieces at 16 kHz of `seconds` at most, each cut at the quietest moment of its last third."""
    blocks, held = int(seconds * SAMPLE_RATE) // _BLOCK, bytearray()
    for pcm in decode_audio(file):
        held += pcm
        while len(held) > 2 * _BLOCK * blocks:
            cut = 2 * (_quietest(held, blocks * 2 // 3, blocks) * _BLOCK + _BLOCK // 2)
            yield bytes(held[:cut])
            del held[:cut]
    yield bytes(held)


def _quietest(pcm: bytearray, first: int, end: int) -> int:
    import numpy as np

    samples = np.frombuffer(pcm[2 * _BLOCK * first : 2 * _BLOCK * end], "<i2")
    return first + int(np.abs(samples.reshape(-1, _BLOCK).astype(np.float32)).sum(1).argmin())
