import asyncio
import io
import wave

import pytest

from multimodal_kit import Agent, GenerateResponse, Media, Message, Store, tool
from multimodal_kit.errors import (
    AuthenticationError,
    ConfigurationError,
    HistoryError,
    LimitError,
    MediaError,
    ProviderConnectionError,
    ProviderError,
    RefusedError,
)
from multimodal_kit.messages import Reading
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.testing.voice import (
    ScriptedDetector,
    ScriptedRecognizer,
    ScriptedSpeaker,
    silence,
    sound,
)
from multimodal_kit.voice import TurnTaking, VoiceSession, parse_voice_event
from tests.local.models import MEDIA
from tests.voice.rig import PACE, Stalling, settle, talking

LONG = "One two three four five. Six seven eight nine ten."
PHOTO = MEDIA / "logo.png"


async def test_a_spoken_question_gets_a_spoken_answer_and_only_final_text_is_kept():
    recognizer = ScriptedRecognizer("What time is it?", partials=True)
    async with talking(recognizer, ["It is **noon**."]) as rig:
        await rig.say()
        await rig.idle()
    assert rig.states == ["listening", "processing", "speaking", "idle"]
    assert [(t.text, t.final) for t in rig.of("transcript")] == [
        ("What", False),
        ("What time is it?", True),
    ]
    assert rig.speaker.spoken == ["It is noon."]
    assert await rig.history() == [
        ("user", "What time is it?", False),
        ("assistant", "It is **noon**.", False),
    ]
    assert await rig.session.assets.list() == []
    for event in rig.events:
        assert parse_voice_event(event.model_dump_json()).model_dump() == event.model_dump()


async def test_transitions_and_speech_usage_are_stored():
    async with talking(["Hi"], ["Hello."]) as rig:
        await rig.say()
        await rig.idle()
    traces = rig.session.store.traces
    (trace_id,) = {event.trace_id for event in rig.of("state_changed")}
    trace = await traces.get(trace_id)
    assert [span.name for span in trace.spans if "cause" in span.attributes] == rig.states
    assert {"recognition", "synthesis"} < {span.name for span in trace.spans}
    turn = await traces.get(trace.spans[0].attributes["turn_trace_id"])
    assert turn.request_id == trace_id
    usage = await rig.session.usage()
    assert usage.input_audio_seconds == len(rig.recognizer.heard[0]) / 32_000
    assert usage.output_audio_seconds == pytest.approx(6 * PACE)
    assert usage.cost == 0
    assert usage.input_tokens == rig.of("turn_end")[0].usage.input_tokens


@pytest.mark.parametrize(("text", "first"), [("Well, let me", "Well,"), ("好的，我来", "好的，")])
async def test_speech_starts_while_the_model_still_writes(text, first):
    async with talking(["Hi"], Stalling(text)) as rig:
        await rig.say()
        await rig.until("reply_audio")
        assert rig.speaker.spoken == [first]
        assert not rig.of("turn_end")


async def test_markdown_code_and_keys_are_not_read_aloud():
    text = (
        "# Done\n- Here is ![a cat, in blue](asset:edited_final), from user_upload_001.\n"
        "```python\nprint('a. b')\n```\n"
        "See [the docs. Now](https://example.com/a) or edited_final, well-known."
    )
    async with talking(["Hi"], [text]) as rig:
        await rig.session.assets.add(PHOTO, key="edited_final")
        await rig.say()
        await rig.idle()
    words = " ".join(rig.speaker.spoken).replace(",", "").replace(".", "").split()
    assert " ".join(words) == "Done Here is from See the docs Now or well-known"


async def test_an_interruption_keeps_what_was_played_and_the_first_syllable():
    async with talking(["Count", "Stop"], [LONG, "Fine."], plays=False) as rig:
        await rig.say()
        await rig.until("turn_end")
        await rig.voice.feed(silence(1) + sound(0.7))
        assert rig.voice.state == "listening"
        await rig.until("stop_playback")
        rig.voice.played(1, 15 * PACE)  # the report that answers the stop
        rig.plays = True
        await rig.voice.feed(silence(1))
        await rig.idle()
    assert rig.states[2:] == ["speaking", "listening", "processing", "speaking", "idle"]
    assert (await rig.history())[1:3] == [
        ("assistant", "One two three", True),
        ("user", "Stop", False),
    ]
    assert "four" not in str(rig.model.requests[1].messages)
    assert sound(0.7) in rig.recognizer.heard[1]
    after = rig.events[rig.events.index(rig.of("stop_playback")[0]) :]
    assert {event.reply for event in after if event.type == "reply_audio"} == {2}


async def test_chinese_is_cut_at_the_character_that_was_reached():
    async with talking(["数数"], ["一二三四五六七八九十"], plays=False) as rig:
        await rig.say()
        await rig.until("reply_audio", 5)
        rig.voice.played(1, 4.5 * PACE)
    assert (await rig.history())[1] == ("assistant", "一二三四", True)


async def test_an_interruption_closes_the_model_and_the_speaker():
    closed = asyncio.Event()

    class Slow(ScriptedSpeaker):
        async def stream(self, text, *, voice=None):
            try:
                async for delta in super().stream(text):
                    yield delta
                await asyncio.Event().wait()
            finally:
                closed.set()

    async with talking(["Go", "No"], Stalling(LONG), speaker=Slow(), plays=False) as rig:
        await rig.say()
        await rig.until("reply_audio")
        await rig.voice.feed(sound(0.7))
        assert (await rig.until("turn_end")).finish_reason == "abort"
        await asyncio.wait_for(closed.wait(), 60)
        assert rig.model.closed
    assert await rig.history() == [("user", "Go", False), ("assistant", "", True)]


@pytest.mark.parametrize("heard", ["", "(coughs)", "[Cough]", "Ahem.", "Mm-hmm.", "咳咳"])
async def test_a_cough_does_not_end_a_reply(heard):
    async with talking(["Count", heard], [LONG], plays=False) as rig:
        await rig.say()
        await rig.until("turn_end")
        await rig.say(0.3)
        assert (await rig.until("transcript", 2)).text == ""
        rig.voice.played(1, 60)
        await rig.idle()
    assert not rig.of("stop_playback")
    assert (await rig.history())[1:] == [("assistant", LONG, False)]


async def test_a_short_word_does_end_a_reply_and_cough_can_be_an_answer():
    async with talking(["Cough.", "Stop."], [LONG, "Fine."], plays=False) as rig:
        await rig.say(0.3)
        await rig.until("turn_end")
        await rig.say(0.3)
        await rig.until("turn_end", 2)
    assert [text for role, text, _ in await rig.history() if role == "user"] == ["Cough.", "Stop."]


async def test_a_finished_tool_result_stays_and_the_tool_does_not_run_again():
    bookings = []

    def book() -> str:
        """Book a table."""
        bookings.append(1)
        return "booked"

    script = [call("book"), "It is booked for eight.", "Fine."]
    async with talking(["Book", "Wait"], script, tools=[book], plays=False) as rig:
        await rig.say()
        await rig.until("reply_audio")
        await rig.say()
        await rig.until("turn_end", 2)
    assert bookings == [1]
    assert "booked" in str((await rig.session.messages())[2].tool_results)
    assert (await rig.history())[3] == ("assistant", "", True)


async def test_words_before_a_slow_tool_are_spoken_and_then_it_is_processing():
    finish = asyncio.Event()

    async def look() -> str:
        """Look it up."""
        await finish.wait()
        return "found"

    script = [Message.assistant("Let me look", call("look")), "Found."]
    async with talking(["Look"], script, tools=[look]) as rig:
        await rig.say()
        await rig.until("state_changed", 4)
        finish.set()
        await rig.idle()
    assert rig.speaker.spoken == ["Let me look", "Found."]
    assert rig.states[1:] == ["processing", "speaking", "processing", "speaking", "idle"]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("steps", range(8))
async def test_the_question_survives_an_interruption_at_any_moment(steps, durable, tmp_path):
    model, store = ScriptedModel("Yes.", repeat=True), Store(tmp_path if durable else None)
    async with store, talking([], model, store=store, plays=False) as rig:
        await rig.voice.send("First")
        await settle(steps)
        rig.voice.interrupt()
        rig.plays = True
        await rig.voice.send("Second")
        await rig.idle()
        assert [text for role, text, _ in await rig.history() if role == "user"] == [
            "First",
            "Second",
        ]


async def test_a_photo_and_typed_text_join_the_spoken_turn_in_order():
    async with talking(["Describe this"], ["A logo."]) as rig:
        await rig.voice.attach("Before")
        await rig.voice.feed(sound(0.5))
        sending = asyncio.gather(rig.voice.send(Media(PHOTO)), rig.voice.send("briefly"))
        await settle(1)
        await rig.say()  # its final text comes while the photo is still being stored
        await sending
        await rig.idle()
    (request,) = rig.model.requests
    parts = (await rig.session.messages())[0].parts
    assert [getattr(part, "text", part.type) for part in parts] == [
        "Before Describe this",
        "image",
        "briefly",
    ]
    assert list(request.media) == ["user_upload_001"]


async def test_a_refused_file_raises_and_spares_the_spoken_turn():
    async with talking(["Describe this"], ["What?"]) as rig:
        await rig.voice.feed(sound(0.5))
        with pytest.raises(MediaError):
            await rig.voice.send(Media(PHOTO.read_bytes()[:200]))
        await rig.say()
        await rig.idle()
    assert (await rig.history())[0] == ("user", "Describe this", False)


async def test_speech_that_resumes_before_the_final_text_is_one_turn():
    go = asyncio.Event()

    class Late(ScriptedRecognizer):
        async def recognize(self, audio, *, language=None):
            results = [result async for result in super().recognize(audio)]
            if len(self.heard) == 1:
                await go.wait()
            yield results[-1]

    async with talking(Late("First half,", "second half."), ["Yes."]) as rig:
        await rig.say()
        await rig.say()
        await rig.until("transcript")
        go.set()
        await rig.idle()
    assert (await rig.history())[0] == ("user", "First half, second half.", False)


async def test_speech_past_the_longest_utterance_stays_one_turn_and_loses_no_audio():
    async with talking(["One", "two"], ["Yes."]) as rig:
        await rig.say(130)
        await rig.idle()
    assert (await rig.history())[0] == ("user", "One two", False)
    assert sound(130) in b"".join(rig.recognizer.heard)


async def test_push_to_talk_hears_only_while_pressed_and_interrupts_at_once():
    rules = TurnTaking(push_to_talk=True)
    async with talking(["Count", "Stop"], [LONG], turn_taking=rules, plays=False) as rig:
        await rig.voice.feed(sound(1))
        rig.voice.press()
        await rig.voice.feed(sound(0.1) + silence(2) + sound(0.1))
        rig.voice.release()
        await rig.until("reply_audio")
        rig.voice.press()
        assert rig.voice.state == "listening"
    assert rig.recognizer.heard == [sound(0.1) + silence(2) + sound(0.1)]


@pytest.mark.parametrize(
    ("rate", "size"), [(8000, 3), (16_000, 333), (44_100, 1001), (48_000, 10**7)]
)
async def test_any_rate_and_chunk_size(rate, size):
    audio = sound(0.5, rate) + silence(1, rate)
    async with talking(["Hi"], ["Hello."], sample_rate=rate, output_rate=8000) as rig:
        for start in range(0, len(audio), size):
            await rig.voice.feed(audio[start : start + size])
        await rig.idle()
    samples = memoryview(rig.recognizer.heard[0]).cast("h")
    assert sum(abs(sample - 0x2000) < 400 for sample in samples) == pytest.approx(8000, abs=100)
    assert {event.sample_rate for event in rig.of("reply_audio")} == {8000}
    assert rig.of("reply_audio")[-1].end == pytest.approx(6 * PACE, abs=0.01)


async def test_microphone_audio_is_stored_when_asked():
    async with talking(["Hi"], ["Hello."], keep_audio=True) as rig:
        await rig.say()
        await rig.idle()
    asset = await rig.session.assets.get(rig.of("asset_added")[0].asset.key)
    with wave.open(io.BytesIO(await asset.read())) as file:
        assert file.readframes(10**6) == rig.recognizer.heard[0]


async def test_a_dropped_recogniser_reconnects_and_hears_it_all():
    async with talking(
        [ProviderConnectionError("Dropped", retryable=True), "Hi"], ["Hello."]
    ) as rig:
        await rig.say()
        await rig.idle()
    assert "Reconnecting" in rig.of("degraded")[0].degradation.reason
    assert sound(1) in rig.recognizer.heard[0]


async def test_failures_are_events_and_the_conversation_goes_on():
    heard = [AuthenticationError("Bad key"), "One", "Two"]
    async with talking(heard, [ProviderError("Down"), "Hello."]) as rig:
        for _ in heard:
            await rig.say()
            await rig.idle()
    assert [event.code for event in rig.of("turn_error")] == ["authentication", "provider"]
    assert rig.speaker.spoken == ["Hello."]


async def test_failed_synthesis_falls_back_to_the_next_voice_and_then_to_text():
    first, second = (
        ScriptedSpeaker(error=ProviderError("Down"), id="a:1"),
        ScriptedSpeaker(id="b:2"),
    )
    async with talking(["Hi", "Hi"], [LONG, LONG], speaker=[first, second]) as rig:
        await rig.say()
        await rig.idle()
        second.error = RuntimeError("private")
        await rig.say()
        await rig.idle()
    assert " ".join(second.spoken) == LONG
    reasons = [event.degradation.reason for event in rig.of("degraded")]
    assert reasons[0] == "a:1 could not speak: Down. Trying b:2."
    assert reasons[2].endswith("text only.")
    assert "private" not in reasons[2]
    assert (await rig.history())[3] == ("assistant", LONG, False)


async def test_engines_that_do_not_stream_are_taken_from_the_agent():
    class Whole:
        id = "whole:file"
        synthesize = ScriptedSpeaker(seconds_per_character=0.01).synthesize

        async def transcribe(self, audio, *, language=None):
            return Reading(text=f"{audio.mime_type} {language}")

    agent = Agent(ScriptedModel("Hello."), transcriber=Whole(), speaker=Whole())
    async with VoiceSession(agent, detector=ScriptedDetector(), language="de") as voice:
        await voice.feed(sound(1) + silence(1))
        seconds = 0
        async for event in voice:  # nothing reports, so the clock ends the reply
            seconds = getattr(event, "end", seconds)
            if getattr(event, "cause", None) == "done":
                break
    assert seconds == pytest.approx(0.06, abs=0.005)
    assert [m.text for m in await voice.session.messages()] == ["audio/wav de", "Hello."]


async def test_synthesis_waits_for_a_slow_player():
    async with talking(["Talk"], [f"{LONG} " * 40], plays=False) as rig:
        await rig.say()
        await rig.until("turn_end")
        await settle()
        end = rig.of("reply_audio")[-1].end
        assert 10 < end < 13
        rig.voice.played(1, end)
        await settle()
        assert 20 < rig.of("reply_audio")[-1].end < 26


async def test_events_that_nobody_reads_are_bounded(monkeypatch):
    monkeypatch.setattr("multimodal_kit.voice._tasks.MAX_UNREAD_EVENTS", 300)
    agent = Agent(ScriptedModel("word " * 1000, repeat=True))
    voice = VoiceSession(
        agent, recognizer=ScriptedRecognizer(), speaker=[], detector=ScriptedDetector()
    )

    async def talk():
        for _ in range(50):
            await voice.send("More")
            await voice.wait_idle()

    async with voice:
        with pytest.raises(LimitError, match="unread"):
            await talk()
    events = [event async for event in voice]
    turns = sum(event.type == "turn_end" for event in events)
    assert turns > 5
    assert "".join(e.text for e in events if e.type == "text_delta") == "word " * 1000 * turns


@pytest.mark.parametrize("approved", [True, False])
async def test_a_tool_that_needs_approval_waits_for_resume_and_speech_denies_it(approved):
    paid = []

    @tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        paid.append(1)
        return "paid"

    async with talking(["Pay", "Never mind"], [call("pay"), "Done."], tools=[pay]) as rig:
        await rig.say()
        (pending,) = (await rig.until("turn_end")).pending
        with pytest.raises(HistoryError, match=pending.id):
            await rig.voice.resume({"other": True})
        await (rig.voice.resume({pending.id: True}) if approved else rig.say())
        await rig.idle()
    assert paid == [1] * approved
    assert rig.speaker.spoken == ["Done."]
    assert await rig.session.pending() == []


async def test_a_microphone_that_goes_quiet_ends_the_utterance(monkeypatch):
    monkeypatch.setattr("multimodal_kit.voice.session._MICROPHONE_GONE", 0)
    async with talking(["Hi"], ["Hello."]) as rig:
        await rig.voice.feed(sound(1))
        assert (await rig.until("turn_end")).text == "Hello."


@pytest.mark.parametrize("played", [0, 60])
async def test_a_session_that_is_deleted_while_it_speaks_stays_deleted(played):
    async with talking(["Secret"], ["Hello."], plays=False) as rig:
        await rig.say()
        await rig.until("turn_end")
        await rig.session.delete()
        rig.voice.played(1, played)
        await settle()
    assert await rig.history() == []
    assert await rig.session.store.traces.list() == []


async def test_a_session_that_is_deleted_before_the_next_reply_stays_deleted():
    asked = asyncio.Event()

    async def never(request):
        asked.set()
        await asyncio.Event().wait()

    async with talking(["Secret"], [LONG, never], plays=False) as rig:
        await rig.say()
        await rig.until("turn_end")
        await rig.voice.send("Something else")
        await asked.wait()
        await rig.session.delete()
    assert (await rig.session.store.maintenance.sessions()).items == []


async def test_closing_keeps_typed_text_and_refuses_more():
    async with talking(["Lost"], []) as rig:
        await rig.voice.feed(sound(1))
        await rig.voice.send("Typed")
    assert await rig.history() == [("user", "Typed", False)]
    with pytest.raises(ConfigurationError, match="closed"):
        await rig.voice.feed(b"")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs a recogniser"),
        ({"recognizer": ScriptedRecognizer()}, "needs a speaker"),
        ({"sample_rate": 16}, "hertz"),
    ],
)
def test_a_setup_that_cannot_work_is_refused(options, words):
    with pytest.raises(ConfigurationError, match=words):
        VoiceSession(Agent(ScriptedModel()), **options)


async def test_a_reply_that_ends_for_an_unknown_reason_is_spoken_and_traced_as_failed():
    cut = GenerateResponse(Message.assistant("The total is"), finish_reason="unknown")
    async with talking(["Total?"], [cut]) as rig:
        await rig.say()
        assert (await rig.until("turn_end")).finish_reason == "unknown"
        await rig.idle()
    assert rig.speaker.spoken == ["The total is"]
    assert [t.spans[0].status for t in await rig.session.store.traces.list()] == ["error"] * 2


@pytest.mark.parametrize(("typed", "kept"), [("Pin 1234", ["Pin ####"]), ("Secret", [])])
async def test_input_that_no_turn_answers_passes_through_the_hooks(typed, kept):
    def screen(event):
        if "Secret" in event.text:
            raise RefusedError("No secrets.")
        event.inputs = [event.text.replace("1234", "####")]

    session = Store().session("call", user="alice")
    async with VoiceSession(
        Agent(ScriptedModel(), hooks=[screen]),
        session=session,
        recognizer=ScriptedRecognizer("Lost"),
        speaker=ScriptedSpeaker(),
        detector=ScriptedDetector(),
    ) as voice:
        await voice.feed(sound(1))
        await voice.send(typed)
    assert [message.text for message in await session.messages()] == kept
