"""The text in media, from OCR and transcription.

Engines are slow or paid for, so each reading is made once and kept with its asset. The window,
recall and `search_history` all use the same readings.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import starmap

from multimodal_kit import media, tracing
from multimodal_kit.assets import Asset, Derived
from multimodal_kit.context.convert.drawing import (
    MAX_TILES,
    EmbeddedPictures,
    ImageFrame,
    Pdf,
    Region,
    render,
    whole,
)
from multimodal_kit.errors import ConfigurationError, MultimodalKitError
from multimodal_kit.limits import MB
from multimodal_kit.messages import (
    IMAGE_TYPES,
    AreaTokens,
    Attachment,
    Finding,
    GenerateRequest,
    ImagePart,
    Message,
    ModelSettings,
    Reading,
)
from multimodal_kit.metering import UsageMeter
from multimodal_kit.protocols import (
    Captioner,
    Engine,
    OcrEngine,
    Transcriber,
    start_adapter,
)
from multimodal_kit.usage import Usage

ADD_OCR = "To send the text in it, add ocr=adapters.LocalOcr() to Agent(...) or prepare(...)."
ADD_TRANSCRIBER = (
    "To send its transcript, add transcriber=adapters.LocalTranscriber() to Agent(...) "
    "or prepare(...)."
)
FOR_OCR = ImageFrame(AreaTokens(max_pixels=4_000_000, max_side=2400), 2400)
_PIECE_SECONDS = 600  # bounds memory, and is within every provider's limit as FLAC
LINE_SECONDS = 15  # between the times in a transcript
_CAPTION_SIDE = 768
_CAPTION_PROMPT = "Describe this picture briefly: what is in it, its colours, and any words on it."
_CAPTION_SETTINGS = ModelSettings(max_output_tokens=300)
Span = tuple[float, float]
"""From one second to another."""
_TRANSCRIBED_AS_THEY_ARE = {f"audio/{it}" for it in ("wav", "mpeg", "mp4", "ogg", "flac", "webm")}
_SMALL_RECORDING = 10 * MB


def reading_name(engine: Engine, piece: object) -> str:
    return f"reading/{engine.id}/{piece}"


async def read_with(
    engine: Engine,
    asset: Asset,
    meter: UsageMeter,
    piece: object,
    read: Callable[[], Awaitable[Reading]],
) -> Reading:
    async def make() -> Derived:
        async with meter.conversions:
            meter.check_limits()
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

    return Reading.model_validate_json((await asset.derive(reading_name(engine, piece), make)).text)


async def ocr_of(
    asset: Asset,
    ocr: OcrEngine,
    meter: UsageMeter,
    page: int = 1,
    region: Region | None = None,
    pdf: Pdf | EmbeddedPictures | None = None,
) -> Reading:
    """The text in an image, on a page of a TIFF or of a PDF, or in a picture of another document."""

    async def read() -> Reading:
        lay_out, types = (
            partial(FOR_OCR.lay_out, max_tiles=4 * MAX_TILES),
            ["image/jpeg", "image/png"],
        )
        if pdf:
            tiles = await pdf.draw(page, lay_out, types, 8 * MB)
        else:
            tiles = await render(asset, lay_out(region or whole(asset)), types, 8 * MB, [page])
        return _joined_tiles([await ocr.read(tile) for tile in tiles])

    return await read_with(ocr, asset, meter, (page, *region) if region else page, read)


async def caption_of(asset: Asset, model: Captioner, meter: UsageMeter) -> str:
    """A sentence or two on what a picture shows, by a vision model."""

    async def read() -> Reading:
        await start_adapter(model)
        capabilities = model.capabilities
        if not capabilities.vision:
            raise ConfigurationError(f"The captioner {model.id} cannot see. Use a vision model.")
        layout = ImageFrame(capabilities.image_tokens, _CAPTION_SIDE).lay_out(whole(asset), 1)
        types = sorted(capabilities.input_types & IMAGE_TYPES)
        (image,) = await render(asset, layout, types, capabilities.max_image_bytes, [1])
        prompt = Message.user(ImagePart(key=asset.key), _CAPTION_PROMPT)
        response = await model.generate(
            GenerateRequest([prompt], {asset.key: image}, settings=_CAPTION_SETTINGS)
        )
        is_caption = response.finish_reason in ("stop", "length")
        return Reading(text=response.message.text.strip() * is_caption, usage=response.usage)

    return (await read_with(model, asset, meter, "caption", read)).text


async def transcript_of(
    asset: Asset, transcriber: Transcriber, meter: UsageMeter, seconds: Span | None = None
) -> Reading:
    """What is said in a recording or a video, or in a stretch of it. It has at least one segment.

    A stretch is cut from the whole transcript if there is one, and transcribed alone if not.
    """

    async def make() -> Derived:
        pieces = [await _piece(asset, transcriber, meter, span) for span in await _spans(asset)]
        if len(pieces) > 1:
            pieces = list(starmap(_with_own_speakers, enumerate(pieces, 1)))
        text = " ".join(piece.text.strip() for piece in pieces)
        return Derived(text=_joined(pieces, text).model_dump_json())

    name = reading_name(transcriber, 1)
    if seconds and seconds[1] - seconds[0] <= _PIECE_SECONDS and not await asset.derived(name):
        return await _piece(asset, transcriber, meter, seconds)
    reading = Reading.model_validate_json((await asset.derive(name, make)).text)
    if seconds is None:
        return reading
    inside = tuple(
        s
        for s in reading.segments
        if s.seconds and s.seconds[1] > seconds[0] and s.seconds[0] < seconds[1]
    )
    return reading.model_copy(update={"segments": inside, "text": " ".join(s.text for s in inside)})


async def transcribe_next_piece(asset: Asset, transcriber: Transcriber, meter: UsageMeter) -> bool:
    """Transcribe up to ten more minutes of a recording. Returns whether any are still left."""
    spans = await _spans(asset)
    left = [span for span in spans if not await asset.derived(reading_name(transcriber, span))]
    if left:
        await _piece(asset, transcriber, meter, left[0])
    return len(left) > 1


def _with_own_speakers(part: int, piece: Reading) -> Reading:
    """An engine names speakers afresh in each piece, so "A" in two pieces may be two people."""
    segments = tuple(
        s.model_copy(update={"speaker": f"{s.speaker} of part {part}"}) if s.speaker else s
        for s in piece.segments
    )
    return piece.model_copy(update={"segments": segments})


async def _spans(asset: Asset) -> list[Span]:
    duration = asset.info.duration or 0
    if duration <= _PIECE_SECONDS:
        return [(0.0, duration)]
    split = partial(media.split_audio, duration=duration, max_seconds=_PIECE_SECONDS)
    return await asset.process(split)


async def _piece(asset: Asset, transcriber: Transcriber, meter: UsageMeter, span: Span) -> Reading:
    async def read() -> Reading:
        info, data = asset.info, None
        is_small = info.mime_type in _TRANSCRIBED_AS_THEY_ARE and info.size <= _SMALL_RECORDING
        if is_small and span == (0, info.duration):
            data = await asset.process(partial(media.sendable_copy, mime_type=info.mime_type))
        if data:
            sound = Attachment(data, info.mime_type, duration=info.duration)
        else:
            sound = await asset.process(
                lambda file: media.encode_audio(file, "audio/flac", seconds=span)
            )
        return _timed(await transcriber.transcribe(sound), span)

    return await read_with(transcriber, asset, meter, span, read)


def timed_lines(reading: Reading) -> list[tuple[float, str]]:
    """A transcript in lines of some seconds each, with the second at which each starts.

    Where the engine tells speakers apart, a line also starts, with a name, at each change.
    """
    lines: list[tuple[float, list[str]]] = []
    speaker = None
    for segment in reading.segments:
        start = segment.seconds[0] if segment.seconds else 0
        if not lines or start - lines[-1][0] >= LINE_SECONDS or segment.speaker != speaker:
            speaker = segment.speaker
            lines.append((start, [f"Speaker {speaker}:"] if speaker else []))
        lines[-1][1].append(segment.text)
    return [(int(start), text) for start, said in lines if (text := " ".join(said).strip())]


def _timed(reading: Reading, span: tuple[float, float]) -> Reading:
    """A piece's reading, in the time of the whole recording."""
    start = span[0]
    segments = tuple(
        Finding(
            text=s.text.strip(),
            confidence=s.confidence,
            speaker=s.speaker,
            seconds=(start + s.seconds[0], start + s.seconds[1]),
        )
        for s in reading.segments
        if s.seconds
    )
    return reading.model_copy(
        update={"segments": segments or (Finding(text=reading.text.strip(), seconds=span),)}
    )


def _joined_tiles(readings: Sequence[Reading]) -> Reading:
    """One reading for overlapping tiles, in which a line that two of them hold stands once."""
    lines: list[str] = []
    for reading in readings:
        new = reading.text.splitlines()
        lines += new[next((n for n in (4, 3, 2, 1) if lines[-n:] == new[:n]), 0) :]
    return readings[0] if len(readings) == 1 else _joined(readings, "\n".join(lines))


def _joined(readings: Sequence[Reading], text: str) -> Reading:
    return Reading(
        text=text,
        segments=tuple(s for reading in readings for s in reading.segments if s.seconds),
        doubts=tuple(dict.fromkeys(doubt for reading in readings for doubt in reading.doubts)),
        usage=Usage.sum(reading.usage for reading in readings),
    )
