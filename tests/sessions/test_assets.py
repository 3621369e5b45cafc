import asyncio
import hashlib
import io
import tarfile

import pytest
from PIL import Image

from multimodal_kit import (
    AssetKeyError,
    AssetNotFoundError,
    AssetRegistry,
    ImageAsset,
    Limits,
    Media,
    MediaError,
    MediaLimitError,
    Store,
)
from tests.pictures import numbered, picture


@pytest.fixture
def assets(store):
    return store.session("chat", user="alice").assets


async def test_every_kind_of_source_gets_the_next_upload_key(assets, tmp_path):
    data, path = picture(), tmp_path / "café.png"
    path.write_bytes(data)
    with path.open("rb") as file:
        file.read(5)
        sources = [path, data, file, Media(str(path)), Image.new("RGB", (64, 48))]
        added = [await assets.add(source) for source in sources]
    assert [asset.key for asset in added] == [f"user_upload_00{n}" for n in range(1, 6)]
    assert [asset.filename for asset in added] == ["café.png", None, "café.png", "café.png", None]
    assert all(isinstance(a, ImageAsset) and (a.width, a.height) == (64, 48) for a in added)
    assert await added[2].read() == data
    assert added[0].digest == hashlib.sha256(data).hexdigest()
    assert await assets.list() == added


async def test_a_stream_that_cannot_seek_is_stored(assets):
    class Pipe:
        read = io.BytesIO(picture()).read

    asset = await assets.add(Pipe())
    async with asset.open() as file:
        assert file.read() == picture()


async def test_a_data_url_is_copied_and_not_kept(assets):
    import base64

    url = "data:image/png;base64," + base64.b64encode(picture()).decode()
    asset = await assets.add(Media.from_url(url, description="a swatch", metadata={"n": 1}))
    assert (await asset.read(), asset.description, asset.metadata) == (
        picture(),
        "a swatch",
        {"n": 1},
    )
    assert "base64" not in asset.info.model_dump_json() + repr(Media.from_url(url))


async def test_a_key_is_never_given_out_twice(assets):
    first = await assets.add(picture(), key="logo")
    await assets.delete((await assets.add(picture())).key)
    await assets.delete("logo")
    with pytest.raises(AssetKeyError, match="taken"):
        await assets.add(picture(), key="logo")
    with pytest.raises(AssetNotFoundError, match="deleted"):
        await first.read()
    assert (await assets.add(picture())).key == "user_upload_002"
    assert (await assets.add(picture(), key="logo", tool="draw")).key == "logo_2"


@pytest.mark.parametrize("key", ["", "a b", "../x", "asset_x", "x" * 81, "a]\n[image"])
async def test_a_bad_key_is_refused(assets, key):
    with pytest.raises(AssetKeyError):
        await assets.add(picture(), key=key)


async def test_adds_at_once_get_keys_of_their_own(assets):
    added = await asyncio.gather(*(assets.add(numbered(n)) for n in range(20)))
    assert len({asset.key for asset in added}) == 20
    assert [await asset.read() for asset in added] == [numbered(n) for n in range(20)]


async def test_one_refused_file_adds_none(assets):
    with pytest.raises(MediaError):
        await assets.add_all([Media(picture(), key="first"), picture()[:60]])
    assert await assets.list() == []
    assert (await assets.add(picture(), key="first")).key == "first"


async def test_bad_sources_name_the_cause(assets, tmp_path):
    with pytest.raises(MediaError, match="No such file"):
        await assets.add(tmp_path / "missing.png")
    with pytest.raises(MediaError, match="from_url"):
        await assets.add("https://example.com/a.png?signature=secret")
    with pytest.raises(TypeError, match="'rb'"):
        await assets.add(io.StringIO("text"))
    with pytest.raises(MediaLimitError, match="max_bytes"):
        await Store(limits=Limits(max_bytes=10)).library("a").add(picture())


async def test_users_and_sessions_do_not_see_each_others_keys(store):
    asset = await store.session("chat", user="alice").assets.add(picture())
    for other in store.session("chat", user="bob"), store.session("other", user="alice"):
        with pytest.raises(AssetNotFoundError):
            await other.assets.get(asset.key)


async def test_a_library_is_seen_only_by_sessions_opened_with_it(store):
    logo = await store.library("team").add(picture(), key="asset_logo")
    assert (await store.library("team").add(picture("blue"))).key == "asset_001"
    session = store.session("chat", user="alice", library="team")
    assert await session.assets.get("asset_logo") == logo
    with pytest.raises(AssetNotFoundError):
        await store.session("chat", user="alice").assets.get("asset_logo")
    with pytest.raises(AssetKeyError, match="library"):
        await session.assets.delete("asset_logo")


async def test_an_asset_from_another_session_is_copied(store):
    theirs = await store.session("a", user="alice").assets.add(Media(picture(), filename="x.png"))
    mine = store.session("b", user="alice").assets
    await mine.add(picture("blue"))
    copy = await mine.add(theirs)
    assert (copy.key, copy.filename, await copy.read()) == ("user_upload_002", "x.png", picture())


async def test_an_expired_asset_is_refused(assets):
    asset = await assets.add(Media(picture(), expires_in=-1))
    with pytest.raises(AssetNotFoundError, match="expired"):
        await asset.read()


async def test_equal_bytes_are_stored_once_and_go_with_their_last_key(tmp_path):
    def blobs():
        return [path for path in (tmp_path / "blobs").rglob("*") if path.is_file()]

    async with AssetRegistry(tmp_path) as assets:
        first, second = await assets.add(picture()), await assets.add(picture())
        assert len(blobs()) == 1
        await assets.delete(first.key)
        assert await second.read() == picture()
        await assets.delete(second.key)
        assert blobs() == []


async def test_a_large_library_is_listed_whole_and_its_nearest_keys_are_found(store):
    library = store.library("team")
    await library.add(picture(), "asset_logo")
    await library.add_all([Media(b"%d" % number, filename="a.txt") for number in range(510)])
    assets = store.session("chat", user="alice", library="team").assets
    await assets.add(b"Notes")
    keys = ["asset_logo", *(f"asset_{number:03}" for number in range(1, 511))]
    assert [asset.key for asset in await library.list()] == keys
    assert await assets.list_keys() == [*keys, "user_upload_001"]
    assert "Nearest keys: asset_507, " in await assets.explain_missing("aset_507")
    assert (await assets.explain_missing("asset_1x", "image")).endswith("keys: asset_logo.")


async def test_open_files_that_share_a_handle_are_each_stored_whole(assets):
    texts = [b"%d " % number * 100_000 for number in range(4)]
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for number, text in enumerate(texts):
            (entry := tarfile.TarInfo(f"{number}.txt")).size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    packed.seek(0)
    with tarfile.open(fileobj=packed) as archive:
        added = await assets.add_all([archive.extractfile(entry) for entry in archive])
    assert [await asset.read() for asset in added] == texts
