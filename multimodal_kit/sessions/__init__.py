"""Stores, their sessions, and the turns that are taken in them."""

from multimodal_kit.context import HistoryView
from multimodal_kit.context.entries import Outcome
from multimodal_kit.context.history import HistoryMessage
from multimodal_kit.sessions.session import Decisions, Session
from multimodal_kit.sessions.store import Store
from multimodal_kit.sessions.turn import Turn, TurnOptions

__all__ = [
    "Decisions",
    "HistoryMessage",
    "HistoryView",
    "Outcome",
    "Session",
    "Store",
    "Turn",
    "TurnOptions",
]
