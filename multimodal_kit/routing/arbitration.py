"""Choosing between engines' readings by confidence."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from multimodal_kit import tracing
from multimodal_kit._tasks import gather_or_cancel
from multimodal_kit.errors import ConfigurationError, LowConfidenceError, ProviderError
from multimodal_kit.messages import Attachment, Reading
from multimodal_kit.protocols import OcrEngine, Transcriber
from multimodal_kit.usage import Usage


class BestOf:
    """Several OCR engines, or several transcribers, as one.

    They are tried in order until one reaches `threshold`, or all at once with `parallel`. The most
    confident reading wins; one with no confidence counts as 0. Below the threshold, `below="best"`
    uses it and records a degradation, and `below="raise"` raises `LowConfidenceError`.
    """

    def __init__(
        self,
        *engines: OcrEngine | Transcriber,
        threshold: float = 0.8,
        below: Literal["best", "raise"] = "best",
        parallel: bool = False,
    ) -> None:
        if not engines or below not in ("best", "raise"):
            raise ConfigurationError(
                "BestOf needs at least one engine, and below='best' or 'raise'."
            )
        self.engines, self._parallel = engines, parallel
        self._threshold, self._below = threshold, below
        self.id = f"best-of:{'+'.join(engine.id for engine in engines)}@{threshold:g},{below}"

    async def read(self, image: Attachment) -> Reading:
        return await self._arbitrate(lambda engine: engine.read(image))

    async def transcribe(self, audio: Attachment, *, language: str | None = None) -> Reading:
        return await self._arbitrate(lambda engine: engine.transcribe(audio, language=language))

    async def _arbitrate(self, read: Callable[[Any], Awaitable[Reading]]) -> Reading:
        with tracing.span("arbitration", "route", threshold=self._threshold) as span:
            results = await self._candidates(read)
            failures = [(name, r) for name, r in results if isinstance(r, ProviderError)]
            readings = [(name, r) for name, r in results if isinstance(r, Reading)]
            span.attributes["candidates"] = [
                *({"engine": name, "confidence": r.confidence} for name, r in readings),
                *({"engine": name, "error": str(error)} for name, error in failures),
            ]
            if not readings:
                raise failures[-1][1]
            name, best = max(readings, key=lambda pair: pair[1].confidence or 0)
            doubts = [f"{engine} failed, so {name} read it: {error}" for engine, error in failures]
            usage = Usage.sum(reading.usage for _, reading in readings)
            if not self._is_enough(best):
                doubts.append(self._doubt(name, best, usage))
            span.attributes |= {"chosen": name, "reason": " ".join(doubts) or "the most confident"}
            return best.model_copy(update={"usage": usage, "doubts": (*best.doubts, *doubts)})

    async def _candidates(
        self, read: Callable[[Any], Awaitable[Reading]]
    ) -> Sequence[tuple[str, Reading | ProviderError]]:
        async def attempt(engine: OcrEngine | Transcriber) -> tuple[str, Reading | ProviderError]:
            try:
                return engine.id, await read(engine)
            except ProviderError as error:
                return engine.id, error

        if self._parallel:
            return await gather_or_cancel(map(attempt, self.engines))
        results = []
        for engine in self.engines:
            results.append(await attempt(engine))
            if self._is_enough(results[-1][1]):
                break
        return results

    def _is_enough(self, result: Reading | ProviderError) -> bool:
        return isinstance(result, Reading) and (result.confidence or 0) >= self._threshold

    def _doubt(self, name: str, best: Reading, usage: Usage) -> str:
        doubt = (
            f"The best reading, by {name}, has a confidence of {best.confidence or 0:.2f}, "
            f"below the threshold of {self._threshold:g}."
        )
        if self._below == "raise":
            error = LowConfidenceError(f"{doubt} Ask for a clearer file, or pass below='best'.")
            error.usage = usage
            raise error
        return doubt
