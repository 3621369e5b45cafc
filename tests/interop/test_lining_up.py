import random

import pytest
from openai.types.chat import ChatCompletionMessage, ChatCompletionMessageParam
from PIL import Image
from pydantic import TypeAdapter

from multimodal_kit import Agent, ContentFilterError, HistoryError, Media, MediaError, Store
from multimodal_kit.interop import (
    ExternalModel,
    import_openai_messages,
    sync_openai_messages,
    to_openai_messages,
)
from multimodal_kit.testing import ScriptedModel
from tests.interop.posting import answer, result, said, user
from tests.pictures import numbered, picture, text_of

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, user("One", picture()), answer("1"), user("Two"), answer("2"), user("Three")]


@pytest.fixture
def session():
    return Store().session("chat", user="alice")


@pytest.mark.parametrize("add", [sync_openai_messages, import_openai_messages])
async def test_the_same_list_twice_adds_nothing_and_decodes_no_image(session, add, monkeypatch):
    assert len(await add(session, CHAT)) == 6
    before = await session.messages()
    monkeypatch.setattr(Image, "open", None)
    assert await add(session, CHAT) == []
    assert await session.messages() == before
    sdk_answer = ChatCompletionMessage(role="assistant", content="3")
    assert [message.text for message in await add(session, [*CHAT, sdk_answer])] == ["3"]
    assert len(await session.assets.list()) == 1


async def test_an_edit_rewinds_to_the_message_that_differs(session):
    await sync_openai_messages(session, CHAT)
    await sync_openai_messages(session, [*CHAT[:3], user("Other")])
    assert await said(session) == ["Be brief.", "One", "1", "Other"]
    await sync_openai_messages(session, [SYSTEM, user("One", picture("blue"))])
    (asset,) = await session.assets.list()
    assert await asset.read() == picture("blue")


async def test_a_change_of_indentation_is_an_edit(session):
    for code in ("if a:\nb()", "if a:\n    b()"):
        await sync_openai_messages(session, [user(code)])
        assert await said(session) == [code]


async def test_a_list_that_lost_its_oldest_messages_still_matches(session):
    await sync_openai_messages(session, CHAT)
    await sync_openai_messages(session, [SYSTEM, *CHAT[3:], answer("3"), user("Four")])
    assert await said(session) == ["Be brief.", "One", "1", "Two", "2", "Three", "3", "Four"]


async def test_a_turn_of_an_agent_is_recognised_by_digest(session):
    await Agent(ScriptedModel("1")).run("One", Media(picture()), session=session)
    assert len(await sync_openai_messages(session, CHAT[1:4])) == 1


async def test_a_deleted_file_does_not_come_back(session):
    await sync_openai_messages(session, CHAT)
    await session.assets.delete("user_upload_001")
    assert await sync_openai_messages(session, CHAT) == []
    assert await session.assets.list() == []


async def test_a_withdrawn_message_that_is_posted_again_is_not_sent(session):
    model = ScriptedModel(ContentFilterError("No."))
    with pytest.raises(ContentFilterError):
        await Agent(model).run("Bad", session=session)
    await sync_openai_messages(session, [user("Bad"), user("Good")])
    assert text_of(await session.prepare(model)) == "Good"


async def test_a_broken_file_fails_its_own_turn_and_no_later_one(session):
    broken = user("Look", picture()[:40])
    with pytest.raises(MediaError):
        await sync_openai_messages(session, [broken])
    await sync_openai_messages(session, [broken, user("Well?")])
    assert "could not be read" in (await said(session))[0]
    assert await sync_openai_messages(session, [broken, user("Well?")]) == []


async def test_a_list_that_is_refused_rewinds_nothing(session):
    await sync_openai_messages(session, CHAT)
    for bad in (result("nobody's", "x"), user(" ")):
        with pytest.raises(HistoryError, match="Message 2"):
            await sync_openai_messages(session, [*CHAT[:2], bad])
    assert len(await session.messages()) == 6


@pytest.mark.parametrize("seed", range(8))
async def test_after_any_edits_the_session_says_what_the_list_says(session, seed):
    chance, messages = random.Random(seed), []
    for step in range(25):
        messages = messages[
            : chance.choice([len(messages)] * 2 + [chance.randint(0, len(messages))])
        ]
        asked = [c["id"] for m in messages for c in m.get("tool_calls", ())]
        waiting = sorted(set(asked) - {m.get("tool_call_id") for m in messages})
        if waiting:
            messages += [result(id, f"r{step}") for id in chance.sample(waiting, len(waiting))]
        elif messages and messages[-1]["role"] != "assistant":
            messages.append(
                answer(f"a{step}.", *[f"c{step}_{n}" for n in range(chance.randint(0, 2))])
            )
        else:
            messages.append(user(f"u{step}", *[numbered(step)] * chance.randint(0, 1)))
        await sync_openai_messages(session, messages)
        texts = [m["content"] for m in messages]
        expected = [text if isinstance(text, str) else text[0]["text"] for text in texts]
        assert sorted(await said(session)) == sorted(expected)
        assert await sync_openai_messages(session, messages) == []


async def test_a_prepared_request_becomes_messages_with_only_the_window_inline(session):
    messages = [SYSTEM]
    for number in range(20):
        messages += [user(f"Picture {number}", numbered(number, (1024, 768))), answer("Seen.")]
    messages += [user("Go"), answer(None, "a"), result("a", "Found.")]
    await sync_openai_messages(session, messages)
    sent = to_openai_messages(await session.prepare(ExternalModel("openai:gpt-6-sol")))
    TypeAdapter(list[ChatCompletionMessageParam]).validate_python(sent)
    assert 0 < str(sent).count("data:image/png;base64,iVBOR") < 10
    assert (sent[0], sent[-1]) == (SYSTEM, result("a", "Found."))


async def test_a_system_message_that_changes_stores_no_file_again(session, monkeypatch):
    chat = [user("One", picture()), answer("1"), user("Two", picture("blue")), answer("2")]
    await sync_openai_messages(session, [SYSTEM, *chat, user("Three")])
    await session.assets.delete("user_upload_002")
    monkeypatch.setattr(Image, "open", None)
    for now in ("It is 10:01.", "It is 10:02."):
        await sync_openai_messages(session, [{**SYSTEM, "content": now}, *chat, user("Three")])
        assert (await said(session))[0] == now
        assert [asset.key for asset in await session.assets.list()] == ["user_upload_001"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ([{"type": "file", "file": {"file_id": "f"}}], "not a provider's id"),
        ([{"type": "image_url", "image_url": {"url": "/files/1"}}], "must start with data:"),
    ],
)
async def test_a_message_that_cannot_be_read_fails_no_later_turn(session, content, cause):
    messages = [{**SYSTEM, "content": ""}, {"role": "user", "content": content}]
    with pytest.raises(HistoryError, match=cause):
        await sync_openai_messages(session, messages)
    await sync_openai_messages(session, [*messages, user("Well?")])
    assert (await said(session))[-1] == "Well?"
    assert await sync_openai_messages(session, [*messages, user("Well?")]) == []


async def test_only_a_picture_that_arrives_with_a_result_is_taken_for_the_tools(session):
    messages = [user("Paint", picture()), answer(None, "a", tool="paint"), result("a", "Done.")]
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"image": "user_upload_001"}'
    await sync_openai_messages(session, [*messages, user("The result:", picture("blue"))])
    assert (await session.assets.get("gen_v1_paint")).parents == ("user_upload_001",)
    await sync_openai_messages(session, messages)
    await sync_openai_messages(session, [*messages, user("Now mine", picture("green"))])
    assert (await session.assets.list())[-1].key == "user_upload_002"
