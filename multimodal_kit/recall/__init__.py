"""Search over a session's messages and the text of its assets."""

from multimodal_kit.recall.meaning import SemanticRanker, VectorCache
from multimodal_kit.recall.search import Corpus, Passage, search

__all__ = ["Corpus", "Passage", "SemanticRanker", "VectorCache", "search"]
