"""Finding passages by keyword and, with an embedder, by meaning too."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from multimodal_kit.recall import keywords
from multimodal_kit.recall.meaning import SemanticRanker, VectorCache

Passage = tuple[str, str]
"""Where it is, and its text. Plain tuples do not weigh on the garbage collector."""

_PIECE, _OVERLAP, _EXCERPT = 1500, 100, 300  # characters
_FUSION = 20  # in reciprocal rank fusion, how far down a list still counts


class Corpus(NamedTuple):
    """Passages that change together, and the place where their vectors are kept."""

    passages: Sequence[Passage]
    keep: VectorCache | None

    def pieces(self) -> list[Passage]:
        """They overlap a little, and each is short enough to embed."""
        return [
            (where, text[start : start + _PIECE])
            for where, text in self.passages
            if text.strip()
            for start in range(0, max(len(text) - _OVERLAP, 1), _PIECE - _OVERLAP)
        ]


async def search(
    query: str, shelves: Sequence[Corpus], meaning: SemanticRanker | None, limit: int
) -> list[Passage]:
    """The best passages, each cut to the stretch that matters."""
    cut = await asyncio.to_thread(lambda: [shelf.pieces() for shelf in shelves])
    pieces = [piece for each in cut for piece in each]
    rankings = [await asyncio.to_thread(keywords.rank, query, _texts(pieces))]
    if meaning and pieces and query.strip():
        groups = ((_texts(each), shelf.keep) for each, shelf in zip(cut, shelves, strict=True))
        rankings.append(await meaning.rank(query, groups))
    scores: dict[int, float] = {}
    for ranking in rankings:
        for place, index in enumerate(ranking[: 4 * limit]):
            scores[index] = scores.get(index, 0) + 1 / (_FUSION + place)
    best = [pieces[index] for index in sorted(scores, key=lambda index: -scores[index])[:limit]]
    return await asyncio.to_thread(
        lambda: [(where, keywords.excerpt(query, text, _EXCERPT)) for where, text in best]
    )


def _texts(passages: Iterable[Passage]) -> list[str]:
    return [text for _, text in passages]
