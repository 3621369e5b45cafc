"""The WebSocket adapters, against servers on loopback that speak the vendors' own types."""

import asyncio
import base64
import json
import logging
from contextlib import asynccontextmanager, suppress
from urllib.parse import parse_qs, urlsplit

import pytest
from deepgram.listen.v1 import types as deepgram
from openai.types.realtime import RealtimeClientEvent, RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from multimodal_kit.adapters import (
    DeepgramRecognizer,
    OpenAIRealtimeSpeaker,
    OpenAIRecognizer,
    Price,
)
from multimodal_kit.errors import (
    AuthenticationError,
    ProviderConnectionError,
    ProviderError,
    ProviderTimeoutError,
)
from multimodal_kit.testing.voice import silence, sound
from tests.voice.rig import talking

KEY = "secret-key-0123456789"
HEARD = "conversation.item.input_audio_transcription"
FROM_CLIENT, FROM_SERVER = TypeAdapter(RealtimeClientEvent), TypeAdapter(RealtimeServerEvent)


@asynccontextmanager
async def serving(*handlers, **options):
    """Each connection gets the next handler. Gives options for an adapter."""
    waiting = list(handlers)

    async def handle(socket):
        with suppress(ConnectionClosed):
            await waiting.pop(0)(socket)

    quiet = logging.Logger("server", logging.ERROR)
    async with serve(handle, "127.0.0.1", 0, logger=quiet, **options) as server:
        yield {
            "base_url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1",
            "api_key": KEY,
        }


async def chunks(*pieces):
    for piece in pieces:
        yield piece


async def hear(recognizer, *pieces, language=None):
    return [item async for item in recognizer.recognize(chunks(*pieces), language=language)]


async def receive(socket):
    event = json.loads(await socket.recv())
    known = FROM_CLIENT.validate_python(event)
    assert known.model_dump(exclude_unset=True) == event
    assert not known.model_extra
    return event


async def tell(socket, kind, **fields):
    event = {"type": kind, "event_id": "e", "item_id": "i", "content_index": 0, **fields}
    await socket.send(FROM_SERVER.validate_python(event).model_dump_json())


class OpenAIEars:
    async def __call__(self, socket):
        self.request, self.settings, self.audio = socket.request, await receive(socket), b""
        while (event := await receive(socket))["type"] == "input_audio_buffer.append":
            if not self.audio:
                await tell(socket, f"{HEARD}.delta", delta="Good")
            self.audio += base64.b64decode(event["audio"])
        await tell(socket, "input_audio_buffer.committed")
        await tell(socket, f"{HEARD}.delta", delta=" day")
        await tell(
            socket,
            f"{HEARD}.completed",
            transcript="Good day.",
            usage={"type": "duration", "seconds": 2},
        )
        await socket.wait_closed()


class DeepgramEars:
    async def __call__(self, socket):
        self.request, self.audio = socket.request, b""
        while isinstance(message := await socket.recv(), bytes):
            if not self.audio:
                await self.result(socket, "Goo", 0, False)
                await self.result(socket, "Good", 0, True)
            self.audio += message
        assert deepgram.ListenV1CloseStream.model_validate_json(message).type == "CloseStream"
        await self.result(socket, "", 1, True)
        await self.result(socket, "day.", 2, True)
        texts = dict.fromkeys(["transaction_key", "request_id", "sha256", "created"], "x")
        await socket.send(deepgram.ListenV1Metadata(duration=1, channels=1, **texts).json())

    async def result(self, socket, text, start, final, **more):
        about = {
            "request_id": "r",
            "model_uuid": "m",
            "model_info": {"name": "n", "version": "v", "arch": "a"},
        }
        channel = {"alternatives": [{"transcript": text, "confidence": 0.9, "words": [], **more}]}
        results = deepgram.ListenV1Results(
            channel_index=[0],
            start=start,
            duration=1,
            is_final=final,
            channel=channel,
            metadata=about,
        )
        await socket.send(results.json())


async def test_openai_gives_partial_and_final_text(caplog):
    caplog.set_level(logging.DEBUG)
    async with serving(ears := OpenAIEars()) as options:
        recognizer = OpenAIRecognizer(price=Price(audio_minute=30), **options)
        *partials, reading = await hear(recognizer, sound(0.5), sound(0.5), language="en-GB")
    assert (partials, reading.text, reading.usage.cost) == (["Good", "Good day"], "Good day.", 1)
    assert ears.request.path == "/v1/realtime?intent=transcription"
    assert ears.request.headers["authorization"] == f"Bearer {KEY}"
    assert ears.settings["session"]["audio"]["input"] == {
        "format": {"type": "audio/pcm", "rate": 24_000},
        "transcription": {"model": "gpt-live-transcribe", "languages": ["en"]},
        "turn_detection": None,
    }
    assert len(ears.audio) == pytest.approx(48_000, abs=200)
    assert KEY not in caplog.text


async def test_deepgram_gives_partial_and_final_text():
    async with serving(ears := DeepgramEars()) as options:
        recognizer = DeepgramRecognizer(query={"keyterm": ["a&b", "c"]}, **options)
        *partials, reading = await hear(recognizer, sound(1), silence(1), language="en")
    assert (partials, reading.text) == (["Goo", "Good", "Good day."], "Good day.")
    assert [segment.seconds for segment in reading.segments] == [(0, 1), (2, 3)]
    assert (reading.usage.input_audio_seconds, ears.audio) == (2, sound(1) + silence(1))
    assert ears.request.headers["authorization"] == f"Token {KEY}"
    query = parse_qs(urlsplit(ears.request.path).query)
    assert (query["keyterm"], query["interim_results"], query["sample_rate"]) == (
        ["a&b", "c"],
        ["true"],
        ["16000"],
    )


async def test_deepgram_tells_speakers_apart_and_names_the_language_that_it_heard():
    def words(start, *said):
        return [
            {"word": text.lower().strip("?."), "punctuated_word": text, "speaker": speaker}
            | {"start": start + at / 4, "end": start + (at + 1) / 4, "confidence": 1}
            for at, (speaker, text) in enumerate(said)
        ]

    class TwoPeople(DeepgramEars):
        async def result(self, socket, text, start, final):
            if text == "Good":
                said = words(0, (0, "Qué"), (0, "tal?"), (1, "Bien."))
                await super().result(
                    socket, "Qué tal? Bien.", 0, True, words=said, languages=["es"]
                )
            if text == "day.":
                await super().result(socket, "Vale.", 2, True, words=words(2, (0, "Vale.")))

    async with serving(TwoPeople()) as options:
        recognizer = DeepgramRecognizer(query={"diarize_model": "latest"}, **options)
        *_, reading = await hear(recognizer, sound(1), language="multi")
    assert [(each.speaker, each.text, each.seconds) for each in reading.segments] == [
        ("0", "Qué tal?", (0, 0.5)),
        ("1", "Bien.", (0.5, 0.75)),
        ("0", "Vale.", (2, 3)),
    ]
    assert (reading.text, reading.language) == ("Qué tal? Bien. Vale.", "es")


async def cut_off(socket):
    await socket.recv()
    socket.transport.abort()


async def hang_up(socket):
    await socket.close()


@pytest.mark.parametrize(
    ("adapter", "ears", "drop"),
    [(OpenAIRecognizer, OpenAIEars(), cut_off), (DeepgramRecognizer, DeepgramEars(), hang_up)],
)
async def test_a_conversation_reconnects_after_a_drop(adapter, ears, drop):
    async with serving(drop, ears) as options, talking(adapter(**options), ["Hello."]) as rig:
        await rig.say()
        await rig.idle()
    assert (await rig.history())[0] == ("user", "Good day.", False)
    assert len(rig.of("degraded")) == 1
    assert len(ears.audio) > len(sound(1))


@pytest.mark.parametrize("adapter", [OpenAIRecognizer, DeepgramRecognizer])
@pytest.mark.parametrize(
    ("handler", "error", "retryable"),
    [
        (lambda socket: socket.send("<html>"), ProviderError, False),
        (lambda socket: socket.send("[]"), ProviderError, False),
        (lambda socket: socket.close(1008, f"DATA-0000 {KEY}"), ProviderError, False),
        (lambda socket: socket.close(1011), ProviderConnectionError, True),
    ],
)
async def test_failures_are_typed_and_hold_no_key(adapter, handler, error, retryable):
    async with serving(handler) as options:
        with pytest.raises(error) as caught:
            await hear(adapter(**options), sound(0.1))
    assert caught.value.retryable == retryable
    assert KEY not in str(caught.value)


async def test_a_silent_service_times_out():
    async with serving(lambda socket: socket.wait_closed()) as options:
        with pytest.raises(ProviderTimeoutError, match="stall_timeout"):
            await hear(DeepgramRecognizer(stall_timeout=0.01, **options), sound(0.1))


@pytest.mark.parametrize(("status", "error"), [(401, AuthenticationError), (307, ProviderError)])
async def test_a_refused_handshake_is_typed_and_a_redirect_is_not_followed(status, error):
    paths = []

    def refuse(socket, request):
        paths.append(request.path)
        response = socket.respond(status, json.dumps({"err_msg": "Not here"}))
        response.headers["location"] = "/elsewhere"
        return response

    async with serving(process_request=refuse) as options:
        with pytest.raises(error, match="Not here"):
            await hear(DeepgramRecognizer(**options), sound(0.1))
    assert len(paths) == 1


class Mouth:
    def __init__(self, status):
        self.status, self.closed = status, asyncio.Event()

    async def __call__(self, socket):
        self.path, self.asked = socket.request.path, (await receive(socket))["response"]
        for piece in (sound(0.1)[:333], sound(0.1)[333:]):
            delta = base64.b64encode(piece).decode()
            await tell(
                socket, "response.output_audio.delta", delta=delta, output_index=0, response_id="r"
            )
        if self.status:
            usage = {
                "input_tokens": 40,
                "output_tokens": 9,
                "output_token_details": {"audio_tokens": 7},
            }
            await tell(socket, "response.done", response={"status": self.status, "usage": usage})
        await socket.wait_closed()
        self.closed.set()


async def test_a_realtime_model_speaks():
    async with serving(mouth := Mouth("completed"), Mouth("incomplete")) as options:
        speaker = OpenAIRealtimeSpeaker(**options)
        made = await speaker.synthesize("Hello", voice="cedar")
        with pytest.raises(ProviderError, match="incomplete"):
            await speaker.synthesize("Hello")
    assert made.media[0].data.endswith(sound(0.1))
    assert (made.usage.input_tokens, made.usage.output_audio_tokens) == (40, 7)
    assert mouth.path == "/v1/realtime?model=gpt-realtime-2.1-mini"
    assert mouth.asked["input"][0]["content"][0]["text"] == "Hello"
    assert mouth.asked["audio"]["output"]["voice"] == "cedar"


async def test_an_interruption_closes_the_speakers_connection_and_counts_its_audio():
    async with serving(mouth := Mouth(None)) as options:
        speaker = OpenAIRealtimeSpeaker(**options)
        async with talking(["Hi", "Stop"], ["Hello."], speaker=speaker, plays=False) as rig:
            await rig.say()
            await rig.until("reply_audio")
            await rig.voice.feed(sound(0.7))
            await asyncio.wait_for(mouth.closed.wait(), 60)
    usage = await rig.session.usage()
    assert usage.output_audio_seconds > 0
    assert usage.estimated_calls == 1
