import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from multimodal_kit import Message
from multimodal_kit.errors import ProviderError
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.testing.voice import ScriptedRecognizer, silence, sound
from multimodal_kit.voice import TRANSITIONS, State
from multimodal_kit.voice.clauses import ClauseSplitter
from tests.voice.rig import settle, talking

REPLY = "First of all, one. Then two."
ACTIONS = "speech cough silence press release type attach interrupt play play_some break_speaker"


async def act(rig, action, number, typed):
    voice = rig.voice
    audio = {"speech": sound(0.6), "cough": sound(0.15), "silence": silence(0.7)}
    if action in audio:
        await voice.feed(audio[action])
    elif action in ("type", "attach"):
        typed.append(f"typed{number}.")
        await (voice.send if action == "type" else voice.attach)(typed[-1])
    elif action.startswith("play"):
        for last in rig.of("reply_audio")[-1:]:
            voice.played(last.reply, last.end if action == "play" else last.end / 2)
    elif action == "break_speaker":
        rig.speaker.error = None if rig.speaker.error else ProviderError("Down")
    else:
        getattr(voice, action)()


async def drive(actions, utterances, answers):
    async def work() -> str:
        """Take a while."""
        await settle(10)
        return "done"

    kinds = {
        "text": REPLY,
        "tool": Message.assistant(REPLY, call("work")),
        "fail": ProviderError("No"),
    }
    heard = [
        {"words": f"said{number}.", "none": "", "fail": ProviderError("No")}[kind]
        for number, kind in enumerate(utterances)
    ]
    model = ScriptedModel(*(kinds[kind] for kind in answers), REPLY, repeat=True)
    recognizer, typed = ScriptedRecognizer(*heard, "", repeat=True, partials=len(heard) % 2), []
    tasks = asyncio.all_tasks()
    async with talking(recognizer, model, tools=[work], plays=False) as rig:
        for number, (action, steps) in enumerate(actions):
            await act(rig, action, number, typed)
            await settle(steps)
        rig.plays = True
        rig.voice.release()
        await act(rig, "type", "last", typed)
        await rig.idle()
    assert asyncio.all_tasks() == tasks
    return rig, typed


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS.split()), st.sampled_from([0, 1, 2, 5, 12, 60])),
        min_size=4,
        max_size=30,
    ),
    st.lists(st.sampled_from(["words", "words", "none", "fail"]), max_size=8),
    st.lists(st.sampled_from(["text", "tool", "fail"]), max_size=6),
)
async def test_any_order_of_events_keeps_the_rules(actions, utterances, answers):
    rig, typed = await drive(actions, utterances, answers)
    # Only the table's transitions happen, and all of them are in stored traces.
    state, stopped = State.IDLE, set()
    for event in rig.events:
        if event.type == "state_changed":
            assert (event.previous, event.state) == (state, TRANSITIONS[state, event.cause])
            state = event.state
        elif event.type == "stop_playback":
            assert state in (State.PROCESSING, State.SPEAKING)
            stopped.add(event.reply)
        elif event.type == "reply_audio":
            assert state is State.SPEAKING
            assert event.reply not in stopped
    assert state is State.IDLE
    traces = await rig.session.store.traces.list(limit=1000)
    assert sum("cause" in span.attributes for t in traces for span in t.spans) == len(rig.states)
    # No bug was reported as an error, and the scripted model found every request valid.
    assert {event.code for event in rig.of("turn_error")} <= {"provider"}
    # All that was said and typed is in history once and in order; replies are cut between words.
    history = await rig.history()
    words = " ".join(text for role, text, _ in history if role == "user").split()
    finals = sorted((t.utterance, t.text) for t in rig.of("transcript") if t.final and t.text)
    assert [word for word in words if word.startswith("said")] == [text for _, text in finals]
    assert [word for word in words if word.startswith("typed")] == typed
    for role, text, interrupted in history:
        if role == "assistant":
            assert text.split() == REPLY.split()[: len(text.split()) if interrupted else None]


def split(chunks):
    splitter = ClauseSplitter()
    return [clause for chunk in chunks for clause in splitter.feed(chunk)] + splitter.flush()


@pytest.mark.parametrize(
    "clauses",
    [
        ["Sure, ", "it costs 3.50, or 1,000 yen. ", "Dr. Lee, e.g. today, agrees! ", "Why"],
        ["1. First item\n", "2. Second item"],
        ["“Yes.” ", "**No.** ", "It's John's. ", "See [a. b](https://x.y/z). ", "Run `a. b` now"],
        ["你好，", "今天天气很好，我们出去吧。", "好吗？"],
    ],
)
def test_clauses_end_where_a_reader_would_pause(clauses):
    assert [clause.text for clause in split("".join(clauses))] == clauses


PIECES = [
    *"`[]()!.,\n 。，好",
    "```",
    "word",
    "Dr.",
    ". ",
    "1.",
    "](http://a.b)",
    "word " * 40,
    "好" * 200,
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.lists(st.integers(0, 60)))
def test_chunking_makes_no_difference_to_clauses(text, cuts):
    whole = split([text])
    bounds = [0, *sorted(cuts), 10**6]
    assert split(text[start:end] for start, end in pairwise(bounds)) == whole == split(text)
    assert all(text[:end].endswith(piece) for piece, end in whole)
    assert "```" in text or "".join(piece for piece, _ in whole) == text
