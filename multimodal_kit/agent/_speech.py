"""Speech in an ordinary turn: a voice note as the prompt, and a reply that is spoken."""

import re
from collections.abc import Sequence
from dataclasses import replace

from multimodal_kit import tracing
from multimodal_kit.agent._run import Run
from multimodal_kit.context import labels
from multimodal_kit.errors import ProviderError, UnsupportedMediaError
from multimodal_kit.events import Event
from multimodal_kit.messages import (
    AudioPart,
    ContentPart,
    Degradation,
    GenerateResponse,
    Message,
    TextPart,
    View,
)
from multimodal_kit.protocols import Transcriber

_UNSPOKEN = (
    (r"```.*?(?:```|\Z)", " "),
    (r"!\[[^\[\]]{0,300}\]\([^()\s]{0,2000}\)", ""),
    (r"\[([^\[\]]{0,300})\]\([^()\s]{0,2000}\)", r"\1"),
    (r"https?://[!-~]+|\b(?:asset:[\w-]+|user_upload_\d+|gen_v\d+_[\w-]+|asset_[\w-]+)", ""),
    (r"(?m)^[ \t]{0,12}(?:#{1,6} |> |[-*+] |[-|: ]{3,}$)", ""),
    (r"\*{2,}|(?<![\d ])\*|\*(?![\d ])|`|~~|\b_+|_\b", ""),
    ("[\U0001f000-\U0001faff\u2600-\u27bf\ufe0f\u200d]", ""),  # emoji
    (r"[ \t|]+", " "),
)


def speakable(text: str) -> str:
    """The text without Markdown, code blocks, addresses and asset keys."""
    for pattern, replacement in _UNSPOKEN:
        text = re.sub(pattern, replacement, text, flags=re.DOTALL | re.ASCII)
    return text.strip()


async def with_speech(run: Run, response: GenerateResponse) -> tuple[GenerateResponse, list[Event]]:
    """A last response, with its text spoken if audio was asked for and the model gave none."""
    message = response.message
    if (
        "audio" not in run.modalities
        or message.tool_calls
        or any(p.type == "audio" for p in message.parts)
    ):
        return response, []
    speaker, text = run.config.router.speaker_for(run.model), speakable(message.text)
    if speaker is None or not text:
        return response, _unspoken(run, "there is no speaker for this model, or nothing to say")
    try:
        with tracing.span(speaker.id, "convert", characters=len(text)) as span:
            made = await speaker.synthesize(
                text, voice=run.config.settings.voice if run.config.settings else None
            )
            span.attributes["usage"] = made.usage
    except ProviderError as error:
        return response, _unspoken(run, str(error))
    run.turn.charge(made.usage)
    voiced = message.model_copy(update={"parts": (*message.parts, AudioPart(key="speech"))})
    return replace(response, message=voiced, media={**response.media, "speech": made.media[0]}), []


def _unspoken(run: Run, cause: str) -> list[Event]:
    return [*run.degraded(Degradation(kind="fallback", reason=f"The reply is text only: {cause}"))]


async def append_heard(run: Run, parts: Sequence[ContentPart]) -> list[Event]:
    """Append a message that holds audio. With no typed text, the transcript becomes the user's own
    words, which stay in history after the recording has left the window or been deleted."""
    config, assets = run.config, run.session.assets
    spoken = not any(part.type == "text" for part in parts)
    transcriber = config.router.transcriber_for(run.model)
    if config.keep_audio and not (spoken and transcriber):
        await run.session.append(Message.user(*parts))
        return []
    heard: list[ContentPart] = []
    steps: list[Degradation] = []
    try:
        if transcriber is None:
            from multimodal_kit.context.convert.readings import ADD_TRANSCRIBER

            raise UnsupportedMediaError(f"keep_audio=False needs a transcriber. {ADD_TRANSCRIBER}")
        for part in parts:
            if part.type != "audio":
                heard.append(part)
                continue
            standing, reasons = await _transcribed(run, transcriber, part, spoken)
            heard += standing
            steps += [Degradation(kind="text", reason=why, key=part.key) for why in reasons]
        await run.session.append(Message.user(*heard))
    finally:
        for part in () if config.keep_audio else parts:
            if part.type == "audio" and assets.home_of(part.key) is assets:
                await assets.delete(part.key)
    return [event for step in steps for event in run.degraded(step)]


async def _transcribed(
    run: Run, transcriber: Transcriber, part: AudioPart, spoken: bool
) -> tuple[list[ContentPart], list[str]]:
    """What stands in a recording's place, and the ways in which that is a step down."""
    hears = run.config.keep_audio and run.model.capabilities.hearing
    as_sound = hears and not (part.view and part.view.as_text)
    try:
        reading = await run.session.transcript(part.key, transcriber)
    except ProviderError as error:
        if not as_sound:
            raise
        return [part], [f"The model heard it, but history has no transcript: {error}"]
    words = reading.text.strip() or "(silence)"
    standing: list[ContentPart] = [
        TextPart(text=words if spoken else labels.fenced(words, part.key, "transcript"))
    ]
    if run.config.keep_audio:
        standing.append(part if as_sound else AudioPart(key=part.key, view=View(label_only=True)))
    return standing, [*([] if hears else ["The model got the transcript."]), *reading.doubts]
