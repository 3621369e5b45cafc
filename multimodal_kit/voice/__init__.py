"""Spoken conversations that can be interrupted.

Start with `session`, the application's interface. `listening` cuts the microphone's audio into
utterances, `turn_taking` decides when the agent answers or is interrupted, and `speaking` reads its
reply aloud. All of it runs on the public methods of `Agent` and `Session`.
"""

from multimodal_kit.protocols.voice import Recognizer, StreamingSpeaker, VoiceDetector
from multimodal_kit.voice.events import (
    TRANSITIONS,
    ReplyAudio,
    SpeechEnded,
    SpeechStarted,
    State,
    StateChanged,
    StopPlayback,
    Transcript,
    VoiceEvent,
    parse_voice_event,
)
from multimodal_kit.voice.listening import TurnTaking
from multimodal_kit.voice.session import VoiceSession

__all__ = [
    "TRANSITIONS",
    "Recognizer",
    "ReplyAudio",
    "SpeechEnded",
    "SpeechStarted",
    "State",
    "StateChanged",
    "StopPlayback",
    "StreamingSpeaker",
    "Transcript",
    "TurnTaking",
    "VoiceDetector",
    "VoiceEvent",
    "VoiceSession",
    "parse_voice_event",
]
