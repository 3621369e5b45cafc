import json
from contextlib import asynccontextmanager
from functools import partial

import pytest
from websockets.asyncio.client import connect

from multimodal_kit import Agent, tool
from multimodal_kit.errors import ProviderError
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.testing.voice import (
    ScriptedDetector,
    ScriptedRecognizer,
    ScriptedSpeaker,
    silence,
    sound,
)
from multimodal_kit.voice import VoiceSession, parse_voice_event
from multimodal_kit.web import GatewayLimits
from tests.gateway.hosting import LOGO, UPLOAD, Client, gateway, key, serving, text, until


def talking(*script, tools=(), **options):
    voice = partial(
        VoiceSession,
        recognizer=ScriptedRecognizer("What is this?"),
        speaker=ScriptedSpeaker(seconds_per_character=0.1),
        detector=ScriptedDetector(),
    )
    return gateway(Agent(ScriptedModel(*script, repeat=True), tools=tools), voice=voice, **options)


@asynccontextmanager
async def calling(client, ticket=None):
    ticket = ticket or (await client.post("/conversations/c/voice")).json()["ticket"]
    async with connect(f"ws://127.0.0.1:{client.base_url.port}/voice", proxy=None) as socket:
        await command(socket, "start", ticket=ticket)
        yield socket


async def command(socket, type, **fields):
    await socket.send(json.dumps({"type": type, **fields}))


async def next_of(socket, type):
    async for message in socket:
        if (event := parse_voice_event(message)).type == type:
            return event
    raise AssertionError(f"the call ended with no {type}")


async def test_speech_and_a_key_get_a_spoken_answer_of_which_history_keeps_what_was_heard():
    app = talking("One two three four five six.")
    async with serving(app) as client:
        await client.upload(LOGO)
        async with calling(client) as socket:
            await command(socket, "played", reply=0, seconds=0)
            await command(socket, "attach", parts=[key(UPLOAD)])
            await socket.send(sound(1) + silence(1))
            while (audio := await next_of(socket, "reply_audio")).end < 2.5:
                assert audio.data
            await command(socket, "played", reply=audio.reply, seconds=0.85)
        await until(lambda: not app.running)
        asked, answer = (await client.history())["messages"]
    assert {"type": "image", "key": UPLOAD} in asked["parts"]
    assert text("What is this?") in asked["parts"]
    assert (answer["parts"], answer["interrupted"]) == ([text("One two")], True)


async def test_a_call_is_the_ticket_holders_and_survives_bad_commands():
    async with serving(talking("Hi.")) as alice, Client(alice.base_url, "bob") as bob:
        await alice.upload(LOGO)
        async with calling(bob) as socket:
            await command(socket, "send", parts=[key(UPLOAD)])
            assert (await next_of(socket, "turn_error")).code == "asset_not_found"
            for bad in "{", '{"type": "aclose"}', '{"type": "played", "reply": 1, "seconds": -1}':
                await socket.send(bad)
                assert (await next_of(socket, "turn_error")).code == "bad_request"
            await command(socket, "send", parts=[text("Hello")])
            assert (await next_of(socket, "turn_end")).text == "Hi."
        assert (await alice.history())["messages"] == []


async def test_a_media_link_is_no_ticket_and_a_ticket_no_link():
    async with serving(talking("Hi.")) as client, Client(client.base_url, None) as nobody:
        assert (await nobody.post("/conversations/c/voice")).status_code == 401
        ticket = (await client.post("/conversations/c/voice")).json()["ticket"]
        assert (await client.get(f"/media/{ticket}")).status_code == 403
        for wrong in (await client.upload(LOGO)).json()["url"].split("/")[-1], "made-up":
            async with calling(client, wrong) as socket:
                assert (await next_of(socket, "turn_error")).code == "refused"
                await socket.wait_closed()
                assert socket.close_code == 1008


async def test_a_tool_is_approved_in_a_call_and_the_servers_faults_stay_private():
    @tool(needs_approval=True)
    def book() -> str:
        """Book a table."""
        return "booked"

    app = talking(call("book"), ProviderError("at /srv/private"), tools=[book])
    async with serving(app) as client, calling(client) as socket:
        await command(socket, "send", parts=[text("Book")])
        (waiting,) = (await next_of(socket, "turn_end")).pending
        await command(socket, "resume", decisions={waiting.id: True})
        assert (await next_of(socket, "tool_finished")).result.text == "booked"
        assert "/srv/private" not in (await next_of(socket, "turn_error")).message


async def test_erasing_the_user_ends_the_call():
    app = talking("A long answer that is still playing.")
    async with serving(app) as client, calling(client) as socket:
        await command(socket, "send", parts=[text("Hello")])
        await next_of(socket, "reply_audio")
        await client.delete("/user")
        async for _ in socket:
            pass
        assert (await client.get("/conversations")).json()["conversations"] == []


@pytest.mark.parametrize("setting", ["max_call_seconds", "turns_per_minute"])
async def test_limits_hold_in_a_call(setting):
    limits = GatewayLimits(**{setting: 1})
    async with serving(talking("Hi.", limits=limits)) as client, calling(client) as socket:
        if setting == "turns_per_minute":
            await command(socket, "send", parts=[text("One")])
            await next_of(socket, "turn_end")
            await command(socket, "send", parts=[text("Two")])
        else:
            await socket.send(silence(2))
        assert setting in (await next_of(socket, "turn_error")).message
        await socket.wait_closed()
