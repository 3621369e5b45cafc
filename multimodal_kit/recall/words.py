"""From text to the terms that are matched, in any script.

Spaced words are matched by their stems. Chinese, Japanese, Korean and Thai are matched by pairs of
characters, which needs no dictionary. The language is judged for each message, so one conversation
may mix several.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import Stemmer

from multimodal_kit.recall.languages import (
    FUNCTION_WORDS,
    SMALL_TALK,
    UNSPACED_FILLERS,
    WORDS_FOR_PICTURES,
)

_HAN = "\u3400-\u9fff"
_UNSPACED = f"\u0e00-\u0e7f\u3041-\u30fa\u30fc{_HAN}\uac00-\ud7af"  # Thai, kana, Han and Hangul
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # whose vowel signs are not letters to `re`
_ASCII_WORDS = re.compile(r"[a-z0-9]+")
_LONG_NUMBER = re.compile(r"(?<=[a-z])\d{3,}$")
_ACCENTS = re.compile("[\u0300-\u036f\u064b-\u0652]+")
_QUESTION_MARKS = "?؟"
_AFTERTHOUGHT = 0.4
_BRIEF = 6
_MAX_TERMS = 48
_MAX_QUERY = 1000  # characters from each end of a long message, where its question is
_SCRIPTS = {"CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic", "DEVANAGARI": "hindi"}


@cache
def _pattern(source: str) -> re.Pattern[str]:
    """Compiled on first use: wide ranges of characters take milliseconds."""
    return re.compile(source)


def fold(text: str) -> str:
    """Without case, accents or full-width forms."""
    if text.isascii():
        return text.lower()
    # Russian's short i is a letter of its own, which the stemmer needs.
    apart = unicodedata.normalize("NFKD", text.casefold()).replace("и\u0306", "й")
    return unicodedata.normalize("NFC", _ACCENTS.sub("", apart))


def words_of(folded: str) -> list[str]:
    """The words that a text is indexed by."""
    if folded.isascii():
        return _ASCII_WORDS.findall(folded)
    words = _spaced_words(folded)
    for run in _pattern(f"[{_UNSPACED}]+").findall(folded):
        words += [*map("".join, pairwise(run)), *_lone_characters(run)]
    return words


def _spaced_words(folded: str) -> list[str]:
    if folded.isascii():
        return _ASCII_WORDS.findall(folded)
    return _pattern(f"(?:[^\\W_{_UNSPACED}]|[{_INDIC}])+").findall(folded)


def _lone_characters(run: str) -> list[str]:
    """A Han character can be a whole word, and so can the first syllable of a Korean one."""
    is_korean = "\uac00" <= run[0] <= "\ud7af"
    return [run[0]] if is_korean or len(run) == 1 else _pattern(f"[{_HAN}]").findall(run)


@cache
def _function_words(language: str) -> frozenset[str]:
    return frozenset(fold(FUNCTION_WORDS[language]).split())


@cache
def _small_talk() -> frozenset[str]:
    return frozenset(fold(SMALL_TALK + WORDS_FOR_PICTURES).split())


def stems(words: Sequence[str], language: str) -> list[str]:
    found: list[str] = Stemmer.Stemmer(language, 0).stemWords(words)  # one is not thread-safe
    return found


class Term(NamedTuple):
    word: str
    stem: str
    weight: float = 1
    is_fragment: bool = False
    """Characters from a run with no spaces, which may straddle two words and so mean nothing."""


@dataclass(frozen=True)
class Query:
    text: str
    language: str
    terms: Sequence[Term]
    """Empty for small talk."""
    phrases: Sequence[tuple[str, str]]
    """The pairs of its words that stand side by side."""

    @classmethod
    def of(
        cls,
        text: str,
        is_known: Callable[[str], bool] = lambda word: False,
        *,
        keep_all_if_none: bool = False,
    ) -> "Query":
        """`is_known` says whether the conversation has a word, which settles a doubtful language.

        With `keep_all_if_none`, small talk is searched for as it is, as a search should do.
        """
        if len(text) > 2 * _MAX_QUERY:
            text = f"{text[:_MAX_QUERY]}\n{text[-_MAX_QUERY:]}"
        folded = fold(text)
        words = _spaced_words(folded)
        language, ignored = _language_of(words, is_known)
        kept = [w for w in dict.fromkeys(words) if w not in ignored and w not in _small_talk()]
        # "FY2021" is "fiscal 2021" elsewhere.
        kept += [n for word in kept if not word.isdigit() for n in _LONG_NUMBER.findall(word)]
        if keep_all_if_none and not kept:
            kept = list(dict.fromkeys(words))
        # What follows the question mark mostly says how to answer.
        asked = set(_spaced_words(folded[: max(map(folded.rfind, _QUESTION_MARKS)) + 1]) or kept)
        asked.update(n for word in list(asked) for n in _LONG_NUMBER.findall(word))
        by_stem: dict[str, Term] = {}
        for word, stem in zip(kept, stems(kept, language), strict=True):
            by_stem.setdefault(stem, Term(word, stem, 1 if word in asked else _AFTERTHOUGHT))
        terms = [*by_stem.values(), *(() if folded.isascii() else _fragments(folded))]
        if len(terms) > _MAX_TERMS:
            terms = terms[: _MAX_TERMS // 2] + terms[-_MAX_TERMS // 2 :]
        phrases = [pair for pair in dict.fromkeys(pairwise(words)) if set(pair) <= set(kept)]
        return cls(text, language, terms, phrases[:_MAX_TERMS])

    @property
    def is_question(self) -> bool:
        return any(mark in fold(self.text) for mark in _QUESTION_MARKS)

    @property
    def last_question(self) -> "Query":
        """The last sentence that asks something, without all that leads up to it."""
        asked = fold(self.text)
        asked = asked[: max(map(asked.rfind, _QUESTION_MARKS)) + 1]
        return Query.of(_pattern(r"[.!?]\s|[\n。।]").split(asked)[-1])

    @property
    def is_follow_up(self) -> bool:
        """It has no subject of its own and yet wants something, as "why?" does and "thanks" does not."""
        words = set(_spaced_words(fold(self.text)))
        is_request = bool(words) and words.isdisjoint(_small_talk())
        return not self.terms and (self.is_question or is_request)

    @property
    def is_brief(self) -> bool:
        return self.size <= _BRIEF

    @property
    def size(self) -> float:
        """About how many different things it speaks of."""
        return sum(term.weight / (1 + 2 * term.is_fragment) for term in self.terms)


def _language_of(words: Sequence[str], is_known: Callable[[str], bool]) -> tuple[str, set[str]]:
    """The language with the most of these words, and those among them that are only grammar."""
    hits = {name: _function_words(name).intersection(words) for name in FUNCTION_WORDS}
    most = max(map(len, hits.values()))
    likely = [name for name, found in hits.items() if len(found) == most]
    script = unicodedata.name(words[0][0], "").partition(" ")[0] if words else ""
    if not most and script in _SCRIPTS:
        return _SCRIPTS[script], set()
    if len(likely) > 1:
        likely.sort(key=lambda name: -sum(map(is_known, _function_words(name))))
    return likely[0], set(hits[likely[0]])


def _fragments(folded: str) -> Iterable[Term]:
    fillers = _pattern("|".join(sorted(UNSPACED_FILLERS.split(), key=len, reverse=True)))
    found: dict[str, Term] = {}
    for run in _pattern(f"[{_UNSPACED}]+").findall(fillers.sub(" ", folded)):
        if _pattern("[\u3041-\u3096]{1,2}").fullmatch(run):
            continue  # what is left of a Japanese ending
        found |= {pair: Term(pair, pair, 1, True) for pair in map("".join, pairwise(run))}
        weight = 1 if len(run) == 1 else 0.5
        found |= {one: Term(one, one, weight, len(run) > 1) for one in _lone_characters(run)}
    return found.values()


def best_stretch(query: Query, text: str, length: int) -> str:
    """The stretch of the text that holds the most of the query's terms."""
    text = " ".join(text.split())
    if len(text) <= length:
        return text
    roots = [term.stem if term.stem in term.word else term.stem[:-1] for term in query.terms]

    def matched(start: int) -> int:
        stretch = fold(text[start : start + length])
        return sum(len(root) for root in roots if root in stretch)

    scores = {at: matched(at) for at in range(0, len(text) - length + length // 4, length // 4)}
    best = max(scores.values())
    # The second of the best stretches has the match further from its end than the first has.
    start = [at for at, score in scores.items() if score == best][:2][-1] if best else 0
    return f"{'…' * bool(start)}{text[start : start + length]}{'…' * (start + length < len(text))}"
