"""Stores and their sessions."""

from multimodal_kit.sessions.session import Session
from multimodal_kit.sessions.store import Store
from multimodal_kit.sessions.turn import Turn

__all__ = ["Session", "Store", "Turn"]
