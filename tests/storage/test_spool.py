"""Files that wait on the disk before they are stored."""

import io
import os
import random
import tempfile
from base64 import b64encode

import pytest

from multimodal_kit import Media, Store
from multimodal_kit._spool import spool
from tests.gateway.hosting import gateway, serving

WORDS = b"\0a secret that is long enough to reach the disk\0"
LARGE = WORDS * 200_000


@pytest.fixture
def on_disk(monkeypatch):
    """Gives what each temporary file holds."""
    make, kept = tempfile.TemporaryFile, []

    def watched(*arguments, **options):
        file = make(*arguments, **options)
        kept.append(open(os.dup(file.fileno()), "rb"))  # noqa: SIM115
        return file

    def contents():
        for file in kept:
            with file:
                file.seek(0)
                yield file.read()

    monkeypatch.setattr(tempfile, "TemporaryFile", watched)
    return contents


class Pipe(io.BytesIO):
    def seekable(self):
        return False


async def test_nothing_plain_reaches_the_disk_on_its_way_to_an_encrypted_store(on_disk, tmp_path):
    async with Store(tmp_path, encryption_key=os.urandom(32)) as store:
        assets = store.session("c", user="alice").assets
        async with serving(gateway(store=store)) as client:
            await client.upload(LARGE)
        await assets.add(Media.from_url(f"data:;base64,{b64encode(LARGE).decode()}"))
        await assets.add(Pipe(LARGE))
        assert [await asset.read() == LARGE for asset in await assets.list()] == [True] * 3
    assert [(len(data), WORDS in data) for data in on_disk()] == [(len(LARGE), False)] * 3


@pytest.mark.parametrize("size", [1, 70_001, 5_000_003])
def test_any_part_reads_back_as_it_was_written(size):
    chance = random.Random(size)
    data = io.BytesIO(chance.randbytes(size))
    with spool() as file:
        while piece := data.read(chance.choice([7, 4099, 300_001])):
            file.write(piece)
        assert file.seek(0, os.SEEK_END) == size
        for _ in range(50):
            start, count = chance.randrange(size), chance.choice([1, 17, 200_003, -1])
            assert (file.seek(start), file.read(count)) == (data.seek(start), data.read(count))
