"""What a message matches among all that is out of view: assets, their sections, and messages.

`recall/ranking.py` gives the scores. This module says which of them are good enough, since each
thing that comes back costs its full price. `recall.py` then spends the allowance on them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from heapq import nlargest
from math import inf
from typing import NamedTuple

from multimodal_kit.assets import AssetRegistry
from multimodal_kit.context.entries import RecalledMessage
from multimodal_kit.context.index import SessionIndex, Source, rank
from multimodal_kit.errors import MultimodalKitError
from multimodal_kit.recall import Query, Ranking, SemanticRanker, best_stretch

# Scores that count as a match. About 1 is a perfect one; see `recall/ranking.py`.
# A longer message mentions more things in passing, so it needs a better match.
_BRIEF, _QUESTION, _STATEMENT = 0.3, 0.48, 0.8
_SAME_SUBJECT = 0.15  # for the document that the last turn was about
_WITH_MEANING = 1.5  # how much higher scores are with an embedder
_NEAR_BEST, _NEAR_BEST_PAGE = 0.45, 0.25  # shares of the best score, below which a match is noise
_BEATS_LATER_VERSION = 1.25
_MAX_ASSETS, _MAX_MESSAGES = 32, 4
_MESSAGE_LENGTH = 500
_HABIT_TURNS, _HABIT_SHARE = 5, 1 / 3  # of the answers that have a word, for it to be a habit
_RARE = 2  # passages


class Match(NamedTuple):
    score: float
    key: str
    words: tuple[str, ...]
    section: int | None = None
    """A page or a stretch, or `None` for the asset as a whole."""


class Matcher:
    """Matches one message. `is_candidate` says which assets may come back."""

    def __init__(
        self,
        index: SessionIndex,
        registry: AssetRegistry,
        meaning: SemanticRanker | None,
        shown_until: Mapping[str, float],
        is_candidate: Callable[[str], bool],
        last_use: Callable[[str], int],
    ) -> None:
        self._index, self._registry, self._meaning = index, registry, meaning
        self._shown_until, self._is_candidate, self._last_use = shown_until, is_candidate, last_use
        self._pictures = {
            key: text.corpus
            for key, info in index.infos.items()
            if info.kind == "image" and (text := index.read_text_of(key))
        }
        self.failure: str | None = None
        """The embedder's, after which keywords alone are matched."""

    async def rank_conversation(self, query: Query) -> Ranking:
        """Of messages, then names, then the text in pictures."""
        index = self._index
        sources = [
            Source(index.messages, self._registry.namespace.id),
            Source(index.names),
            *(Source(corpus, index.content_ids[key]) for key, corpus in self._pictures.items()),
        ]
        ranking = await self._rank(query, sources)
        habits = [self._is_habit(found) for found in ranking.strengths]
        if not all(habits):
            ranking.weights = [
                0 if it else w for w, it in zip(ranking.weights, habits, strict=True)
            ]
        return ranking

    async def assets(self, ranking: Ranking, *, has_named: bool) -> list[Match]:
        """The best first. Beside something named, a match must be better."""
        query = ranking.query
        found = self._assets(ranking, self._threshold(query, _STATEMENT if has_named else None))
        if has_named or query.is_brief or any(it.key not in self._shown_until for it in found):
            return found
        # A long preamble drowns the question, which may still turn on one rare word.
        question = query.last_question
        if not (1 < len(question.terms) < len(query.terms) and question.is_brief):
            return found
        alone = Ranking(question, ranking.corpora)
        counts = zip(alone.weights, map(len, alone.strengths), strict=True)
        alone.weights = [weight * (count <= _RARE) for weight, count in counts]
        best = self._assets(alone, _BRIEF)[:1]
        return found + [it for it in best if it.key not in self._shown_until]

    def messages(self, ranking: Ranking, start: int, asked: str) -> list[RecalledMessage]:
        """Excerpts of the messages before `start` that match, the best first."""
        corpus = self._index.messages
        scores = {
            passage: score
            for passage, score in (ranking.scores() if start else {}).items()
            if passage < len(corpus) and corpus.texts[passage] != asked
        }
        least = max(self._threshold(ranking.query), _NEAR_BEST * max(scores.values(), default=0))
        strong = (p for p, score in scores.items() if score >= least and corpus.places[p] < start)
        return [
            excerpt
            for hit in nlargest(_MAX_MESSAGES, strong, key=lambda p: (scores[p], p))
            for excerpt in self.with_answer(hit, ranking.query, ranking.words_in(hit))
        ]

    def with_answer(
        self, hit: int, query: Query, words: tuple[str, ...] = ()
    ) -> list[RecalledMessage]:
        """Excerpts of this passage of the messages, and of the answer that it got."""
        index, corpus = self._index, self._index.messages
        is_answered = index.roles[hit : hit + 2] == ["user", "assistant"]
        return [
            RecalledMessage(
                row=corpus.places[p],
                text=f"{index.place_of(p)}: {best_stretch(query, corpus.texts[p], _MESSAGE_LENGTH)}",
                words=words,
            )
            for p in range(hit, hit + 1 + is_answered)
        ]

    async def sections(
        self,
        query: Query,
        keys: Sequence[str],
        subjects: Collection[str],
        recent: Collection[str],
        most: int,
    ) -> list[Match]:
        """Pages and stretches of these assets. `subjects` are those that are surely asked about."""
        if not keys:
            return []
        index = self._index
        sources = [Source(index.text_of(key).corpus, index.content_ids[key]) for key in keys]
        ranking = await self._rank(query, sources)
        scores, best, found = ranking.scores(), dict[str, float](), list[Match]()
        ranked = nlargest(most, scores, key=scores.__getitem__)
        for passage in ranked:
            source, own = ranking.locate(passage)
            key, score = keys[source], scores[passage]
            least = self._threshold(query, _SAME_SUBJECT if key in recent else None)
            is_subject = key in subjects
            is_wanted = is_subject or best.setdefault(key, score) >= least
            if is_wanted and score >= _NEAR_BEST_PAGE * scores[ranked[0]] / (1 + is_subject):
                place = sources[source].corpus.places[own]
                found.append(Match(score + is_subject, key, ranking.words_in(passage), place))
        return found

    async def _rank(self, query: Query, sources: Sequence[Source]) -> Ranking:
        try:
            return await rank(query, sources, self._registry, self._meaning)
        except MultimodalKitError as error:
            self._meaning, self.failure = None, str(error)
            return await rank(query, sources, self._registry, None)

    def _threshold(self, query: Query, base: float | None = None) -> float:
        least = base or (
            _BRIEF if query.is_brief else _QUESTION if query.is_question else _STATEMENT
        )
        return least * (_WITH_MEANING if self._meaning else 1)

    def _is_habit(self, passages: Collection[int]) -> bool:
        """Whether only the assistant uses a word, and all the time, as in "I can help with that"."""
        roles, turns = self._index.roles, self._index.turns
        if any(p >= len(roles) or roles[p] != "assistant" for p in passages) or not passages:
            return False
        return len({turns[p] for p in passages}) >= max(_HABIT_TURNS, turns[-1] * _HABIT_SHARE)

    def _assets(self, ranking: Ranking, least: float) -> list[Match]:
        index, pictures = self._index, list(self._pictures)

        def described_by_own(passage: int) -> Sequence[tuple[str, float]]:
            source, own = ranking.locate(passage)
            key = pictures[source - 2] if source > 1 else index.named_keys[index.names.places[own]]
            return [(key, 1.0)]

        others = {p: described_by_own(p) for p in ranking.passages_from(len(index.messages))}
        scores, words = ranking.group_scores(index.assets_described(), others)
        strong = {
            k: score for k, score in scores.items() if score >= least and self._is_candidate(k)
        }
        best, matches = max(strong.values(), default=0), list[Match]()
        line_scores: dict[str, float] = {}
        # Of equals the latest is best, so pictures that were sent together are shown in their order.
        for key in sorted(strong, key=lambda key: (strong[key], self._last_use(key), key))[::-1]:
            if strong[key] < _NEAR_BEST * best or len(matches) == _MAX_ASSETS:
                break
            is_in_view = self._shown_until.get(key) == inf
            if is_in_view or not self._later_version_serves(key, scores, line_scores):
                matches.append(Match(strong[key], key, words(key)))
        return matches

    def _later_version_serves(
        self, key: str, scores: Mapping[str, float], taken: dict[str, float]
    ) -> bool:
        """Edits and screenshots share their words, so one must stand out from its line to come back."""
        lines = self._index.lines
        if not self._index.infos[key].tool:
            return False
        line = lines[key]
        if line not in taken:
            in_view = (other for other in self._shown_until if lines.get(other) == line)
            taken[line] = max((scores.get(other, 0) for other in in_view), default=0)
        if scores[key] <= taken[line] * _BEATS_LATER_VERSION:
            return True
        taken[line] = scores[key]
        return False
