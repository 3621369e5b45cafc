"""A spoken reply."""

import re
from dataclasses import replace

from multimodal_kit import tracing
from multimodal_kit.agent.run import Run
from multimodal_kit.errors import ProviderError
from multimodal_kit.events import Event
from multimodal_kit.messages import (
    AudioPart,
    Degradation,
    GenerateResponse,
)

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
    speaker, text = run.agent.router.speaker_for(run.model), speakable(message.text)
    if speaker is None or not text:
        return response, _unspoken(run, "there is no speaker for this model, or nothing to say")
    try:
        with tracing.span(speaker.id, "convert", characters=len(text)) as span:
            made = await speaker.synthesize(
                text, voice=run.agent.settings.voice if run.agent.settings else None
            )
            span.attributes["usage"] = made.usage
    except ProviderError as error:
        return response, _unspoken(run, str(error))
    run.turn.charge(made.usage)
    voiced = message.model_copy(update={"parts": (*message.parts, AudioPart(key="speech"))})
    return replace(response, message=voiced, media={**response.media, "speech": made.media[0]}), []


def _unspoken(run: Run, cause: str) -> list[Event]:
    return [*run.degraded(Degradation(kind="fallback", reason=f"The reply is text only: {cause}"))]
