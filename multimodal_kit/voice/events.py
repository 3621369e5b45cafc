"""The states of a spoken conversation, and the events that it streams.

Every legal change of state is a row of `TRANSITIONS`, so the rules can be read in one place and an
illegal change fails at once. An event's JSON form is written by `model_dump_json()` and read by
`parse_voice_event`.
"""

from enum import StrEnum
from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from multimodal_kit._value import Value
from multimodal_kit.events import Event
from multimodal_kit.messages.deltas import Base64Bytes

# The states of a conversation.


class State(StrEnum):
    """Whose turn it is."""

    IDLE = "idle"
    LISTENING = "listening"
    """The user speaks, or their last words are still being recognised."""
    PROCESSING = "processing"
    """The model or a tool works, and nothing plays."""
    SPEAKING = "speaking"


Cause = Literal["speech", "no_words", "request", "audio", "tool", "done", "cancel"]
TRANSITIONS: dict[tuple[State, Cause], State] = {
    (State.IDLE, "speech"): State.LISTENING,
    (State.IDLE, "request"): State.PROCESSING,  # typed input, or decisions on tool calls
    (State.LISTENING, "request"): State.PROCESSING,
    (State.LISTENING, "no_words"): State.IDLE,
    (State.PROCESSING, "audio"): State.SPEAKING,
    (State.PROCESSING, "done"): State.IDLE,  # a failure, or a reply with nothing to say aloud
    (State.SPEAKING, "tool"): State.PROCESSING,  # all has played, and a tool still runs
    (State.SPEAKING, "done"): State.IDLE,  # the player has reached the end
    # Interruptions: by the user's voice, and by the application or typed input.
    (State.PROCESSING, "speech"): State.LISTENING,
    (State.SPEAKING, "speech"): State.LISTENING,
    (State.PROCESSING, "cancel"): State.IDLE,
    (State.SPEAKING, "cancel"): State.IDLE,
}


# Its events.


class StateChanged(Value):
    """The conversation has moved along a row of `TRANSITIONS`."""

    type: Literal["state_changed"] = "state_changed"
    previous: State
    state: State
    cause: Cause
    trace_id: str
    """The id of the exchange's trace. It is also the `request_id` of the exchange's turn."""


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
