import json
from decimal import Decimal

import httpx
import pytest
from openai.types import CreateEmbeddingResponse, EmbeddingCreateParams
from pydantic import TypeAdapter

from multimodal_kit import ProviderError
from multimodal_kit.adapters import OpenAIEmbedder

PARAMS = TypeAdapter(EmbeddingCreateParams)


def embedder(batches, **settings):
    """Each vector is its text's length, and they come back in reverse."""

    def handle(request):
        body = json.loads(request.content)
        assert PARAMS.validate_python(body).keys() == body.keys()
        batches.append(texts := body["input"])
        rows = [
            {"object": "embedding", "index": index, "embedding": [len(text)]}
            for index, text in enumerate(texts)
            if text != "dropped"
        ]
        usage = {"prompt_tokens": len(texts), "total_tokens": len(texts)}
        answer = CreateEmbeddingResponse(data=rows[::-1], model="m", object="list", usage=usage)
        return httpx.Response(200, json=answer.to_dict())

    client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
    return OpenAIEmbedder(api_key="key", http_client=client, **settings)


async def test_vectors_keep_their_order_across_batches_and_usage_is_summed():
    batches = []
    found = await embedder(batches, batch_size=20).embed(["x" * n for n in range(1, 51)])
    assert found.vectors == [[n] for n in range(1, 51)]
    assert sorted(map(len, batches)) == [10, 20, 20]
    assert (found.usage.total_tokens, found.usage.cost) == (50, Decimal("0.000001"))


async def test_long_texts_make_smaller_batches():
    batches = []
    await embedder(batches).embed(["字" * 8000] * 25)
    assert sorted(map(len, batches)) == [5, 10, 10]


async def test_no_texts_make_no_call_and_odd_ones_are_sendable():
    batches = []
    assert (await embedder(batches).embed([])).vectors == []
    await embedder(batches).embed(["", "\ud800"])
    assert batches == [[" ", "?"]]


async def test_a_missing_vector_is_an_error_that_reports_what_was_used():
    with pytest.raises(ProviderError, match="0 vectors for 1 texts") as caught:
        await embedder([], batch_size=1).embed(["dropped"])
    assert caught.value.usage.input_tokens == 1


def test_vectors_of_another_size_are_filed_apart():
    assert embedder([], dimensions=256).id != embedder([]).id
