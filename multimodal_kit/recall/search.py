"""Finding passages by keyword and, with an embedder, by meaning too."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from multimodal_kit.recall import keywords
from multimodal_kit.recall.meaning import Keep, Meaning

_EXCERPT = 300
_FUSION = 20  # in reciprocal rank fusion, how far down a list still counts


@dataclass(frozen=True)
class Passage:
    where: str
    text: str


@dataclass(frozen=True)
class Shelf:
    """Passages that change together, and the place where their vectors are kept."""

    passages: Sequence[Passage]
    keep: Keep | None = None


async def search(
    query: str, shelves: Sequence[Shelf], meaning: Meaning | None, limit: int
) -> list[Passage]:
    """The best passages, each cut to the stretch that matters."""
    passages = [passage for shelf in shelves for passage in shelf.passages]
    rankings = [
        await asyncio.to_thread(keywords.rank, query, [passage.text for passage in passages])
    ]
    if meaning and passages and query.strip():
        vectors = [
            vector
            for shelf in shelves
            if shelf.passages
            for vector in await meaning.vectors(
                [passage.text for passage in shelf.passages], shelf.keep
            )
        ]
        rankings.append(await meaning.rank(query, vectors))
    scores: dict[int, float] = {}
    for ranking in rankings:
        for place, index in enumerate(ranking[: 4 * limit]):
            scores[index] = scores.get(index, 0) + 1 / (_FUSION + place)
    best = [passages[index] for index in sorted(scores, key=lambda index: -scores[index])[:limit]]
    return await asyncio.to_thread(
        lambda: [Passage(p.where, keywords.excerpt(query, p.text, _EXCERPT)) for p in best]
    )
