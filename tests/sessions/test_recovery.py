"""No failure, odd bill or damaged entry ends a session, and what it teaches wears off."""

import io
import json
import random
import sqlite3
from contextlib import closing, suppress

import pytest
from PIL import Image

from multimodal_kit import Agent, Capabilities, Media, Message, Store, errors
from multimodal_kit.messages import GenerateResponse
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.usage import Usage


def photo(side=32):
    noise = random.Random(side).randbytes(side * side * 3)
    Image.frombytes("RGB", (side, side), noise).save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


def text_of(request):
    return " ".join(message.text for message in request.messages)


async def say(session, *prompt, script=("ok",)):
    model = ScriptedModel(*script, repeat=True, capabilities=Capabilities(context_tokens=32_000))
    return await Agent(model).run(*prompt, session=session), model.requests


def faults():
    overflow = errors.ProviderOverflowError
    yield from (overflow("too large", status=status) for status in (400, 413))
    for status in (400, 402, 404, 408, 422, 500, 503):
        yield errors.ProviderError("no", status=status, retryable=status in (408, 500, 503))
    yield from (errors.AuthenticationError("no", status=status) for status in (401, 403))
    yield errors.MediaRejectedError("bad image", status=400)
    yield errors.ContentFilterError("flagged", status=400)
    yield errors.RateLimitError("slow down", status=429, retryable=True)
    yield errors.ProviderTimeoutError("silent")
    yield errors.ProviderConnectionError("reset")
    for billed in (None, -5, 0, 1, 20_000, 32_000, 10**9):
        yield GenerateResponse(Message.assistant("ok"), usage=Usage(input_tokens=billed))
    for reason in ("stop", "length", "refusal", "unknown"):
        yield GenerateResponse(Message.assistant(""), finish_reason=reason)


def test_the_faults_include_every_kind_of_provider_error():
    kinds = {it for it in vars(errors).values() if isinstance(it, type)}
    assert {it for it in kinds if issubclass(it, errors.ProviderError)} <= {*map(type, faults())}


@pytest.mark.parametrize("seed", range(6))
async def test_hello_sees_the_whole_conversation_after_any_faults(seed):
    chance, session = random.Random(seed), Store().session("s", user="u")
    facts, thrown = ["ZEBRA", "OKAPI"], list(faults())
    await say(session, "ZEBRA " + "word " * 6000 + "OKAPI")  # enough for a lowered limit to cut
    chance.shuffle(thrown)
    while thrown:
        for fault in [thrown.pop() for _ in range(min(len(thrown), chance.randint(1, 4)))]:
            fact = f"fact-{chance.random()}."
            prompt = [fact + " word" * 60, *[photo()] * (chance.random() < 0.2)]
            with suppress(errors.ProviderError):
                reply, _ = await say(
                    session, *prompt, script=[fault] * chance.choice([1, 2, 9]) + ["ok"]
                )
                facts += [fact] * (reply.finish_reason != "refusal")  # which withdraws it
        for _ in range(9):  # a limit that an answer bore out has to wear off
            reply, requests = await say(session, "hello")
            sent = text_of(requests[-1])
            if all(fact in sent for fact in facts):
                break
            assert "trimmed" in [it.kind for it in reply.degradations]
        assert [fact for fact in facts if fact not in sent] == []


async def test_a_limit_that_never_helped_is_gone_in_the_next_turn():
    session = Store().session("s", user="u")
    for number in range(8):
        await say(session, f"fact-{number} " + "word " * 300)
    with pytest.raises(errors.ProviderOverflowError):
        await say(session, "q", script=[errors.ProviderOverflowError("too long", status=400)])
    reply, requests = await say(session, "q")
    assert (len(requests[0].messages), reply.degradations) == (18, [])


async def test_a_limit_on_bytes_shrinks_media_keeps_text_and_wears_off():
    def proxy(request):
        size = sum(len(media.data) for media in request.media.values())
        return errors.ProviderOverflowError("too large", status=413) if size > 300_000 else "ok"

    session = Store().session("s", user="u")
    reply, first = await say(session, "ZEBRA", photo(900), script=[proxy])
    assert "provider refused a larger request" in reply.degradations[-1].reason
    for _ in range(5):
        _, requests = await say(session, "word " * 600)
        assert "ZEBRA" in requests[0].messages[0].text
    assert requests[0].media == first[0].media


@pytest.mark.parametrize("status", [400, 403, 413, 500])
async def test_media_that_always_fails_costs_one_turn_and_comes_back_once_mended(status):
    def picky(request):
        kind = errors.ProviderOverflowError if status == 413 else errors.ProviderError
        return kind("no", status=status) if request.media else "ok"

    session = Store().session("s", user="u")
    with pytest.raises(errors.ProviderError):
        await say(session, "See", photo(), script=[picky])
    for _ in range(6):
        reply, _ = await say(session, "hello", script=[picky])
        assert "user_upload_001" in [it.key for it in reply.degradations]
    await say(session, "hello")
    assert (await say(session, "hello"))[1][0].media


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


async def test_arguments_that_are_nested_too_deeply_are_not_written():
    session = Store().session("s", user="u")
    await session.append(Message.user("Go"), Message.assistant(call("f", **nested(100))))
    with pytest.raises(errors.HistoryError, match="100 levels"):
        await session.append(Message.assistant(call("f", **nested(101))))


async def test_metadata_is_readable_at_the_limit_and_refused_past_it():
    session = Store().session("s", user="u")
    await say(session, "See", Media(photo(), metadata=nested(100)))
    assert (await session.assets.list())[0].metadata == nested(100)
    with pytest.raises(errors.ConfigurationError, match="100 levels"):
        Media(photo(), metadata=nested(101))
    await session.update(metadata=nested(100))
    with pytest.raises(errors.ConfigurationError, match="100 levels"):
        await session.update(metadata=nested(101))
    assert (await session.info()).metadata == nested(100)


@pytest.mark.parametrize("key", [None, bytes(32)], ids=["plain", "encrypted"])
@pytest.mark.parametrize(
    "cell", ["assets SET info", "derived SET data", "traces SET data", "spaces SET metadata"]
)
async def test_a_damaged_row_stops_no_turn_export_copy_or_erasure(tmp_path, cell, key):
    async with Store(tmp_path, encryption_key=key) as store:
        notes = Media(b"Some notes", filename="notes.txt")
        await say(store.session("s", user="u"), "ZEBRA", photo(), notes)
    with closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
        assert db.execute(f"UPDATE {cell} = ?", (b"\xff{",)).rowcount
    async with Store(tmp_path, encryption_key=key) as store:
        _, (request,) = await say(store.session("s", user="u"), "hello")
        assert "ZEBRA" in text_of(request)
        await store.maintenance.export(tmp_path / "u.zip", user="u")
        assert (await store.maintenance.copy_to(Store())).damaged == 0  # which counts files
        is_made_again = cell.startswith("derived")
        assert len(await store.maintenance.check()) == (0 if is_made_again else 1)
        assert len((await store.maintenance.sessions()).items) == 1
        await store.session("s", user="u").assets.delete("user_upload_001")
        assert (await store.delete_user("u")).assets == 1


@pytest.mark.parametrize("lost", range(4))
async def test_a_damaged_message_costs_only_itself(tmp_path, lost):
    async with Store(tmp_path) as store:
        made = call("f")
        said = [Message.user("Go"), Message.assistant(made), Message.tool(made, "1")]
        await store.session("s", user="u").append(*said, Message.assistant("Done"))
    (file,) = (p for p in tmp_path.iterdir() if p.is_file() and p.read_bytes()[:6] == b"SQLite")
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("UPDATE entries SET data = ? WHERE seq = ?", (b"\xff{", lost))
    async with Store(tmp_path) as store:
        _, (request,) = await say(store.session("s", user="u"), "hello")
        assert [m.role for m in request.messages[:4]] == ["user", "assistant", "tool", "assistant"]
        assert [n for n, m in enumerate(request.messages) if "damaged" in m.text] == [lost]
        await store.maintenance.export(tmp_path / "u.zip", user="u")
        assert len(await store.maintenance.check()) == 1
