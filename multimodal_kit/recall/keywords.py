"""Ranking by keywords (BM25). There is no index: nothing to set up, to leak or to erase."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from math import log

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, kana, Han, Hangul
_WORDS = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_ENDING = re.compile(r"(?<=\w{4})(?:ing|ed|es|s)$|(?<=\w{3})s$")
_MAX_TERMS = 32
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


def fold(text: str) -> str:
    """Without case, accents or full-width forms."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize(
        "NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    ).casefold()


def terms(query: str) -> list[re.Pattern[str]]:
    """Words by their stems, and scripts that have no spaces by pairs of characters."""
    found = []
    for match in _WORDS.finditer(fold(query)):
        word = match[0]
        if match[1]:
            found += [a + b for a, b in pairwise(word)] or [word]
        else:
            stem = _ENDING.sub("", word)
            whole = "(?![a-z0-9])" if len(stem) < 3 or stem.isdigit() else ""
            found.append(rf"{stem}(?<![a-z0-9]{stem}){whole}")  # the literal first, for speed
    return [re.compile(term) for term in list(dict.fromkeys(found))[:_MAX_TERMS]]


def rank(query: str, texts: Sequence[str]) -> list[int]:
    """The indexes of the texts that match, best first."""
    folded = [fold(text) for text in texts]
    average = sum(map(len, folded)) / max(len(folded), 1) or 1
    scores: dict[int, float] = {}
    for term in terms(query):
        counts = {index: n for index, text in enumerate(folded) if (n := len(term.findall(text)))}
        rarity = log(1 + (len(texts) - len(counts) + 0.5) / (len(counts) + 0.5))
        for index, n in counts.items():
            length = 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * len(folded[index]) / average
            scores[index] = scores.get(index, 0) + rarity * n / (n + _SATURATION * length)
    return sorted(scores, key=lambda index: -scores[index])


def excerpt(query: str, text: str, length: int) -> str:
    """The stretch of the text that holds the most of the query's terms."""
    text = " ".join(text.split())
    if len(text) <= length:
        return text
    patterns = terms(query)

    def matched(start: int) -> int:
        stretch = fold(text[start : start + length])
        return sum(len(term.pattern) for term in patterns if term.search(stretch))

    starts = range(0, len(text) - length + length // 4, length // 4)
    best = max(map(matched, starts))
    start = [start for start in starts if matched(start) == best][:2][-1] if best else 0
    return f"{'…' * bool(start)}{text[start : start + length]}{'…' * (start + length < len(text))}"
