"""The agent, which is what most applications call, and the stream of one of its turns.

An agent holds only settings. The conversation is in a `Session`, and the work is in `_loop.py`.
"""

import asyncio
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from decimal import Decimal
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from multimodal_kit import limits
from multimodal_kit._tasks import run_sync
from multimodal_kit.agent import _loop
from multimodal_kit.agent._builtin_tools import Builtins
from multimodal_kit.agent._parts import Prompt, gather_inputs
from multimodal_kit.agent._run import AgentConfig, Instructions, Run, RunOptions
from multimodal_kit.agent._schemas import Output
from multimodal_kit.agent.reply import OutputT, Reply
from multimodal_kit.agent.run_context import Hook
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import MediaInput
from multimodal_kit.context import ContextPolicy
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.events import Event
from multimodal_kit.messages import ModelSettings
from multimodal_kit.protocols import Embedder, OcrEngine, Speaker, Transcriber
from multimodal_kit.routing import ModalityRouter, Models
from multimodal_kit.sessions import Decisions, Session, Store, Turn

if TYPE_CHECKING:
    from multimodal_kit.agent._batch import MapOptions
    from multimodal_kit.messages.provider_tools import ProviderTool


class TurnStream:
    """Use it as `async with agent.stream(...) as events: async for event in events`.

    The turn starts with the first event that is asked for. Leaving the block early cancels it.
    """

    def __init__(self, run: Run, events: AsyncGenerator[Event, None]) -> None:
        self._run, self._events = run, events
        self._waiting: asyncio.Task[Any] | None = None
        self._aborted = self._ended = False

    @property
    def turn(self) -> Turn:
        """The session's turn, with its trace and what it has used so far."""
        return self._run.turn

    def check_cost(self) -> None:
        """Raise `LimitError` if the turn, with what was `also_spent`, is past its `max_cost`."""
        replace(self.turn.usage_limits, max_tokens=None).check(self.turn.usage)

    def abort(self) -> None:
        """Stop the turn from any task of its loop. The stream ends with the reason `"abort"`."""
        if self._waiting and not self._aborted:
            self._waiting.cancel()
        self._aborted = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._ended:
            raise StopAsyncIteration
        self._run.turn.bind()
        if not self._aborted:
            task = self._waiting = asyncio.current_task()
            try:
                return await self._events.__anext__()
            except StopAsyncIteration:
                pass
            except BaseException as error:
                ours = self._aborted and isinstance(error, asyncio.CancelledError)
                if not (ours and task and task.uncancel() == 0):
                    self._ended = True
                    raise
            finally:
                self._waiting = None
        await self.aclose()
        return self._run.reply()._as_event(typed=self._run.config.output is not None)

    async def aclose(self) -> None:
        self._ended = True
        self._run.turn.bind()
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()


class Agent(Generic[OutputT]):
    """Runs turns. It holds no conversation, so one agent serves any number of sessions at once.

    `model` is an adapter, `"provider:name"`, a list of those (the first, then backups) or a router.
    `builtin_tools` names those that may be offered; `()` is none. With `keep_audio=False`, the user's
    recordings are deleted once transcribed. `max_tokens` and `max_cost` (US dollars) bound each run.
    """

    def __init__(
        self,
        model: Models | ModalityRouter,
        *,
        tools: "Iterable[Tool | ProviderTool | Callable[..., Any]]" = (),
        instructions: Instructions | None = None,
        settings: ModelSettings | None = None,
        context_policy: ContextPolicy | None = None,
        output_type: type[OutputT] | None = None,
        transcriber: Transcriber | None = None,
        ocr: OcrEngine | None = None,
        speaker: Speaker | None = None,
        embedder: Embedder | None = None,
        store: Store | None = None,
        hooks: Sequence[Hook] = (),
        builtin_tools: Collection[str] | None = None,
        keep_audio: bool = True,
        max_rounds: int = limits.MAX_ROUNDS,
        max_generations: int = limits.MAX_GENERATIONS,
        max_tool_output: int = limits.MAX_TOOL_OUTPUT,
        tool_timeout: float = limits.TOOL_TIMEOUT,
        output_retries: int = limits.OUTPUT_RETRIES,
        max_tokens: int | None = None,
        max_cost: Decimal | float | None = None,
    ) -> None:
        self._owns_router = not isinstance(model, ModalityRouter)
        if not isinstance(model, ModalityRouter):
            model = ModalityRouter(model, transcriber=transcriber, ocr=ocr, speaker=speaker)
        elif transcriber or ocr or speaker:
            raise ConfigurationError(
                "With a ModalityRouter, give transcriber, ocr and speaker to the router."
            )
        self.store = store
        own_tools, provider_tools = _sorted_tools(list(tools))
        self._config = AgentConfig(
            router=model,
            tools=own_tools,
            provider_tools=provider_tools,
            builtins=Builtins(builtin_tools, model, embedder),
            instructions=instructions,
            settings=settings,
            context_policy=context_policy,
            embedder=embedder,
            output=None if output_type in (None, str) else Output(output_type),
            hooks=hooks,
            keep_audio=keep_audio,
            max_rounds=max_rounds,
            max_generations=max_generations,
            max_tool_output=max_tool_output,
            tool_timeout=tool_timeout,
            output_retries=output_retries,
            max_tokens=max_tokens,
            max_cost=max_cost,
        )

    @property
    def router(self) -> ModalityRouter:
        return self._config.router

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The application's own tools, by name."""
        return self._config.tools

    @property
    def settings(self) -> ModelSettings | None:
        return self._config.settings

    @property
    def output_schema(self) -> Mapping[str, Any] | None:
        """The JSON Schema of the `output_type`, or `None` if replies are plain text."""
        return self._config.output.schema if self._config.output else None

    async def run(
        self,
        prompt: Prompt,
        *media: MediaInput,
        session: Session | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[OutputT]:
        """Run one turn. A `str` is always text; a `Path`, bytes, a file or a PIL image is media.

        Without `session` it runs in a new one: in `store`, or else in memory while the reply lives.
        """
        run = Run(self._config, session or self.new_session(), options, streamed=False)
        return await _finished(run, _loop.from_inputs(run, gather_inputs(prompt, media)))

    def run_sync(
        self,
        prompt: Prompt,
        *media: MediaInput,
        session: Session | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[OutputT]:
        """`run`, for scripts and notebooks. It works under a running event loop too."""
        return run_sync(self.run(prompt, *media, session=session, **options))

    def stream(
        self,
        prompt: Prompt,
        *media: MediaInput,
        session: Session | None = None,
        **options: Unpack[RunOptions],
    ) -> TurnStream:
        """`run`, as events. The last is `TurnEnd`, which has the reply."""
        run = Run(self._config, session or self.new_session(), options, streamed=True)
        return TurnStream(
            run, _loop.turn_events(run, _loop.from_inputs(run, gather_inputs(prompt, media)))
        )

    async def resume(
        self, session: Session, decisions: Decisions, **options: Unpack[RunOptions]
    ) -> Reply[OutputT]:
        """Go on with a turn that paused for approval, from any process. It can be done only once."""
        run = Run(self._config, session, options, streamed=False)
        return await _finished(run, _loop.from_decisions(run, decisions))

    def resume_stream(
        self, session: Session, decisions: Decisions, **options: Unpack[RunOptions]
    ) -> TurnStream:
        """`resume`, as events."""
        run = Run(self._config, session, options, streamed=True)
        return TurnStream(run, _loop.turn_events(run, _loop.from_decisions(run, decisions)))

    async def map(
        self, prompt: Prompt, inputs: Iterable[Prompt], **options: "Unpack[MapOptions]"
    ) -> list[dict[str, Any]]:
        """Run the prompt on each input, and return a row for each, in order, for a DataFrame.

        An input is media, or a list of text and media. A row has `input`, `output`, `error`, `model`,
        tokens, `cost` and `degradations`, and a column for each field of a typed output.
        """
        from multimodal_kit.agent._batch import MapJob

        def run_under(config: AgentConfig) -> Callable[..., Any]:
            agent = copy(self)
            agent._config = config
            return agent.run

        return await MapJob(self._config, self.store, run_under, prompt, options).run(inputs)

    def map_sync(
        self, prompt: Prompt, inputs: Iterable[Prompt], **options: "Unpack[MapOptions]"
    ) -> list[dict[str, Any]]:
        """`map`, for scripts and notebooks."""
        return run_sync(self.map(prompt, inputs, **options))

    async def aclose(self) -> None:
        """Close the adapters that the agent made from names. What was passed in stays open."""
        if self._owns_router:
            await self.router.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def new_session(self) -> Session:
        """A session with a new id: in `store`, or else in memory for as long as it is held."""
        return (self.store or Store()).new_session()


async def _finished(run: Run, opening: _loop.Events) -> Reply[Any]:
    async with aclosing(_loop.turn_events(run, opening)) as events:
        async for _ in events:
            pass
    return run.reply()


def _sorted_tools(tools: Sequence[Any]) -> "tuple[dict[str, Tool], list[ProviderTool]]":
    """The application's own tools by name, and those that the provider runs."""
    if all(isinstance(tool, Tool | FunctionType) for tool in tools):
        return _by_name(tools), []
    from multimodal_kit.messages.provider_tools import ProviderTool

    if any(isinstance(tool, type) and issubclass(tool, ProviderTool) for tool in tools):
        raise ConfigurationError("Give a provider's tool with its brackets, such as WebSearch().")
    own = _by_name(tool for tool in tools if not isinstance(tool, ProviderTool))
    theirs = {tool.name: tool for tool in tools if isinstance(tool, ProviderTool)}
    if shared := own.keys() & theirs.keys():
        raise ConfigurationError(
            f"{min(shared)!r} is the name of the provider's tool. Rename yours with "
            "tool(function, name=...)."
        )
    return own, list(theirs.values())


def _by_name(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for given in tools:
        made = given if isinstance(given, Tool) else Tool(given)
        if named.setdefault(made.name, made) is not made:
            raise ConfigurationError(
                f"Two tools are named {made.name!r}. Rename one with tool(function, name=...)."
            )
    return named
