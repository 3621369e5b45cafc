"""`VoiceSession`, the application's side of a spoken conversation: audio in, events and audio out.

It knows nothing of microphones, loudspeakers or sockets, so the same class serves a desktop
program, the gateway and a test. It checks what it is given and passes it on to the listener and the
turn controller.
"""

import asyncio
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Self, TypedDict, Unpack, cast

from multimodal_kit import media
from multimodal_kit._tasks import uninterrupted
from multimodal_kit._value import check_options
from multimodal_kit.adapters.local.listening import SileroDetector, as_recognizer
from multimodal_kit.agent import Agent, Decisions, Prompt, RunOptions, gather_inputs
from multimodal_kit.assets import MediaInput
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.protocols import Speaker, Transcriber
from multimodal_kit.protocols.voice import SAMPLE_RATE, Recognizer, VoiceDetector
from multimodal_kit.sessions import Session
from multimodal_kit.voice.events import ReplyAudio, State, VoiceEvent
from multimodal_kit.voice.listening import Listener, TurnTaking
from multimodal_kit.voice.shared import VoiceSetup
from multimodal_kit.voice.turn_taking import TurnController

_SLICE = 16_384  # bytes of a large chunk that are handled before other tasks get a turn
_MICROPHONE_GONE = 3.0  # seconds without audio that end an utterance
_RATES = range(8_000, 192_001)


class VoiceOptions(TypedDict, total=False):
    """The options that a conversation passes to each of the agent's turns."""

    deps: Any
    max_tokens: int | None
    max_cost: Decimal | float | None


class VoiceSession:
    """Feed it the microphone in one task, and read its events in another. Use it with `async with`.

    Input is mono, 16-bit little-endian PCM at `sample_rate`. `recognizer` and `speaker` default to the
    agent's transcriber and speaker. A list of speakers is the first and then its backups; an empty
    one gives text alone. `voice` names a voice of the first. `keep_audio` stores each utterance
    among the session's assets. `deps`, `max_tokens` and `max_cost` go to each of the agent's turns.
    Its methods belong to one event loop.
    """

    def __init__(
        self,
        agent: Agent[Any],
        session: Session | None = None,
        *,
        recognizer: Recognizer | Transcriber | None = None,
        speaker: Speaker | Sequence[Speaker] | None = None,
        detector: VoiceDetector | None = None,
        turn_taking: TurnTaking = TurnTaking(),  # noqa: B008 (frozen)
        sample_rate: int = SAMPLE_RATE,
        output_rate: int | None = None,
        language: str | None = None,
        voice: str | None = None,
        keep_audio: bool = False,
        **options: Unpack[VoiceOptions],
    ) -> None:
        if sample_rate not in _RATES or (output_rate or SAMPLE_RATE) not in _RATES:
            raise ConfigurationError("sample_rate and output_rate are in hertz, 8000 to 192000.")
        check_options("VoiceSession", options, VoiceOptions)
        self.session = session or agent.new_session()
        if speaker is None:
            voice = voice or (agent.settings.voice if agent.settings else None)
        setup = VoiceSetup(
            agent=agent,
            session=self.session,
            recognizer=_recognizer(agent, recognizer),
            speakers=_speakers(agent, speaker),
            language=language,
            voice=voice,
            output_rate=output_rate,
            keep_audio=keep_audio,
            options=cast("RunOptions", options),
        )
        self._controller = controller = TurnController(setup)
        self._listener = Listener(
            turn_taking, controller.recognition.begin, controller.recognition.changed
        )
        self._detector = None if turn_taking.push_to_talk else detector or SileroDetector()
        self._resampler = media.Resampler(int(sample_rate), SAMPLE_RATE)
        self._feeding = asyncio.Lock()
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def state(self) -> State:
        return self._controller.state

    async def feed(self, pcm: bytes | bytearray | memoryview) -> None:
        """Take the microphone's next bytes, cut anywhere. It waits only while recognition is far behind."""
        self._check_open()
        data = memoryview(pcm).tobytes()
        async with self._feeding:
            await self._start()
            for start in range(0, len(data), _SLICE):
                if start:
                    await asyncio.sleep(0)
                await self._controller.room_to_listen()
                if self._controller.closed:
                    return
                self._listener.feed(self._resampler.feed(data[start : start + _SLICE]))
        self._watch_microphone()

    def press(self) -> None:
        """Start an utterance, interrupting any reply, and keep it open until `release`."""
        self._check_open()
        self._listener.press()

    def release(self) -> None:
        """End the utterance now. It works without `press` too, as at the end of a recording."""
        self._listener.release()

    async def send(self, prompt: Prompt, *media: MediaInput) -> None:
        """Typed text and files, as `Agent.run` takes them.

        They join the turn that the user is speaking; at any other time they start one, and interrupt
        any reply. A file that is refused raises here, and leaves the conversation as it was.
        """
        self._check_open()
        await self._controller.add(gather_inputs(prompt, media), starts_turn=True)

    async def attach(self, prompt: Prompt, *media: MediaInput) -> None:
        """Like `send`, but they wait for the user's next words and interrupt nothing."""
        self._check_open()
        await self._controller.add(gather_inputs(prompt, media), starts_turn=False)

    async def resume(self, decisions: Decisions) -> None:
        """Decide the calls in `TurnEnd.pending`. The turn goes on once its speech so far has played."""
        self._check_open()
        await self.session.check_decisions(decisions)
        self._controller.decide(decisions)

    def interrupt(self) -> None:
        """Stop the reply, if there is one, as speech would."""
        self._controller.interrupt()

    def played(self, reply: int, seconds: float) -> None:
        """Report how much of a reply's audio has come out of the loudspeaker.

        Until the first report, audio is taken to play in real time from when it is read. After it,
        only reports count: send some as each reply plays, at its end, and after `StopPlayback`.
        """
        if not seconds >= 0:
            raise ConfigurationError(
                f"played() takes seconds from the reply's start, not {seconds}."
            )
        self._controller.played(reply, seconds)

    async def wait_idle(self) -> None:
        """Return when nobody speaks, and history, usage and traces are up to date."""
        await self._controller.wait_idle()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> VoiceEvent:
        event = await self._controller.events.get()
        if event is None:
            raise StopAsyncIteration
        if isinstance(event, ReplyAudio):
            self._controller.audio_read(event)
        return event

    async def aclose(self) -> None:
        """Interrupt any reply, drop speech that has no final text yet, and end the events.

        The agent, the session and the engines stay open.
        """
        if self._watchdog:
            self._watchdog.cancel()
        self._listener.current = None
        await uninterrupted(self._controller.aclose())

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _start(self) -> None:
        if self._detector and not self._listener.detect:
            self._listener.detect = await self._detector.open()

    def _check_open(self) -> None:
        if self._controller.closed:
            raise ConfigurationError(
                "This VoiceSession is closed. Make a new one on the same session."
            )
        self._controller.events.check_room()

    def _watch_microphone(self) -> None:
        """End the utterance if audio stops arriving, since a muted microphone sends no silence."""
        if self._watchdog:
            self._watchdog.cancel()
        if self._listener.current:
            self._watchdog = asyncio.get_running_loop().call_later(_MICROPHONE_GONE, self._give_up)

    def _give_up(self) -> None:
        if not self._listener.is_pressed:
            self.release()


def _recognizer(agent: Agent[Any], given: Recognizer | Transcriber | None) -> Recognizer:
    engine = given or agent.router.transcriber_for(agent.router.models[0])
    if engine is None:
        raise ConfigurationError(
            "VoiceSession needs a recogniser. Pass recognizer=LocalRecognizer(), OpenAIRecognizer() "
            "or DeepgramRecognizer(), from multimodal_kit.adapters."
        )
    return as_recognizer(engine)


def _speakers(agent: Agent[Any], given: Speaker | Sequence[Speaker] | None) -> Sequence[Speaker]:
    if isinstance(given, Sequence):
        return given
    speaker = given or agent.router.speaker_for(agent.router.models[0])
    if speaker is None:
        raise ConfigurationError(
            "VoiceSession needs a speaker. Pass speaker=LocalSpeaker() or another from "
            "multimodal_kit.adapters, or speaker=[] for replies in text alone."
        )
    return [speaker]
