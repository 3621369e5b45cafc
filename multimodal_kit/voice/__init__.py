"""Spoken conversations that can be interrupted."""

from multimodal_kit.protocols.voice import Recognizer, StreamingSpeaker, VoiceDetector
from multimodal_kit.voice.events import (
    ReplyAudio,
    SpeechEnded,
    SpeechStarted,
    StateChanged,
    StopPlayback,
    Transcript,
    VoiceEvent,
    parse_voice_event,
)
from multimodal_kit.voice.listening import TurnTaking
from multimodal_kit.voice.session import VoiceSession
from multimodal_kit.voice.states import TRANSITIONS, State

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
