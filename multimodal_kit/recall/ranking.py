"""Ranking passages against a query: by keywords (BM25) and, with an embedder, by meaning too.

A score is a share of what a perfect match would get, so that one threshold can tell a weak match
from a good one in any conversation. The index lives in memory alone. Only vectors are stored, with
the asset or the session that they were made from, so erasure and encryption cover them.
"""

import asyncio
import hashlib
from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from heapq import nlargest
from itertools import accumulate, compress
from math import dist, hypot, inf, log
from statistics import median

from multimodal_kit.assets import Derived
from multimodal_kit.messages import Attachment
from multimodal_kit.metering import UsageMeter
from multimodal_kit.protocols import Embedder
from multimodal_kit.recall.words import Query, Term, fold, stems, words_of

VectorCache = Callable[[str, Callable[[], Awaitable[Derived]]], Awaitable[Derived]]
"""Makes a value once under a name, as `Asset.derive` does."""

Groups = Sequence[tuple[str, float]]
"""What a passage describes, each with how surely, from 0 to 1."""

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.6  # BM25's k1 and b
_LONGEST = 2  # so that a rare word in a very long message is still a match
_PHRASE_WEIGHT, _PHRASE_CANDIDATES = 0.5, 30
_MEANING_WEIGHT = 1.0
_PIECE, _OVERLAP = 1000, 100  # characters; small embedders read no further
_BLOCK = 32  # pieces whose vectors are stored together
_PREFIX = 6
_MIN_INSIDE = 4  # letters that a word needs in order to be looked for inside others


class Corpus:
    """Passages that are erased together: one asset's text, or one session's messages.

    Each has a place, such as a page number. Passages are only ever added.
    """

    def __init__(self, *, grows: bool = False) -> None:
        self.places: list[int] = []
        self.texts: list[str] = []
        self.lengths = array("I")
        self.total_length = 0
        self.grows = grows
        self.vectors: dict[str, _Vectors] = {}
        self._postings: dict[str, array[int]] = {}  # by word: passage, count, passage, count...
        self._by_stem: dict[str, tuple[dict[str, list[str]], int]] = {}
        self._words: list[str] = []
        self._run_together: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.texts)

    def has_word(self, word: str) -> bool:
        return word in self._postings

    def add(self, place: int, text: str, *, from_ocr: bool = False) -> None:
        words = words_of(fold(text))
        if not words:
            return
        passage = len(self.texts)
        for word, count in Counter(words).items():
            if (postings := self._postings.get(word)) is None:
                postings = self._postings[word] = array("I")
                self._words.append(word)
            postings.append(passage)
            postings.append(count)
        if from_ocr:  # it often loses spaces, or finds some inside words
            self._run_together[passage] = "".join(words)
        self.places.append(place)
        self.texts.append(text)
        self.lengths.append(len(words))
        self.total_length += len(words)

    def counts(self, terms: Sequence[Term], language: str) -> list[dict[int, int]]:
        """For each term, how often each passage has it."""
        by_stem, found = self._stemmed(language), list[dict[int, int]]()
        for term in terms:
            counts: dict[int, int] = {}
            for word in by_stem.get(term.stem) or by_stem.get(_prefix(term.word), []):
                postings = self._postings[word]
                for passage, count in zip(postings[::2], postings[1::2], strict=True):
                    counts[passage] = counts.get(passage, 0) + count
            if len(term.word) >= _MIN_INSIDE:
                for passage, letters in self._run_together.items():
                    if passage not in counts and term.word in letters:
                        counts[passage] = 1
            found.append(counts)
        return found

    def is_stemmed(self, language: str) -> bool:
        """Whether few enough words are new that `counts` is quick."""
        return len(self._words) - self._by_stem.get(language, ({}, 0))[1] < 1000

    def _stemmed(self, language: str) -> dict[str, list[str]]:
        by_stem, done = self._by_stem.get(language, ({}, 0))
        if new := self._words[done:]:
            for word, stem in zip(new, stems(new, language), strict=True):
                by_stem.setdefault(stem, []).append(word)
                if prefix := _prefix(word):
                    by_stem.setdefault(prefix, []).append(word)
            self._by_stem[language] = by_stem, done + len(new)
        return by_stem


def _prefix(word: str) -> str:
    """For a long word with no stem in common: a typo, a compound, or a language with no stemmer."""
    return f"{word[:_PREFIX]}-" if len(word) >= _PREFIX and word.isalpha() else ""


class Ranking:
    """A query's matches in some corpora. Their passages are numbered in one run, in order."""

    def __init__(self, query: Query, corpora: Sequence[Corpus]) -> None:
        self.query, self.corpora = query, corpora
        self._starts = [0, *accumulate(map(len, corpora))]
        total = self._starts[-1]
        # A scan or a page is long beside a chat message, so each is held to its own kind's length.
        assets = [corpus for corpus in corpora if not corpus.grows]
        asset_length = sum(c.total_length for c in assets) / max(sum(map(len, assets)), 1)
        self.strengths: list[dict[int, float]] = [{} for _ in query.terms]
        """For each term, by passage: about 1 for one use in a passage of the usual length."""
        for corpus, start in zip(corpora, self._starts, strict=False):
            if not corpus:  # as most of a library's pictures are
                continue
            counted = corpus.counts(query.terms, query.language)
            usual = corpus.total_length / max(len(corpus), 1) if corpus.grows else asset_length
            for strengths, counts in zip(self.strengths, counted, strict=True):
                for passage, count in counts.items():
                    length = 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * corpus.lengths[passage] / usual
                    length = min(length, _LONGEST)
                    strength = count * (1 + _SATURATION) / (count + _SATURATION * length)
                    strengths[start + passage] = strength
        self.weights = _term_weights(query.terms, list(map(len, self.strengths)), total)
        self.nearness: dict[int, float] = {}
        """By passage, what its meaning adds to its score. `SemanticRanker` fills this in."""

    def locate(self, passage: int) -> tuple[int, int]:
        """The index of a passage's corpus, and its own index there."""
        corpus = bisect(self._starts, passage) - 1
        return corpus, passage - self._starts[corpus]

    def text(self, passage: int) -> str:
        corpus, index = self.locate(passage)
        return self.corpora[corpus].texts[index]

    def scores(self) -> dict[int, float]:
        """For each passage that matches at all. Words that stay side by side count for more."""
        scores = dict(self.nearness)
        for weight, strengths in zip(self.weights, self.strengths, strict=True):
            for passage, strength in strengths.items():
                scores[passage] = scores.get(passage, 0) + weight * strength
        if self.query.phrases:
            self._add_phrases(scores)
        return scores

    def passages_from(self, first: int) -> set[int]:
        """Those from this number on that match at all."""
        if first == self._starts[-1]:
            return set()
        return {p for found in (*self.strengths, self.nearness) for p in found if p >= first}

    def group_scores(
        self, first_groups: Sequence[Groups], other_groups: Mapping[int, Groups]
    ) -> tuple[dict[str, float], Callable[[str], tuple[str, ...]]]:
        """Scores for things that several passages describe, and the words that each one matches.

        The arguments give the groups of the first passages in order, and of the rest by number. A
        term counts once for a group, at its best, so that much talk does not outweigh apt talk.
        """
        scores, by_term, count = dict[str, float](), list[dict[str, float]](), len(first_groups)
        for weight, found in zip(
            [*self.weights, 1.0], [*self.strengths, self.nearness], strict=True
        ):
            best: dict[str, float] = {}
            by_term.append(best)
            for passage, strength in found.items():
                for group, share in (
                    first_groups[passage] if passage < count else other_groups[passage]
                ):
                    if strength * share > best.get(group, 0):
                        best[group] = strength * share
            for group, strength in best.items():
                scores[group] = scores.get(group, 0) + weight * strength
        return scores, lambda group: self._weightiest(group in best for best in by_term)

    def words_in(self, passage: int) -> tuple[str, ...]:
        """The query's words that this passage has."""
        return self._weightiest(passage in found for found in self.strengths)

    def _weightiest(self, is_found: Iterable[bool]) -> tuple[str, ...]:
        terms = compress(zip(self.weights, self.query.terms, strict=True), is_found)
        return tuple(term.word for weight, term in nlargest(5, terms) if weight)

    def _add_phrases(self, scores: dict[int, float]) -> None:
        weights = {t.word: w for t, w in zip(self.query.terms, self.weights, strict=True)}
        candidates = nlargest(_PHRASE_CANDIDATES, scores, key=scores.__getitem__)
        texts = {passage: " ".join(fold(self.text(passage)).split()) for passage in candidates}
        for first, second in self.query.phrases:
            having = [p for p, text in texts.items() if _has_phrase(text, f"{first} {second}")]
            share = _rarity(len(having), len(texts)) / _rarity(1, len(texts) or 1)
            gain = share * max(weights.get(first, 0), weights.get(second, 0), 0.2)
            for passage in having:
                scores[passage] += _PHRASE_WEIGHT * gain


def _has_phrase(text: str, phrase: str) -> bool:
    """A phrase that ends in a number, such as "table 2", is not found in "table 20"."""
    at = text.find(phrase)
    while (
        at >= 0 and phrase[-1].isdigit() and text[at + len(phrase) : at + len(phrase) + 1].isdigit()
    ):
        at = text.find(phrase, at + 1)
    return at >= 0


def _rarity(having: int, total: int) -> float:
    return log(1 + (total - having + 0.5) / (having + 0.5))


def _term_weights(terms: Sequence[Term], having: Sequence[int], total: int) -> list[float]:
    """Scaled so that a passage with one rare word of a one-word query scores about 1.

    A word that is nowhere counts against every passage, since the message is then partly about
    something else. The scale grows only as the root of the query's length: a long message may
    still turn on one word.
    """
    rarest = _rarity(1, max(total, 1))
    weights = [
        term.weight * min(_rarity(count, total) / rarest, 1)
        for term, count in zip(terms, having, strict=True)
    ]
    counted = (
        weight * (0.3 if term.is_fragment and not count else 1)
        for weight, term, count in zip(weights, terms, having, strict=True)
    )
    scale = max(hypot(*counted), 1)
    return [weight / scale for weight in weights]


class _Vectors:
    """One embedder's unit vectors for a corpus, whose passages are cut into pieces."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, int]] = []  # a passage, and an offset in it
        self.passages = 0
        self.made: list[array[float]] = []


class SemanticRanker:
    """Adds meaning to rankings. `allowance` bounds the pieces of text that it newly embeds."""

    def __init__(self, embedder: Embedder, meter: UsageMeter, allowance: float = inf) -> None:
        self._embedder, self._meter, self._allowance = embedder, meter, allowance
        self._queries: dict[str, Sequence[float]] = {}

    async def add_to(self, ranking: Ranking, caches: Sequence[VectorCache | None]) -> None:
        """Passages that are nearer to the query than most gain score.

        Nearness is judged against the median, because embedders differ widely in their cosines.
        """
        text, cosines, start = ranking.query.text, dict[int, float](), 0
        if not (text.strip() and any(ranking.corpora)):
            return
        if text not in self._queries:
            self._queries[text] = tuple((await self._embed([text]))[0])
        for corpus, cache in zip(ranking.corpora, caches, strict=True):
            if not corpus:
                continue
            vectors = await self._catch_up(corpus, cache)
            if len(vectors.made) > 4 * _BLOCK:
                found = await asyncio.to_thread(_cosines, self._queries[text], vectors)
            else:
                found = _cosines(self._queries[text], vectors)
            cosines |= {start + passage: cosine for passage, cosine in found.items()}
            start += len(corpus)
        if cosines:
            usual = median(cosines.values()) if len(cosines) > 2 else min(*cosines.values(), 0.2)
            above = ((p, (cosine - usual) / max(1 - usual, 0.01)) for p, cosine in cosines.items())
            ranking.nearness = {p: _MEANING_WEIGHT * near for p, near in above if near > 0.1}

    async def _catch_up(self, corpus: Corpus, cache: VectorCache | None) -> _Vectors:
        vectors = corpus.vectors.setdefault(self._embedder.id, _Vectors())
        for passage in range(vectors.passages, len(corpus)):
            starts = range(0, max(len(corpus.texts[passage]) - _OVERLAP, 1), _PIECE - _OVERLAP)
            vectors.pieces += [(passage, start) for start in starts]
        vectors.passages = len(corpus)
        while len(vectors.made) < len(vectors.pieces) and self._allowance > 0:
            first = len(vectors.made) // _BLOCK * _BLOCK
            pieces = vectors.pieces[first : first + _BLOCK]
            texts = [corpus.texts[passage][at : at + _PIECE] for passage, at in pieces]
            # A block that will grow is not stored, or each turn would leave another copy of it.
            is_final = len(texts) == _BLOCK or not corpus.grows
            known = vectors.made[first : first + _BLOCK]
            block = await self._block(texts, known, cache if is_final else None)
            vectors.made[first : first + len(block)] = block
        return vectors

    async def _block(
        self, texts: Sequence[str], known: Sequence["array[float]"], cache: VectorCache | None
    ) -> list["array[float]"]:
        async def make() -> Derived:
            self._allowance -= len(texts) - len(known)
            made = [*known, *await self._embed(texts[len(known) :])]
            return Derived([Attachment(b"".join(map(bytes, made)), "application/octet-stream")])

        digest = hashlib.sha256(ascii(texts).encode()).hexdigest()[:24]
        kept = await (cache(f"vectors/{self._embedder.id}/{digest}", make) if cache else make())
        data = kept.pieces[0].data
        size = len(data) // len(texts)
        return [array("f", data[at : at + size]) for at in range(0, len(data), size)]

    async def _embed(self, texts: Sequence[str]) -> list["array[float]"]:
        self._meter.check_limits()
        made = await self._embedder.embed(texts)
        self._meter.charge(made.usage)
        return [_unit(vector) for vector in made.vectors]


def _unit(vector: Sequence[float]) -> "array[float]":
    length = hypot(*vector) or 1
    return array("f", [value / length for value in vector])


def _cosines(wanted: Sequence[float], vectors: _Vectors) -> Mapping[int, float]:
    """Each passage's best. Between unit vectors the distance gives the cosine, in one call."""
    best: dict[int, float] = {}
    for (passage, _), vector in zip(vectors.pieces, vectors.made, strict=False):
        best[passage] = max(best.get(passage, -1), 1 - dist(wanted, vector) ** 2 / 2)
    return best
