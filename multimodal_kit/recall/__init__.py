"""Search over a session's messages and the text of its assets."""

from multimodal_kit.recall.meaning import Keep, Meaning
from multimodal_kit.recall.search import Passage, Shelf, search

__all__ = ["Keep", "Meaning", "Passage", "Shelf", "search"]
