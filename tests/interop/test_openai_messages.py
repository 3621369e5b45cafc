import base64

import pytest

from multimodal_kit import HistoryError, Store, media
from multimodal_kit.interop import import_openai_messages
from multimodal_kit.testing import ScriptedModel, check_request
from tests.context.engines import Ears
from tests.pictures import picture


async def test_a_message_list_becomes_a_history_of_keys():
    image, sound = (
        base64.b64encode(data).decode() for data in (picture(), media.wav(bytes(3200), 16_000))
    )
    asked = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
        {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}},
    ]
    calls = [
        {"id": id, "function": {"name": "f", "arguments": text}}
        for id, text in (("a", '{"n": 1}'), ("b", "[1"))
    ]
    session, model = Store().session("old", user="alice"), ScriptedModel()
    await import_openai_messages(
        session,
        [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": asked},
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "one"},
            {"role": "assistant", "content": "Done."},
        ],
    )
    messages = await session.messages()
    assert [message.role for message in messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]
    assert [(part.type, part.key) for part in messages[1].media] == [
        ("image", "user_upload_001"),
        ("audio", "user_upload_002"),
    ]
    assert [call.arguments for call in messages[2].tool_calls] == [{"n": 1}, {}]
    check_request(await session.prepare(model, transcriber=Ears()), model.capabilities)


FILE = {"type": "file", "file": {"file_data": "data:text/plain,Hello"}}


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Hi"},
        {"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]},
        {"role": "narrator", "content": "Hi"},
        {"role": "system", "content": [FILE]},
    ],
)
async def test_what_cannot_be_imported_leaves_the_session_empty(message):
    session = Store().session("old", user="alice")
    with pytest.raises(HistoryError):
        await import_openai_messages(session, [{"role": "user", "content": [FILE]}, message])
    assert await session.messages() == await session.assets.list() == []
