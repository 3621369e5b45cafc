"""Ranking by meaning. Vectors are made once and kept with what they were made from."""

import asyncio
import hashlib
from array import array
from collections.abc import Awaitable, Callable, Iterable, Sequence
from math import dist, hypot

from multimodal_kit.assets import Derived
from multimodal_kit.messages import Attachment
from multimodal_kit.protocols import Embedder
from multimodal_kit.usage import Usage

VectorCache = Callable[[str, Callable[[], Awaitable[Derived]]], Awaitable[Derived]]
"""Makes a value once under a name, as `Asset.derive` does."""

_MAX_QUERY = 2000
_BATCH = 256  # bounds memory, and what is lost when a search is cut off


class SemanticRanker:
    def __init__(self, embedder: Embedder, charge: Callable[[Usage], None]) -> None:
        self._embedder, self._charge = embedder, charge

    async def rank(
        self, query: str, groups: Iterable[tuple[Sequence[str], VectorCache | None]]
    ) -> list[int]:
        """The indexes of all the groups' texts, nearest first."""
        wanted = await self._vectors([query[:_MAX_QUERY]], None)
        distances: list[float] = []
        for texts, keep in groups:
            for start in range(0, len(texts), _BATCH):
                vectors = await self._vectors(texts[start : start + _BATCH], keep)
                distances += await asyncio.to_thread(_distances, wanted, vectors)
        return await asyncio.to_thread(sorted, range(len(distances)), key=distances.__getitem__)

    async def _vectors(self, texts: Sequence[str], keep: VectorCache | None) -> bytes:
        async def make() -> Derived:
            made = await self._embedder.embed(texts)
            self._charge(made.usage)
            data = await asyncio.to_thread(lambda: b"".join(_unit(v) for v in made.vectors))
            return Derived([Attachment(data, "application/octet-stream")])

        digest = hashlib.sha256(ascii(texts).encode()).hexdigest()[:24]
        kept = await (keep(f"vectors/{self._embedder.id}/{digest}", make) if keep else make())
        return b"".join(piece.data for piece in kept.pieces)


def _unit(vector: Sequence[float]) -> bytes:
    length = hypot(*vector) or 1
    return array("f", [value / length for value in vector]).tobytes()


def _distances(wanted: bytes, vectors: bytes) -> list[float]:
    """Between unit vectors, distance ranks as the cosine does, and takes one call."""
    point, size = tuple(array("f", wanted)), len(wanted)
    return [dist(point, array("f", vectors[at : at + size])) for at in range(0, len(vectors), size)]
