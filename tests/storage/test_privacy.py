import asyncio
import hashlib
import random
import stat
from pathlib import Path

import pytest

from multimodal_kit import (
    Agent,
    AssetNotFoundError,
    AssetRegistry,
    ConfigurationError,
    Media,
    Message,
    Store,
)
from multimodal_kit.assets import Derived
from multimodal_kit.storage.namespaces import owner_id
from multimodal_kit.testing import ScriptedModel
from tests.pictures import picture
from tests.storage.backends import KEY, on

ENCRYPTED = on("encrypted folder", "encrypted servers")
NEW_KEY = bytes(range(1, 33))
FILE = b"\0PLAIN-BYTES" * 100


async def fill(store, user):
    """Store some of everything, and return the strings that give it away."""

    async def transcript():
        return Derived(text=f"{user}-transcript")

    session = store.session(f"{user}-chat", user=user)
    media = Media(picture(), filename=f"{user}-scan.png", key=f"{user}-key", metadata={"a": user})
    agent = Agent(ScriptedModel(f"{user}-answer", id=f"scripted:{user}"))
    await agent.run(f"{user}-question", media, session=session, request_id=f"{user}-request")
    asset = await store.library(user).add(FILE + user.encode())
    await asset.derive(f"{user}-reading", transcript)
    return [user.encode(), owner_id(user).encode(), asset.digest.encode()]


@on("folder", "servers")
async def test_a_raw_search_finds_nothing_of_a_deleted_user(backend, store):
    secrets = await fill(store, "zelda")
    await fill(store, "bob")
    assert all(secret in backend.raw() for secret in secrets)
    await backend.open().delete_user("zelda")
    raw = backend.raw()
    assert [secret for secret in secrets if secret in raw] == []
    assert b"bob-question" in raw
    assert await store.maintenance.check() == []


@on("folder")
@pytest.mark.slow
async def test_nothing_stays_in_pages_that_were_split_and_merged(backend, store):
    """With `secure_delete` alone, a few of these users would be found."""
    chance, users = random.Random(3), [f"user{number}x" for number in range(200)]
    for user in chance.choices(users, k=2000):
        session = store.session(f"{user}{chance.randrange(10)}", user=user)
        async with session.turn():
            await session.append(Message.user(f"{user} " * chance.randrange(1, 60)))
    for user in users[50:]:
        await store.delete_user(user)
    raw = backend.raw()
    assert [u for u in users if u.encode() in raw or owner_id(u).encode() in raw] == users[:50]


@on("folder", "encrypted servers")
async def test_deleting_a_user_takes_what_a_killed_writer_left(backend, store, session):
    await session.assets.add(FILE)
    (path,) = backend.blobs()
    backend.files.pipe_file(path[:-4] + "0000", FILE)
    await store.delete_user("alice")
    assert backend.blobs() == []


async def test_another_process_stops_serving_what_was_deleted(backend, session):
    model = ScriptedModel("Seen.", repeat=True)
    await Agent(model).run("Look", picture(), session=session)
    held = await session.assets.get("user_upload_001")
    (rendition,) = model.requests[0].sightings[0].renditions
    theirs = backend.open().session("chat", user="alice")
    await theirs.assets.delete(held.key)
    for reading in held.read(), held.derived(rendition), held.signed_url():
        with pytest.raises(AssetNotFoundError):
            await reading
    await Agent(model).run("Again", session=session)
    assert (model.requests[1].media, backend.blobs()) == ({}, [])
    await theirs.delete()
    assert await session.messages() == []


@on("folder")
async def test_files_are_their_owners_only(backend, store):
    await fill(store, "alice")
    root = Path(backend.arguments["url"])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [root, *root.rglob("*")]}
    assert modes == {0o600, 0o700}


@ENCRYPTED
async def test_an_encrypted_store_shows_no_text_name_digest_or_media(backend, store):
    secrets = [*await fill(store, "zelda"), b"PLAIN-BYTES", b"\x89PNG", b"image/png", KEY]
    secrets.append(hashlib.sha256(picture()).digest()[:16])
    raw = backend.raw()
    assert [secret for secret in secrets if secret in raw] == []
    session = backend.open().session("zelda-chat", user="zelda")
    assert (await session.messages())[0].text == "zelda-question"
    assert await (await session.assets.get("zelda-key")).read() == picture()


@ENCRYPTED
async def test_a_wrong_or_missing_key_is_refused_before_anything_is_written(backend, session):
    await session.append(Message.user("hi"))
    with pytest.raises(ConfigurationError, match="not this store's"):
        await backend.open(encryption_key=NEW_KEY).library("alice").add(FILE)
    with pytest.raises(ConfigurationError, match="is encrypted"):
        await backend.open(encryption_key=None).library("alice").add(FILE)
    assert backend.blobs() == []


@on("folder")
async def test_a_key_for_a_plain_store_is_refused(backend, store, session):
    await session.append(Message.user("hi"))
    with pytest.raises(ConfigurationError, match="copy_to"):
        await backend.open(encryption_key=KEY).traces.list()
    with pytest.raises(ConfigurationError, match="copy_to"):
        await store.maintenance.rotate_key(KEY)


@pytest.mark.parametrize("key", [b"", b"short", "a password of thirty-two letters", [], 7])
def test_a_malformed_key_is_refused(key):
    with pytest.raises(ConfigurationError, match="32 random bytes"):
        Store(encryption_key=key)


@ENCRYPTED
async def test_a_changed_message_is_detected_and_costs_only_itself(backend, store, session):
    await session.append(Message.user("hi"), Message.assistant("Hello."))
    backend.sql("UPDATE entries SET data = substr(data, 1, length(data) - 1) WHERE seq = 0")
    lost, kept = await backend.open().session("chat", user="alice").messages()
    assert ("damaged" in lost.text, kept.text) == (True, "Hello.")
    assert "history" in (await store.maintenance.check())[0].cause


@ENCRYPTED
async def test_a_key_is_rotated_while_a_worker_with_both_runs(backend, store, session):
    await session.append(Message.user("old", await session.assets.add(FILE)))
    worker = backend.open(encryption_key=[NEW_KEY, KEY]).session("chat", user="alice")
    stale = backend.open().session("chat", user="alice")
    await asyncio.gather(worker.messages(), stale.messages())
    await store.maintenance.rotate_key(NEW_KEY)
    await session.append(Message.user("new", await session.assets.add(FILE * 2)))
    await worker.append(Message.user("newer"))
    for outdated in stale, backend.open().session("chat", user="alice"):
        with pytest.raises(ConfigurationError, match="rotated"):
            await outdated.messages()
    fresh = backend.open(encryption_key=NEW_KEY).session("chat", user="alice")
    assert [message.text for message in await fresh.messages()] == ["old", "new", "newer"]
    assert [await asset.read() for asset in await fresh.assets.list()] == [FILE, FILE * 2]


async def test_a_registry_alone_can_be_encrypted(tmp_path):
    async with AssetRegistry(tmp_path, encryption_key=KEY) as assets:
        assert await (await assets.add(FILE)).read() == FILE
    assert not any(b"PLAIN" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@on("folder", "servers")
async def test_those_who_saw_a_deleted_users_library_keep_no_sign_of_its_owner(backend, store):
    await store.library("zelda").add(FILE)
    theirs = store.session("chat", user="bob", library="zelda")
    await Agent(ScriptedModel("Hello.")).run("Hi", session=theirs)
    await store.delete_user("zelda")
    assert owner_id("zelda").encode() not in backend.raw()
    assert len(await store.traces.list(user="bob")) == 1


@on("folder", "encrypted servers")
async def test_a_check_goes_on_past_an_asset_whose_row_has_changed(backend, store, session):
    await session.assets.add(FILE)
    await store.library("bob").add(FILE)
    backend.sql("UPDATE assets SET info = substr(info, 1, length(info) - 1)")
    problems = await store.maintenance.check()
    assert sorted(p.user for p in problems if "list of assets" in p.cause) == ["alice", "bob"]
    assert (await session.delete()).assets == (await store.delete_user("bob")).assets == 1
    assert await store.maintenance.check() == []


@on("folder")
async def test_the_first_turn_of_a_process_erases_what_has_expired(backend, session):
    await session.assets.add(Media(b"\0Passport", expires_in=60))
    backend.sql("UPDATE assets SET expires_at = expires_at - 3600")
    await Agent(ScriptedModel("ok")).run("hi", session=backend.open().session("other", user="bob"))
    assert backend.blobs() == []
