"""Text embeddings, with fastembed."""

import asyncio
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.local.weights import Lazy, cache_folder, download_folder
from multimodal_kit.errors import ConfigurationError, ProviderConnectionError
from multimodal_kit.messages import Embeddings
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from fastembed import TextEmbedding

_DEFAULT = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = "onnx/model.onnx"
_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_BATCH = 16  # texts are padded to the longest of their batch
_registering = threading.Lock()


class LocalEmbedder:
    """Embeds with all-MiniLM-L6-v2, or with any model in fastembed's own list."""

    def __init__(self, model: str = _DEFAULT, *, threads: int | None = None) -> None:
        self.id = f"local:{model}"
        self._name = model
        self._threads = threads
        self._model = Lazy(self._load)

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        """One vector for each text. What is past the model's length limit is ignored."""
        vectors: dict[int, list[float]] = {}
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        for start in range(0, len(texts), _BATCH):
            batch = by_length[start : start + _BATCH]
            model = await self._model.get()
            found = await asyncio.to_thread(_embed, model, [texts[index] for index in batch])
            vectors.update(zip(batch, found, strict=True))
        return Embeddings([vectors[index] for index in range(len(texts))], Usage.zero())

    def _load(self) -> "TextEmbedding":
        with needs_extra("embeddings", "Local embeddings"):
            from fastembed import TextEmbedding

        if self._name.lower() == _DEFAULT.lower():
            _register_default()
            folder = download_folder(_DEFAULT, [*_SETTINGS, _WEIGHTS])
            return TextEmbedding(
                _DEFAULT, str(folder), self._threads, specific_model_path=str(folder)
            )
        if not _is_listed(self._name):
            raise ConfigurationError(
                f"fastembed does not know the model {self._name!r}. "
                "fastembed.TextEmbedding.list_supported_models() lists those that it does."
            )
        try:
            return TextEmbedding(self._name, str(cache_folder() / "fastembed"), self._threads)
        except ValueError as error:
            raise ProviderConnectionError(
                f"{error} The first use of a model needs the network.", retryable=True
            ) from error


def _embed(model: "TextEmbedding", texts: list[str]) -> list[list[float]]:
    return [vector.tolist() for vector in model.embed(texts)]


def _is_listed(name: str) -> bool:
    from fastembed import TextEmbedding

    return any(name.lower() == m["model"].lower() for m in TextEmbedding.list_supported_models())


def _register_default() -> None:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    with _registering:
        if not _is_listed(_DEFAULT):
            TextEmbedding.add_custom_model(
                _DEFAULT,
                PoolingType.MEAN,
                normalization=True,
                sources=ModelSource(hf=_DEFAULT),
                dim=384,
                model_file=_WEIGHTS,
            )
