"""Turn audio or video into what one model can take.

The best form that the model takes and that fits is used: the file itself, then its sound in
another format and some of its frames, then a transcript and the text in the frames. Each step
down is reported, and whatever is left out is also told to the model.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import ceil

from multimodal_kit import media
from multimodal_kit.context.convert.base import (
    OPENING_TOKENS,
    ConversionBuilder,
    ConversionRequest,
    ConvertedMedia,
    cached,
)
from multimodal_kit.context.convert.drawing import ImageFrame
from multimodal_kit.context.convert.readings import (
    ADD_OCR,
    ADD_TRANSCRIBER,
    FOR_OCR,
    LINE_SECONDS,
    read_with,
    timed_lines,
    transcript_of,
)
from multimodal_kit.context.entries import Excerpt
from multimodal_kit.context.labels import clock
from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.messages import Attachment, Reading

_FRAME_SIDE = 768  # many frames say more than large ones; `max_side` asks for more
_CAPTION_TOKENS = 8
_BYTES_PER_SECOND = {
    "audio/mpeg": 6_200,
    "audio/ogg": 4_500,
    "audio/flac": 32_000,
    "audio/wav": 32_100,
}


async def show_recording(request: ConversionRequest) -> ConvertedMedia:
    return await cached(request, _build)


async def _build(builder: ConversionBuilder) -> None:
    request, info = builder.request, builder.request.asset.info
    if request.excerpt:
        await _add_excerpt(builder, request.excerpt)
        return
    if lost := await request.asset.process(partial(media.unheard_sound, mime_type=info.mime_type)):
        builder.step_down("omitted", lost, note="without some of its sound")
    if request.view.seconds:
        builder.notes.append(
            f"{clock(request.view.seconds[0])} to {clock(request.view.seconds[1])}"
        )
    elif await _add_as_it_is(builder):
        return
    if info.kind == "audio":
        if not await _add_sound(builder, request.tokens):
            raise request.unsupported(ADD_TRANSCRIBER)
        return
    can_show = request.sees or request.target.ocr is not None
    heard = bool(info.has_audio) and await _add_sound(
        builder, request.tokens // 2 if can_show else request.tokens
    )
    if not (can_show or heard):
        raise request.unsupported(f"{ADD_OCR} {ADD_TRANSCRIBER}" if info.has_audio else ADD_OCR)
    if info.has_audio and not heard:
        builder.step_down(
            "omitted", f"Its sound was not sent. {ADD_TRANSCRIBER}", note="without its sound"
        )
    if can_show:
        await _add_frames(builder)
    elif not request.view.as_text:
        builder.step_down(
            "omitted", f"Its picture was not sent. {ADD_OCR}", note="without its picture"
        )


async def _add_as_it_is(builder: ConversionBuilder) -> bool:
    """Whether the model takes the file itself, which it then gets without its GPS tags."""
    request = builder.request
    info, capabilities = request.asset.info, request.target.capabilities
    rate = (
        capabilities.video_tokens_per_second
        if info.kind == "video"
        else capabilities.audio_tokens_per_second
    )
    cost = request.native_cost(info.mime_type, ceil((info.duration or 0) * rate), info.size)
    if cost is None:
        return False
    data = await request.asset.process(partial(media.sendable_copy, mime_type=info.mime_type))
    if data is None:
        return False
    copy = Attachment(data, info.mime_type, None, info.width, info.height, info.duration)
    builder.add(copy, cost=cost)
    return True


async def _add_sound(builder: ConversionBuilder, tokens: int) -> bool:
    """All of the sound if the model can hear it, else a transcript, else as much sound as fits."""
    request, (start, end) = builder.request, _span(builder.request)
    capabilities, transcriber = request.target.capabilities, request.target.transcriber
    taken = () if request.view.as_text else capabilities.input_types
    mime_type = next((each for each in _BYTES_PER_SECOND if each in taken), None)
    room = 0.0
    if mime_type:
        room = min(
            tokens / capabilities.audio_tokens_per_second,
            max(request.inline_room * 0.74, request.upload_room) / _BYTES_PER_SECOND[mime_type],
        )
    if transcriber and room < end - start:
        _add_transcript(
            builder,
            await transcript_of(
                request.asset, transcriber, request.target.meter, request.view.seconds
            ),
            tokens,
        )
        return True
    if mime_type is None or room < 1:
        return False
    stop = min(end, start + int(room)) if room < end - start else end
    sound = await request.asset.process(
        lambda file: media.encode_audio(file, mime_type, seconds=(start, stop))
    )
    cost = request.cost_of([sound])
    is_uploaded = len(sound.data) <= request.upload_room
    builder.add(sound, cost=cost._replace(inline_bytes=0) if is_uploaded else cost)
    if request.asset.kind == "audio" and not request.view.seconds:
        builder.step_down("converted", f"It was sent as {mime_type}.")
    if stop < end:
        note = f"sound up to {clock(stop)} only{request.how_to_see_more}"
        builder.step_down("omitted", f"The sound after {clock(stop)} did not fit.", note=note)
    return True


def _add_transcript(builder: ConversionBuilder, reading: Reading, tokens: int) -> None:
    request, (start, end) = builder.request, _span(builder.request)
    if not request.view.as_text:
        builder.step_down("text", "The model got the transcript.")
    if request.spoken and not request.view.seconds and text_tokens(reading.text) < tokens:
        builder.add_text(reading.text.strip() or "(silence)", None, reading.doubts, tokens)
        return
    lines = timed_lines(reading)
    is_brief = end - start <= 2 * LINE_SECONDS and not any(s.speaker for s in reading.segments)
    text = reading.text if is_brief else _with_times(lines)
    if request.recalls and not request.view.seconds and text_tokens(text) > tokens:
        sizes = accumulate(text_tokens(said) + _CAPTION_TOKENS for _, said in lines)
        count = bisect(list(sizes), min(OPENING_TOKENS, tokens // 4))
        if count < len(lines):
            text, builder.shown_until = _with_times(lines[:count]) or "…", lines[count][0]
            builder.step_down(
                "omitted",
                "Its transcript does not fit, so the model gets the start, and for each message "
                "the stretches that match.",
                note=f"too long to show whole, its start here{request.how_to_see_more}",
            )
    builder.add_text(text.strip() or "(no speech)", "transcript", reading.doubts, tokens)


async def _add_excerpt(builder: ConversionBuilder, excerpt: Excerpt) -> None:
    """The stretches of the transcript that recall chose."""
    request = builder.request
    if (transcriber := request.target.transcriber) is None:
        raise request.unsupported(ADD_TRANSCRIBER)
    lines = timed_lines(await transcript_of(request.asset, transcriber, request.target.meter))
    stretches = (
        _with_times([line for line in lines if start <= line[0] < end])
        for start, end in excerpt.seconds
    )
    builder.add_text("\n…\n".join(stretches), "transcript")
    which = "an even spread" if excerpt.spread else "the stretches that match"
    times = ", ".join(f"{clock(start)} to {clock(end)}" for start, end in excerpt.seconds)
    builder.step_down(
        "omitted",
        f"Of its transcript the model got {which}: {times}.",
        note=f"part of its transcript only, {which}{request.how_to_see_more}",
    )


def _with_times(lines: Sequence[tuple[float, str]]) -> str:
    return "\n".join(f"[{clock(at)}] {said}" for at, said in lines)


async def _add_frames(builder: ConversionBuilder) -> None:
    """As many distinct frames as fit, or the text in them for a model that cannot see."""
    request = builder.request
    info, policy = request.asset.info, request.target.policy
    capabilities = request.target.capabilities
    ocr = request.target.ocr if request.wants_ocr else None
    frame = ImageFrame(
        capabilities.image_tokens, min(request.frame.max_side, request.view.max_side or _FRAME_SIDE)
    )
    count: float = min(policy.max_frames, capabilities.max_frames)
    if request.sees:
        each = (
            capabilities.image_tokens.count(frame.fit((info.width or 1, info.height or 1)))
            + _CAPTION_TOKENS
        )
        count = min(
            count,
            capabilities.max_images * request.scale / 2,
            builder.tokens_left / (each * (1.5 if ocr else 1)),
        )
    sample = partial(
        media.sample_frames,
        seconds=_span(request),
        count=max(int(count), 1),
        interval=policy.frame_interval,
    )
    if request.sees:
        found = await request.asset.process(
            partial(
                sample,
                size=frame.fit,
                types=request.image_types,
                max_bytes=capabilities.max_image_bytes,
            )
        )
        builder.step_down("converted", f"The model got {len(found.frames)} of its frames.")
    else:
        found = await request.asset.process(partial(sample, size=FOR_OCR.fit))
        if not request.view.as_text:
            builder.step_down("text", "The model cannot see, so it got the text in its frames.")
    if found.thinned:
        builder.notes.append(f"some frames only{request.how_to_see_more}")
    last = ""
    for seconds, image in found.frames:
        if request.sees:
            builder.add(f"[frame at {clock(seconds)}]", image)
        if ocr:
            piece = seconds, image.width
            reading = await read_with(
                ocr, request.asset, request.target.meter, piece, partial(ocr.read, image)
            )
            if reading.text.strip() not in ("", last):
                builder.add_text(
                    last := reading.text.strip(), f"ocr at {clock(seconds)}", reading.doubts
                )
    if not builder.items:
        builder.add_text("(no text found)", "ocr")


def _span(request: ConversionRequest) -> tuple[float, float]:
    return request.view.seconds or (0, request.asset.info.duration or 0)
