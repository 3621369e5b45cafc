"""Stores, their sessions, and the turns that are taken in them."""

from multimodal_kit.context import HistoryView
from multimodal_kit.context.entries import Outcome
from multimodal_kit.context.rows import HistoryMessage
from multimodal_kit.sessions._pauses import Decisions, DeferredCall
from multimodal_kit.sessions.session import Session
from multimodal_kit.sessions.store import Store
from multimodal_kit.sessions.turn import Turn, TurnOptions

__all__ = [
    "Decisions",
    "DeferredCall",
    "HistoryMessage",
    "HistoryView",
    "Outcome",
    "Session",
    "Store",
    "Turn",
    "TurnOptions",
]
