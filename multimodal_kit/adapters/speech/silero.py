"""Telling speech from other sound, with Silero VAD."""

from collections.abc import Callable
from typing import Any

from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.local.loading import Lazy

_CONTEXT = 64  # samples of the frame before, which the model wants again


def _load() -> Any:
    with needs_extra("voice", "Detecting speech"):
        from faster_whisper.vad import get_vad_model
    return get_vad_model().session


_model = Lazy(_load)


class SileroDetector:
    """The model that ships inside faster-whisper. One copy serves every microphone."""

    async def open(self) -> Callable[[bytes], float]:
        model = await _model.get()
        import numpy as np

        # faster-whisper's own wrapper forgets the model's state after each call.
        window = np.zeros((1, _CONTEXT + 512), np.float32)
        state = {name: np.zeros((1, 1, 128), np.float32) for name in "hc"}

        def probability(frame: bytes) -> float:
            window[0, :_CONTEXT] = window[0, -_CONTEXT:]
            window[0, _CONTEXT:] = np.frombuffer(frame, "<i2") / 32768
            speech, state["h"], state["c"] = model.run(None, {"input": window, **state})
            return float(speech.item())

        return probability
