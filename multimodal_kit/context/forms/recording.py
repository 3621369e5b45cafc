"""Audio and video: as they are, as other sound and frames, or as a transcript."""

from functools import partial
from math import ceil

from multimodal_kit import media
from multimodal_kit.context.forms.keeping import Draft, kept
from multimodal_kit.context.forms.reading import (
    ADD_OCR,
    ADD_TRANSCRIBER,
    FOR_OCR,
    read_with,
    transcript_of,
)
from multimodal_kit.context.forms.showing import Ask, Showing
from multimodal_kit.context.labels import clock
from multimodal_kit.context.layout import Frame
from multimodal_kit.messages import Attachment, Reading

_FRAME_SIDE = 768  # many frames say more than large ones; `max_side` asks for more
_CAPTION_TOKENS = 8
_LINE_SECONDS = 15  # between the times in a transcript
_BYTES_PER_SECOND = {
    "audio/mpeg": 6_200,
    "audio/ogg": 4_500,
    "audio/flac": 32_000,
    "audio/wav": 32_100,
}


async def show_recording(ask: Ask) -> Showing:
    return await kept(ask, _build)


async def _build(draft: Draft) -> None:
    ask, info = draft.ask, draft.ask.asset.info
    if ask.view.seconds:
        draft.notes.append(f"{clock(ask.view.seconds[0])} to {clock(ask.view.seconds[1])}")
    elif await _add_as_it_is(draft):
        return
    if info.kind == "audio":
        if not await _add_sound(draft, ask.tokens):
            raise ask.unsupported(ADD_TRANSCRIBER)
        return
    can_show = ask.sees or ask.target.ocr is not None
    heard = bool(info.has_audio) and await _add_sound(
        draft, ask.tokens // 2 if can_show else ask.tokens
    )
    if not (can_show or heard):
        raise ask.unsupported(f"{ADD_OCR} {ADD_TRANSCRIBER}" if info.has_audio else ADD_OCR)
    if info.has_audio and not heard:
        draft.step_down(
            "omitted", f"Its sound was not sent. {ADD_TRANSCRIBER}", note="without its sound"
        )
    if can_show:
        await _add_frames(draft)
    elif not ask.view.as_text:
        draft.step_down(
            "omitted", f"Its picture was not sent. {ADD_OCR}", note="without its picture"
        )


async def _add_as_it_is(draft: Draft) -> bool:
    ask, info, able = draft.ask, draft.ask.asset.info, draft.ask.target.capabilities
    rate = able.video_tokens_per_second if info.kind == "video" else able.audio_tokens_per_second
    cost = ask.native_cost(info.mime_type, ceil((info.duration or 0) * rate), info.size)
    if cost:
        data = await ask.asset.process(partial(media.without_place, mime_type=info.mime_type))
        draft.add(
            Attachment(data, info.mime_type, None, info.width, info.height, info.duration),
            cost=cost,
        )
    return cost is not None


async def _add_sound(draft: Draft, tokens: int) -> bool:
    """All of the sound if the model can hear it, else a transcript, else as much sound as fits."""
    ask, (start, end) = draft.ask, _span(draft.ask)
    able, transcriber = ask.target.capabilities, ask.target.transcriber
    mime_type = next(
        (t for t in _BYTES_PER_SECOND if t in able.input_types and not ask.view.as_text), None
    )
    room = 0.0
    if mime_type:
        room = min(
            tokens / able.audio_tokens_per_second,
            ask.inline_room * 0.74 / _BYTES_PER_SECOND[mime_type],
        )
    if transcriber and room < end - start:
        _add_transcript(
            draft,
            await transcript_of(ask.asset, transcriber, ask.target.meter, ask.view.seconds),
            tokens,
        )
        return True
    if mime_type is None or room < 1:
        return False
    stop = min(end, start + int(room)) if room < end - start else end
    sound = await ask.asset.process(
        lambda file: media.encode_audio(file, mime_type, seconds=(start, stop))
    )
    draft.add(sound)
    if ask.asset.kind == "audio" and not ask.view.seconds:
        draft.step_down("converted", f"It was sent as {mime_type}.")
    if stop < end:
        note = f"sound up to {clock(stop)} only{ask.how_to_see_more}"
        draft.step_down("omitted", f"The sound after {clock(stop)} did not fit.", note=note)
    return True


def _add_transcript(draft: Draft, reading: Reading, tokens: int) -> None:
    ask, (start, end) = draft.ask, _span(draft.ask)
    if not ask.view.as_text:
        draft.step_down("text", "The model got the transcript.")
    if ask.spoken and not ask.view.seconds:
        draft.add_text(reading.text.strip() or "(silence)", None, reading.doubts, tokens)
        return
    text = (
        reading.text
        if end - start <= 2 * _LINE_SECONDS
        else "\n".join(f"[{clock(at)}] {said}" for at, said in timed_lines(reading))
    )
    draft.add_text(text.strip() or "(no speech)", "transcript", reading.doubts, tokens)


def timed_lines(reading: Reading) -> list[tuple[float, str]]:
    """A transcript in lines of some seconds each, with the second at which each starts."""
    lines: list[tuple[float, list[str]]] = []
    for segment in reading.segments:
        start = segment.seconds[0] if segment.seconds else 0
        if not lines or start - lines[-1][0] >= _LINE_SECONDS:
            lines.append((start, []))
        lines[-1][1].append(segment.text)
    return [(int(start), text) for start, said in lines if (text := " ".join(said).strip())]


async def _add_frames(draft: Draft) -> None:
    ask, info, policy = draft.ask, draft.ask.asset.info, draft.ask.target.policy
    able, ocr = ask.target.capabilities, ask.target.ocr if ask.wants_ocr else None
    frame = Frame(able.image_tokens, min(ask.frame.max_side, ask.view.max_side or _FRAME_SIDE))
    count: float = min(policy.max_frames, able.max_frames)
    if ask.sees:
        each = (
            able.image_tokens.count(frame.fit((info.width or 1, info.height or 1)))
            + _CAPTION_TOKENS
        )
        count = min(
            count, able.max_images * ask.scale / 2, draft.tokens_left / (each * (1.5 if ocr else 1))
        )
    sample = partial(
        media.sample_frames,
        seconds=_span(ask),
        count=max(int(count), 1),
        interval=policy.frame_interval,
    )
    if ask.sees:
        found = await ask.asset.process(
            partial(sample, size=frame.fit, types=ask.image_types, max_bytes=able.max_image_bytes)
        )
        draft.step_down("converted", f"The model got {len(found.frames)} of its frames.")
    else:
        found = await ask.asset.process(partial(sample, size=FOR_OCR.fit))
        if not ask.view.as_text:
            draft.step_down("text", "The model cannot see, so it got the text in its frames.")
    if found.thinned:
        draft.notes.append(f"some frames only{ask.how_to_see_more}")
    last = ""
    for seconds, image in found.frames:
        if ask.sees:
            draft.add(f"[frame at {clock(seconds)}]", image)
        if ocr:
            piece = seconds, image.width
            reading = await read_with(
                ocr, ask.asset, ask.target.meter, piece, partial(ocr.read, image)
            )
            if reading.text.strip() not in ("", last):
                draft.add_text(
                    last := reading.text.strip(), f"ocr at {clock(seconds)}", reading.doubts
                )
    if not draft.items:
        draft.add_text("(no text found)", "ocr")


def _span(ask: Ask) -> tuple[float, float]:
    return ask.view.seconds or (0, ask.asset.info.duration or 0)
