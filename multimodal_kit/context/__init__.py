"""From history to request: the budget, trimming, summaries and the media window."""

from multimodal_kit.context.history import EvictedRowsError, History, HistoryView
from multimodal_kit.context.policy import ContextPolicy, Target, input_budget
from multimodal_kit.context.prepare import Prepared, prepare
from multimodal_kit.context.rows import VIEW_TOOL

__all__ = [
    "VIEW_TOOL",
    "ContextPolicy",
    "EvictedRowsError",
    "History",
    "HistoryView",
    "Prepared",
    "Target",
    "input_budget",
    "prepare",
]
