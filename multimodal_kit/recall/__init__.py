"""Ranking text against a message. Recall and `search_history` both stand on this.

It knows nothing of sessions or assets: `context/index.py` gives it their text.
"""

from multimodal_kit.recall.mentions import BLANK, Mentions, NamedPart, mentions_in
from multimodal_kit.recall.ranking import Corpus, Ranking, SemanticRanker, VectorCache
from multimodal_kit.recall.words import Query, best_stretch, fold

__all__ = [
    "BLANK",
    "Corpus",
    "Mentions",
    "NamedPart",
    "Query",
    "Ranking",
    "SemanticRanker",
    "VectorCache",
    "best_stretch",
    "fold",
    "mentions_in",
]
