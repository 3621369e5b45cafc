"""What a spoken conversation streams. The JSON form is `model_dump_json()` and `parse_voice_event`."""

from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from multimodal_kit._value import Value
from multimodal_kit.events import Base64Bytes, Event
from multimodal_kit.voice.states import Cause, State


class StateChanged(Value):
    type: Literal["state_changed"] = "state_changed"
    previous: State
    state: State
    cause: Cause
    trace_id: str
    """Of the exchange's trace. It is also the `request_id` of the exchange's turn."""


class SpeechStarted(Value):
    """The user may have begun to speak. Utterances are numbered from 1."""

    type: Literal["speech_started"] = "speech_started"
    utterance: int


class SpeechEnded(Value):
    type: Literal["speech_ended"] = "speech_ended"
    utterance: int


class Transcript(Value):
    """An utterance's whole text so far. The final one is empty if there were no words."""

    type: Literal["transcript"] = "transcript"
    utterance: int
    text: str
    final: bool = False


class ReplyAudio(Value):
    """A fifth of a second at most, of mono 16-bit little-endian PCM. Replies are numbered from 1."""

    type: Literal["reply_audio"] = "reply_audio"
    reply: int
    data: Base64Bytes = Field(repr=False)
    sample_rate: int
    format: Literal["pcm_s16le"] = "pcm_s16le"
    end: float
    """Seconds into the reply's audio at which this chunk ends."""


class StopPlayback(Value):
    """The reply was interrupted: drop its audio, and report how much of it has played."""

    type: Literal["stop_playback"] = "stop_playback"
    reply: int


VoiceEvent = (
    StateChanged | SpeechStarted | SpeechEnded | Transcript | ReplyAudio | StopPlayback | Event
)


@cache
def _codec() -> TypeAdapter[VoiceEvent]:
    return TypeAdapter(Annotated[VoiceEvent, Field(discriminator="type")])


def parse_voice_event(line: str | bytes) -> VoiceEvent:
    """Read an event from its JSON form."""
    return _codec().validate_json(line)
