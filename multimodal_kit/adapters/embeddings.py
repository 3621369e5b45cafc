"""Embeddings from OpenAI's API, or any server of it."""

import asyncio
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, Unpack

from multimodal_kit._tasks import gather_or_cancel
from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions, spending
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.messages import Embeddings
from multimodal_kit.net import Call
from multimodal_kit.usage import Usage

_BATCH_BYTES = 250_000  # a token is at least a byte, and OpenAI takes 300,000 in a request
_AT_ONCE = 4


class OpenAIEmbedder(HostedAdapter):
    """`dimensions` shortens the vectors, where the model can."""

    default_provider = "openai"

    def __init__(
        self,
        model: str = "text-embedding-3-small",
        *,
        dimensions: int | None = None,
        batch_size: int = 128,
        **settings: Unpack[HostedOptions],
    ) -> None:
        super().__init__(model, **settings)
        if batch_size < 1:
            raise ConfigurationError("batch_size must be 1 or more.")
        self._batch_size = batch_size
        self._fields: dict[str, Any] = {"model": model, "encoding_format": "float"}
        if dimensions:
            self._fields["dimensions"] = dimensions
            self.id += f"@{dimensions}"  # vectors are stored by id, and sizes must not mix

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        """One vector for each text, in order."""
        if isinstance(texts, str):
            raise TypeError("embed takes a list of texts. Pass [text].")
        slots = asyncio.Semaphore(_AT_ONCE)

        async def embed_batch(batch: list[str]) -> Sequence[Sequence[float]]:
            async with slots:
                found = await self._request(batch)
            used.append(found.usage)
            if len(found.vectors) != len(batch):
                raise ProviderError(
                    f"{self.id} gave {len(found.vectors)} vectors for {len(batch)} texts."
                )
            return found.vectors

        with spending() as used:
            batches = await gather_or_cancel(map(embed_batch, self._batches(texts)))
        return Embeddings([vector for batch in batches for vector in batch], Usage.sum(used))

    def _batches(self, texts: Sequence[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        size = 0
        for text in texts:
            data = text.encode(errors="replace") or b" "  # an empty text is refused
            if batch and (len(batch) == self._batch_size or size + len(data) > _BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(data.decode())
            size += len(data)
        if batch:
            yield batch

    async def _request(self, batch: list[str]) -> Embeddings:
        response = await self.service.send(
            Call("embeddings", json={**self._fields, "input": batch})
        )
        with response.reading() as data:
            if data.get("error"):
                raise self.service.failure(data)
            # Some servers leave a zero out.
            rows = sorted(
                ((row.get("index") or 0, row["embedding"]) for row in data["data"]),
                key=itemgetter(0),
            )
            tokens = (data.get("usage") or {}).get("prompt_tokens")
        vectors = [vector for _, vector in rows if isinstance(vector, list)]
        return Embeddings(vectors, await self.priced(Usage(input_tokens=tokens, output_tokens=0)))
