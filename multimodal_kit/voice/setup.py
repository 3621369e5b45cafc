"""What stays the same for a whole conversation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from multimodal_kit.agent import Agent, RunOptions
from multimodal_kit.protocols import Speaker
from multimodal_kit.protocols.voice import Recognizer
from multimodal_kit.sessions import Session


@dataclass(frozen=True, kw_only=True)
class Setup:
    agent: Agent[Any]
    session: Session
    recognizer: Recognizer
    speakers: Sequence[Speaker]
    language: str | None
    voice: str | None
    output_rate: int | None
    keep_audio: bool
    options: RunOptions
