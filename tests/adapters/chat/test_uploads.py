import asyncio
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from multimodal_kit.messages import Attachment, DocumentPart, GenerateRequest, Message
from tests.adapters.chat.fakes import FAKES

pytestmark = pytest.mark.parametrize("fake", FAKES)


class Copies(dict):
    async def get(self, host):
        found = super().get(host.account)
        await asyncio.sleep(0)
        return found

    async def put(self, host, file):
        self[host.account] = file


def asking(**sizes):
    media = {
        key: Attachment(b"%PDF" + bytes(size), "application/pdf", "private.pdf", uploads=Copies())
        for key, size in sizes.items()
    }
    return GenerateRequest([Message.user("Read.", *(DocumentPart(key=k) for k in sizes))], media)


async def test_only_what_is_too_big_is_uploaded_unasked(fake):
    server = fake()
    await server.adapter.generate(asking(big=5000, small=50))
    assert server.uploads == 0
    server.adapter.capabilities = replace(server.adapter.capabilities, max_request_bytes=3000)
    await server.adapter.generate(asking(small=50, big=5000))
    (stored,) = server.files.values()
    assert bytes(5000) in stored
    assert b"private" not in stored
    assert len(server.requests[-1].content) < 3000


async def test_a_file_is_uploaded_once_for_each_credential(fake):
    request, first, second = asking(a=9), fake(upload=True), fake(upload=True, api_key="another")
    for server in (first, second, first, second):
        await server.adapter.generate(request)
    assert (first.uploads, second.uploads) == (1, 1)


async def test_a_file_is_uploaded_again_after_expiry_or_a_miss(fake):
    request, server = asking(a=9, b=9), fake(upload=True)
    await server.adapter.generate(request)
    copies, account = request.media["a"].uploads, server.adapter.account
    copies[account] = copies[account].model_copy(update={"expires_at": datetime.now(UTC)})
    await server.adapter.generate(request)
    assert (server.uploads, len(server.files)) == (3, 2)
    server.files.clear()
    assert [event async for event in server.adapter.stream(request)][-1].response.message.text
    assert (server.uploads, len(server.files)) == (5, 2)


async def test_racing_calls_leave_only_a_copy_that_can_be_erased(fake):
    request, server = asking(a=9), fake(upload=True)
    await asyncio.gather(*(server.adapter.generate(request) for _ in range(3)))
    assert server.uploads == 1
    (file,) = request.media["a"].uploads.values()
    for _ in range(2):
        await server.adapter.delete_file(file)
    assert not server.files
