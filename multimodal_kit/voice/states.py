"""Who has the floor, as one table."""

from enum import StrEnum
from typing import Literal


class State(StrEnum):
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
