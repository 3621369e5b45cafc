"""Ranking by meaning. Vectors are made once and kept with what they were made from."""

import asyncio
import hashlib
from array import array
from collections.abc import Awaitable, Callable, Sequence
from math import hypot
from operator import mul

from multimodal_kit.assets import Derived
from multimodal_kit.messages import Attachment
from multimodal_kit.protocols import Embedder
from multimodal_kit.usage import Usage

Keep = Callable[[str, Callable[[], Awaitable[Derived]]], Awaitable[Derived]]
"""Makes a value once under a name, as `Asset.derive` does."""

_MAX_TEXT = 2000


class Meaning:
    def __init__(self, embedder: Embedder, charge: Callable[[Usage], None]) -> None:
        self._embedder, self._charge = embedder, charge

    async def vectors(
        self, texts: Sequence[str], keep: Keep | None = None
    ) -> list[Sequence[float]]:
        async def make() -> Derived:
            made = await self._embedder.embed([text[:_MAX_TEXT] for text in texts])
            self._charge(made.usage)
            return Derived(
                [Attachment(_unit(vector), "application/octet-stream") for vector in made.vectors]
            )

        digest = hashlib.sha256(ascii(texts).encode()).hexdigest()[:24]
        kept = await (keep(f"vectors/{self._embedder.id}/{digest}", make) if keep else make())
        return [array("f", piece.data) for piece in kept.pieces]

    async def rank(self, query: str, vectors: Sequence[Sequence[float]]) -> list[int]:
        """The indexes of all the vectors, nearest first."""
        (wanted,) = await self.vectors([query])
        return await asyncio.to_thread(
            sorted, range(len(vectors)), key=lambda i: -sum(map(mul, wanted, vectors[i]))
        )


def _unit(vector: Sequence[float]) -> bytes:
    length = hypot(*vector) or 1
    return array("f", [value / length for value in vector]).tobytes()
