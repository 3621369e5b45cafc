"""A voice note as the prompt."""

from collections.abc import Sequence

from multimodal_kit.agent.run import Run
from multimodal_kit.context import labels
from multimodal_kit.context.forms.reading import ADD_TRANSCRIBER, transcript_of
from multimodal_kit.errors import ProviderError, UnsupportedMediaError
from multimodal_kit.events import Event
from multimodal_kit.messages import (
    AudioPart,
    ContentPart,
    Degradation,
    Message,
    TextPart,
    View,
)
from multimodal_kit.protocols import Transcriber


async def append_heard(run: Run, parts: Sequence[ContentPart]) -> list[Event]:
    """Append a message that holds audio. With no typed text, the transcript becomes the user's own
    words, which stay in history after the recording has left the window or been deleted."""
    agent, assets = run.agent, run.session.assets
    spoken = not any(part.type == "text" for part in parts)
    transcriber = agent.router.transcriber_for(run.model)
    if agent.keep_audio and not (spoken and transcriber):
        await run.session.append(Message.user(*parts))
        return []
    heard: list[ContentPart] = []
    steps: list[Degradation] = []
    try:
        if transcriber is None:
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
        for part in () if agent.keep_audio else parts:
            if part.type == "audio" and assets.home_of(part.key) is assets:
                await assets.delete(part.key)
    return [event for step in steps for event in run.degraded(step)]


async def _transcribed(
    run: Run, transcriber: Transcriber, part: AudioPart, spoken: bool
) -> tuple[list[ContentPart], list[str]]:
    """What stands in a recording's place, and the ways in which that is a step down."""
    hears = run.agent.keep_audio and run.model.capabilities.hearing
    as_sound = hears and not (part.view and part.view.as_text)
    try:
        reading = await transcript_of(await run.session.assets.get(part.key), transcriber, run.turn)
    except ProviderError as error:
        if not as_sound:
            raise
        return [part], [f"The model heard it, but history has no transcript: {error}"]
    words = reading.text.strip() or "(silence)"
    standing: list[ContentPart] = [
        TextPart(text=words if spoken else labels.fenced(words, part.key, "transcript"))
    ]
    if run.agent.keep_audio:
        standing.append(part if as_sound else AudioPart(key=part.key, view=View(label_only=True)))
    return standing, [*([] if hears else ["The model got the transcript."]), *reading.doubts]
