"""The HTTP speech adapters, on mock transports. Requests and answers are the vendors' own types."""

import base64
import io
import json
import wave
from decimal import Decimal
from email import message_from_bytes, policy

import httpx
import httpx2
import pytest
from deepgram import AsyncDeepgramClient
from google.genai import types as gemini
from hypothesis import given
from hypothesis import strategies as st
from openai import AsyncOpenAI
from openai.types.audio import (
    SpeechCreateParams,
    Transcription,
    TranscriptionDiarized,
    TranscriptionVerbose,
)
from pydantic import TypeAdapter

from multimodal_kit import Agent
from multimodal_kit.adapters import DeepgramSpeaker, GeminiSpeaker, OpenAISpeaker, OpenAITranscriber
from multimodal_kit.adapters.speech.base import recording
from multimodal_kit.errors import AuthenticationError, ContentFilterError, MediaError, ProviderError
from multimodal_kit.messages import Attachment
from multimodal_kit.testing import ScriptedModel
from multimodal_kit.testing.voice import silence
from tests.local.models import sample

KEY = "secret-key-0123456789"
PCM = bytes(range(200)) * 24  # a tenth of a second at 24 kHz
OPENAI = "https://api.openai.com/v1"
COMPATIBLE = "http://speech.test/v1"


def serving(answer):
    """Options for an adapter, and the list that its requests go into."""
    requests = []

    def handle(request):
        requests.append(request)
        return answer(request)

    client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
    return {"api_key": KEY, "http_client": client}, requests


def in_chunks(data, size):
    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    return lambda request: httpx.Response(200, content=chunks())


def form_of(request):
    head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
    parts = message_from_bytes(head + request.content, policy=policy.HTTP).iter_parts()
    return {
        part.get_param("name", header="content-disposition"): (
            part.get_filename(),
            part.get_payload(decode=True),
        )
        for part in parts
    }


def samples_of(data):
    with wave.open(io.BytesIO(data)) as file:
        return file.getframerate(), file.readframes(10**9)


def answering(kind, **fields):
    return lambda request: httpx.Response(
        200, content=kind.model_validate(fields).model_dump_json()
    )


async def test_a_transcription_request_is_the_one_that_the_sdk_makes():
    answer = answering(
        Transcription,
        text=" Hi ",
        languages=[{"code": "pt"}],
        usage={"type": "duration", "seconds": 60},
    )
    options, requests = serving(answer)
    note = sample("voice_note.ogg")
    reading = await OpenAITranscriber(prompt="Names", **options).transcribe(note, language="pt-BR")
    theirs = httpx2.MockTransport(
        lambda request: requests.append(request) or httpx2.Response(200, json={})
    )
    sdk = AsyncOpenAI(
        api_key=KEY, base_url=OPENAI, http_client=httpx2.AsyncClient(transport=theirs)
    )
    await sdk.audio.transcriptions.create(
        file=("audio.ogg", note.data),
        model="gpt-transcribe",
        languages=["pt"],
        prompt="Names",
        response_format="json",
    )
    ours, theirs = requests
    assert (str(ours.url), form_of(ours)) == (str(theirs.url), form_of(theirs))
    assert (reading.text, reading.language, reading.usage.input_audio_seconds) == ("Hi", "pt", 60)
    assert reading.usage.cost > 0


async def test_a_long_recording_is_cut_at_silences_and_its_timestamps_are_offset():
    segment = {"start": 1, "end": 2, "text": " Word.", "avg_logprob": -0.1, "tokens": []}
    segment |= dict.fromkeys(
        ["id", "compression_ratio", "no_speech_prob", "seek", "temperature"], 0
    )
    options, requests = serving(
        answering(
            TranscriptionVerbose, text="Word.", duration=9, language="english", segments=[segment]
        )
    )
    pcm = ((b"\x00\x20" * 20 + b"\x00\xe0" * 20) * 400 * 8 + silence(0.6)) * 4
    transcriber = OpenAITranscriber(
        "whisper-large-v3", provider="groq", max_bytes=320_000, **options
    )
    reading = await transcriber.transcribe(recording(pcm, 16_000))
    files = [form_of(request)["file"][1] for request in requests]
    pieces = [samples_of(file)[1] for file in files]
    assert max(map(len, files)) <= 320_000
    assert b"".join(pieces) == pcm
    assert all(piece.endswith(silence(0.01)) for piece in pieces)
    starts = [sum(map(len, pieces[:number])) / 32_000 + 1 for number in range(len(pieces))]
    assert [segment.seconds[0] for segment in reading.segments] == pytest.approx(starts)
    assert reading.text == " ".join(["Word."] * len(pieces))
    assert reading.confidence == pytest.approx(0.905, abs=0.001)
    assert reading.usage.input_audio_seconds == pytest.approx(34.4)


async def test_speakers_are_kept_and_those_of_two_pieces_are_not_taken_for_the_same():
    segments = [
        {"id": who, "start": 0, "end": 1, "speaker": who, "text": "Hi."}
        | {"type": "transcript.text.segment"}
        for who in "AB"
    ]
    fields = {"text": "Hi. Hi.", "duration": 2, "task": "transcribe", "segments": segments}
    options, requests = serving(answering(TranscriptionDiarized, **fields))
    transcriber = OpenAITranscriber("my-diarize", base_url=COMPATIBLE, max_seconds=4, **options)
    reading = await transcriber.transcribe(recording(silence(5), 16_000))
    assert [each.speaker for each in reading.segments] == ["A", "B", "A (part 2)", "B (part 2)"]
    form = form_of(requests[0])
    assert (form["response_format"][1], form["chunking_strategy"][1]) == (b"diarized_json", b"auto")


async def test_another_container_is_converted_and_a_damaged_one_is_refused():
    options, requests = serving(answering(Transcription, text="Hi"))
    transcriber = OpenAITranscriber(**options)
    await transcriber.transcribe(sample("video.mp4"))
    name, data = form_of(requests[0])["file"]
    assert (name, samples_of(data)[0]) == ("audio.wav", 16_000)
    with pytest.raises(MediaError):
        await transcriber.transcribe(Attachment(b"\0junk" * 100, "audio/aac"))


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (401, {"error": {"message": f"Bad key {KEY}"}}, AuthenticationError),
        (200, {"error": {"message": "No"}}, ProviderError),
        (200, ["unexpected"], ProviderError),
    ],
)
async def test_failures_are_typed_and_hold_no_key(status, body, error):
    options, _ = serving(lambda request: httpx.Response(status, json=body))
    options |= {"base_url": COMPATIBLE, "max_retries": 0}
    for work in (
        OpenAITranscriber(**options).transcribe(recording(PCM * 2, 24_000)),
        OpenAISpeaker("voice", **options).synthesize("Hi"),
        OpenAISpeaker("voice", pcm_rate=24_000, **options).synthesize("Hi"),
        DeepgramSpeaker(**options).synthesize("Hi"),
        GeminiSpeaker(**options).synthesize("Hi"),
    ):
        with pytest.raises(error) as caught:
            await work
        assert KEY not in str(caught.value)


def streamed_wav(size):
    """As a server writes it before it knows the length."""
    file = recording(PCM, 24_000).data
    return file[:4] + b"\xff" * 4 + file[8:40] + size + file[44:]


@pytest.mark.parametrize("size", [1, 3, 10**6])
@pytest.mark.parametrize(
    "file",
    [
        streamed_wav(b"\xff" * 4),
        streamed_wav(bytes(4)),
        recording(PCM, 24_000).data + b"LIST\4\0\0\0INFO",
    ],
    ids=["huge size", "no size", "trailer"],
)
async def test_speech_streams_as_whole_samples_however_it_is_cut(file, size):
    options, requests = serving(in_chunks(file, size))
    speaker = OpenAISpeaker("kokoro", base_url=COMPATIBLE, body={"speed": 1.5}, **options)
    *audio, usage = [item async for item in speaker.stream("Hi", voice="nova")]
    assert b"".join(delta.data for delta in audio) == PCM
    assert {(delta.sample_rate, len(delta.data) % 2) for delta in audio} == {(24_000, 0)}
    assert (len(audio) > 1) == (size < len(PCM))
    assert (usage.output_audio_seconds, usage.cost) == (pytest.approx(0.1), None)
    body = json.loads(requests[0].content)
    assert TypeAdapter(SpeechCreateParams).validate_python(body) == body


async def test_a_server_that_answers_in_another_format_is_decoded():
    options, _ = serving(in_chunks(sample("voice_note.ogg").data, 5000))
    made = await OpenAISpeaker("voice", base_url=COMPATIBLE, **options).synthesize("Hi")
    assert made.media[0].duration > 1


@given(
    st.lists(st.sampled_from(["Word", " ", ". ", ", ", "好", "。", "\n", "x" * 30])).map("".join)
)
async def test_long_text_is_split_and_none_is_lost(text):
    options, requests = serving(in_chunks(PCM, 4801))
    speaker = OpenAISpeaker(
        "voice", base_url=COMPATIBLE, pcm_rate=24_000, max_characters=20, **options
    )
    made = await speaker.synthesize(text)
    pieces = [json.loads(request.content)["input"] for request in requests]
    assert all(0 < len(piece) <= 20 for piece in pieces)
    assert list(filter(str.isalnum, "".join(pieces))) == list(filter(str.isalnum, text))
    assert samples_of(made.media[0].data) == (24_000, PCM * len(pieces))


async def test_a_deepgram_request_is_the_one_that_the_sdk_makes():
    options, requests = serving(in_chunks(recording(PCM, 24_000).data, 999))
    speaker = DeepgramSpeaker(query={"mip_opt_out": True}, character_price=30, **options)
    made = await speaker.synthesize("Hello")
    sdk = AsyncDeepgramClient(api_key=KEY, httpx_client=options["http_client"])
    asked = {
        "model": "aura-2-thalia-en",
        "encoding": "linear16",
        "container": "wav",
        "mip_opt_out": True,
    }
    async for _ in sdk.speak.v1.audio.generate(text="Hello", **asked):
        pass
    ours, theirs = (
        (
            r.url.host,
            r.url.path,
            dict(r.url.params),
            r.headers["authorization"],
            json.loads(r.content),
        )
        for r in requests
    )
    assert ours == theirs
    assert samples_of(made.media[0].data) == (24_000, PCM)
    assert made.usage.cost == Decimal("0.00015")


def gemini_events(finish):
    def event(data, **more):
        part = {
            "inlineData": {
                "mimeType": "audio/L16;codec=pcm;rate=24000",
                "data": base64.b64encode(data).decode(),
            }
        }
        counts = {"promptTokenCount": 3, "candidatesTokenCount": 9}
        answer = {"candidates": [{"content": {"parts": [part]}, **more}], "usageMetadata": counts}
        gemini.GenerateContentResponse.model_validate_json(json.dumps(answer))
        return f"data: {json.dumps(answer)}\r\n\r\n".encode()

    return in_chunks(event(PCM[:101]) + event(PCM[101:], finishReason=finish), 500)


async def test_gemini_speaks_a_reply_that_is_stored_as_an_asset():
    options, requests = serving(gemini_events("STOP"))
    agent = Agent(ScriptedModel("**Hello**"), speaker=GeminiSpeaker(voice="Puck", **options))
    reply = await agent.run("Hi", output_modalities=["text", "audio"])
    assert samples_of(await reply.assets[0].read()) == (24_000, PCM)
    assert reply.usage.output_audio_seconds == pytest.approx(0.1)
    assert reply.usage.cost > 0
    body = json.loads(requests[0].content)
    assert gemini.Content.model_validate(body["contents"][0]).parts[0].text == "Hello"
    config = gemini.GenerationConfig.model_validate(body["generationConfig"])
    assert config.speech_config.voice_config.prebuilt_voice_config.voice_name == "Puck"
    assert body["store"] is False
    assert requests[0].headers["x-goog-api-key"] == KEY


@pytest.mark.parametrize(
    ("finish", "error"), [("SAFETY", ContentFilterError), ("MAX_TOKENS", ProviderError)]
)
async def test_speech_that_gemini_cuts_off_is_an_error(finish, error):
    with pytest.raises(error):
        await GeminiSpeaker(**serving(gemini_events(finish))[0]).synthesize("Hi")


def test_models_that_openai_shuts_down_name_their_successor():
    with pytest.warns(FutureWarning, match="2027-01-06. Use OpenAIRealtimeSpeaker"):
        OpenAISpeaker("gpt-4o-mini-tts", api_key=KEY)
    with pytest.warns(FutureWarning, match="2027-02-26"):
        OpenAITranscriber("whisper-1", api_key=KEY)
