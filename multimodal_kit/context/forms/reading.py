"""Text that an engine reads from media: paid for once, kept, and fenced."""

from collections.abc import Awaitable, Callable

from multimodal_kit import tracing
from multimodal_kit.assets import Asset, Derived
from multimodal_kit.context.forms.showing import Ask
from multimodal_kit.context.labels import fenced
from multimodal_kit.context.policy import Meter
from multimodal_kit.context.tokens import clip
from multimodal_kit.errors import MultimodalKitError
from multimodal_kit.messages import Attachment, Degradation, Reading
from multimodal_kit.protocols import Engine, Transcriber

ADD_OCR = "To send the text in it, add ocr=adapters.LocalOcr() to Agent(...) or prepare(...)."
ADD_TRANSCRIBER = (
    "To send its transcript, add transcriber=adapters.LocalTranscriber() to Agent(...) or "
    "prepare(...)."
)
FENCE_TOKENS = 40


async def read_with(
    engine: Engine, asset: Asset, meter: Meter, piece: str, read: Callable[[], Awaitable[Reading]]
) -> Reading:
    async def make() -> Derived:
        async with meter.reading:
            with tracing.span(engine.id, "convert", key=asset.key) as span:
                try:
                    reading = await read()
                except MultimodalKitError as error:
                    if error.usage:
                        meter.charge(error.usage)
                    raise
                span.attributes |= {"usage": reading.usage, "confidence": reading.confidence}
        meter.charge(reading.usage)
        return Derived(text=reading.model_dump_json(exclude_defaults=True))

    kept = await asset.derive(f"reading/{engine.id}/{piece}", make)
    return Reading.model_validate_json(kept.text)


async def transcript_of(asset: Asset, transcriber: Transcriber, meter: Meter) -> Reading:
    async def read() -> Reading:
        info = asset.info
        audio = Attachment(
            await asset.read(), info.mime_type, info.filename, duration=info.duration
        )
        return await transcriber.transcribe(audio)

    return await read_with(transcriber, asset, meter, "all", read)


def doubts(ask: Ask, reading: Reading) -> list[Degradation]:
    return [ask.degraded("text", doubt) for doubt in reading.doubts]


def fenced_within(ask: Ask, text: str, via: str, tokens: int) -> tuple[str, list[Degradation]]:
    """The fenced text, cut short if it must be, in which case the model and the caller are told."""
    kept = clip(text, tokens - FENCE_TOKENS)
    if len(kept) == len(text):
        return fenced(text, ask.asset.key, via), []
    reason = f"Only the first {len(kept):,} of {len(text):,} characters fit."
    return f"{fenced(kept, ask.asset.key, via)}\n[{reason}]", [ask.degraded("omitted", reason)]
