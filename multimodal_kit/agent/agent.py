"""The agent, which is what most applications call.

An agent holds only settings. The conversation is in a `Session`, and the work is in `_loop.py`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from multimodal_kit import adapters, limits
from multimodal_kit._tasks import run_sync
from multimodal_kit.agent import _loop
from multimodal_kit.agent._builtin_tools import Builtins
from multimodal_kit.agent._parts import Prompt, gather_inputs
from multimodal_kit.agent._run import AgentConfig, Instructions, Run, RunOptions
from multimodal_kit.agent._schemas import Output
from multimodal_kit.agent.run_context import Deps, Hook, RunContext
from multimodal_kit.agent.stream import TurnStream
from multimodal_kit.agent.tools import Tool, sorted_tools
from multimodal_kit.assets import Asset, MediaInput
from multimodal_kit.context import ContextPolicy
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.events import OutputT, Reply
from multimodal_kit.messages import ModelSettings
from multimodal_kit.protocols import (
    Embedder,
    ModelAdapter,
    OcrEngine,
    Speaker,
    Transcriber,
    close_adapter,
)
from multimodal_kit.routing import ModalityRouter, Models
from multimodal_kit.sessions import Session, Store

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from multimodal_kit.agent._batch import MapOptions
    from multimodal_kit.messages.provider_tools import ProviderTool

T = TypeVar("T")
_ENGINES = ("transcriber", "ocr", "speaker")
_PASSED_ON = {field.name for field in fields(AgentConfig)} - {
    "router",
    "provider_tools",
    "builtins",
    "output",
}


class Agent(Generic[OutputT, Deps]):
    """Runs turns. It holds no conversation, so one agent serves any number of sessions at once.

    `model` is an adapter, `"provider:name"`, a list of those (the first, then backups) or a router.
    `builtin_tools` names those that may be offered; `()` is none. With `keep_audio=False`, the user's
    recordings are deleted once transcribed. `max_tokens` and `max_cost` (US dollars) bound each run.
    `deps_type` is for type checkers, which then check each run's `deps`.
    """

    def __init__(
        self,
        model: Models | ModalityRouter,
        *,
        tools: "Iterable[Tool | ProviderTool | Callable[..., Any]]" = (),
        instructions: Instructions[Deps] | None = None,
        settings: ModelSettings | None = None,
        context_policy: ContextPolicy | None = None,
        output_type: "TypeForm[OutputT]" = str,  # type: ignore[assignment]
        deps_type: type[Deps] | None = None,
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
        self._made_router = not isinstance(model, ModalityRouter)
        self._builtin_tools, self._is_copy = builtin_tools, False
        self._named_for_copies: dict[str, ModelAdapter] = {}
        if not isinstance(model, ModalityRouter):
            model = ModalityRouter(model, transcriber=transcriber, ocr=ocr, speaker=speaker)
        elif transcriber or ocr or speaker:
            raise ConfigurationError(
                "With a ModalityRouter, give transcriber, ocr and speaker to the router."
            )
        self.store = store
        own_tools, provider_tools = sorted_tools(tools)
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
    def provider_tools(self) -> "Sequence[ProviderTool]":
        """The tools that the provider runs."""
        return self._config.provider_tools

    @property
    def instructions(self) -> Instructions[Deps] | None:
        return self._config.instructions

    @property
    def hooks(self) -> Sequence[Hook]:
        return self._config.hooks

    @property
    def settings(self) -> ModelSettings | None:
        return self._config.settings

    @property
    def output_schema(self) -> Mapping[str, Any] | None:
        """The JSON Schema of the `output_type`, or `None` if replies are plain text."""
        return self._config.output.schema if self._config.output else None

    @overload
    def with_options(self, *, output_type: "TypeForm[T]", **arguments: Any) -> "Agent[T, Deps]": ...
    @overload
    def with_options(self, **arguments: Any) -> "Agent[OutputT, Deps]": ...
    def with_options(self, **arguments: Any) -> "Agent[Any, Deps]":
        """A copy with these of the constructor's arguments changed, cheap enough for each request.

        It shares all that is unchanged. Models that copies name are made once, and this agent's
        `aclose` closes them.
        """
        config = self._config
        kept = {name: getattr(config, name) for name in _PASSED_ON} | {
            "tools": [*config.tools.values(), *config.provider_tools],
            "store": self.store,
            "builtin_tools": self._builtin_tools,
        }
        changed = Agent[Any, Deps](**{**kept, **arguments, **self._routing(arguments)})
        if "output_type" not in arguments:
            changed._config = replace(changed._config, output=config.output)
        changed._made_router |= self._made_router and changed.router is self.router
        changed._named_for_copies, changed._is_copy = self._named_for_copies, True
        return changed

    def _routing(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The model and engines of a copy. Engines stay unless it is given a router of its own."""
        model = arguments.get("model", self.router)
        if (
            "model" not in arguments
            and self._made_router
            and not arguments.keys().isdisjoint(_ENGINES)
        ):
            model = self.router.models
        if isinstance(model, ModalityRouter):
            return {"model": model}
        listed = [model] if isinstance(model, str) or not isinstance(model, Sequence) else model
        named = self._named_for_copies
        for name in listed:
            if isinstance(name, str) and name not in named:
                named[name] = adapters.resolve_model(name)
        engines = {name: arguments.get(name, getattr(self.router, name)) for name in _ENGINES}
        return {"model": [named[m] if isinstance(m, str) else m for m in listed], **engines}

    def as_tool(self, name: str, description: str, **options: Any) -> Tool:
        """This agent as another's tool, which takes a `prompt` and `assets`.

        It works under the caller's keys, `deps`, ceilings, trace and cancellation. Only its answer
        and the assets that it made enter the caller's history. `options` are those of `tool`.
        """
        if asking := [
            tool.name for tool in self.tools.values() if tool.options.get("needs_approval")
        ]:
            raise ConfigurationError(
                f"A sub-agent cannot pause, and its tool {asking[0]!r} needs approval. Give that "
                "tool to the caller, or approve the whole task with as_tool(..., needs_approval=True)."
            )

        async def delegate(run: RunContext, prompt: str, assets: list[Asset] | None = None) -> Any:
            return await _loop.answer_for(run, self._config, gather_inputs(prompt, assets or ()))

        return Tool(delegate, name=name, description=description, **options)

    async def run(
        self,
        prompt: "Prompt | None" = None,
        *media: MediaInput,
        session: Session | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Reply[OutputT]:
        """Run one turn. A `str` is always text; a `Path`, bytes, a file or a PIL image is media.

        With no prompt it answers the session's last message, or goes on after its last tool result.
        Without `session` it runs in a new one: in `store`, or else in memory while the reply lives.
        """
        return await _loop.finished(*self._opening(prompt, media, session, options, streamed=False))

    def _opening(
        self,
        prompt: "Prompt | None",
        media: Sequence[MediaInput],
        session: Session | None,
        options: RunOptions[Deps],
        streamed: bool,
    ) -> tuple[Run, _loop.Events]:
        inputs = None
        if prompt is not None or media:
            inputs = gather_inputs([] if prompt is None else prompt, media)
        session = session or self.new_session()
        run = Run(self._config, session, options, streamed, resumes=None if inputs else ())
        return run, _loop.from_inputs(run, inputs)

    async def add_message(
        self, prompt: "Prompt", *media: MediaInput, session: Session, deps: Deps | None = None
    ) -> None:
        """Store the user's message as `run` does, through `BeforeInput` hooks, but call no model."""
        run = Run(self._config, session, {"deps": deps}, streamed=False)
        async with run.turn:
            await session.append(await _loop.user_message(run, gather_inputs(prompt, media)))

    def run_sync(
        self,
        prompt: "Prompt | None" = None,
        *media: MediaInput,
        session: Session | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Reply[OutputT]:
        """`run`, for scripts and notebooks. It works under a running event loop too."""
        return run_sync(self.run(prompt, *media, session=session, **options))

    def stream(
        self,
        prompt: "Prompt | None" = None,
        *media: MediaInput,
        session: Session | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> TurnStream[OutputT]:
        """`run`, as events. The last is `TurnEnd`, which has the reply."""
        run, opening = self._opening(prompt, media, session, options, streamed=True)
        return TurnStream(run, _loop.turn_events(run, opening))

    async def resume(
        self,
        session: Session,
        decisions: Mapping[str, Any],
        *,
        approvals_only: bool = False,
        **options: Unpack[RunOptions[Deps]],
    ) -> Reply[OutputT]:
        """Go on with a paused turn, from any process. Each call can be resumed only once.

        By call id, give `True`, `False` or a reason for each call that needs approval. For a deferred
        call give its result: whatever a tool may return, or an exception. Set `approvals_only` if
        the decisions come from a user, who must not be able to make up a result.
        """
        run = Run(self._config, session, options, streamed=False, resumes=decisions)
        return await _loop.finished(run, _loop.from_decisions(run, decisions, approvals_only))

    def resume_stream(
        self,
        session: Session,
        decisions: Mapping[str, Any],
        *,
        approvals_only: bool = False,
        **options: Unpack[RunOptions[Deps]],
    ) -> TurnStream[OutputT]:
        """`resume`, as events."""
        run = Run(self._config, session, options, streamed=True, resumes=decisions)
        return TurnStream(
            run, _loop.turn_events(run, _loop.from_decisions(run, decisions, approvals_only))
        )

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

        job: type[MapJob] = MapJob
        if options.get("batch"):
            from multimodal_kit.agent._provider_batch import ProviderBatchJob

            job = ProviderBatchJob
        return await job(self._config, self.store, run_under, prompt, options).run(inputs)

    def map_sync(
        self, prompt: Prompt, inputs: Iterable[Prompt], **options: "Unpack[MapOptions]"
    ) -> list[dict[str, Any]]:
        """`map`, for scripts and notebooks."""
        return run_sync(self.map(prompt, inputs, **options))

    async def aclose(self) -> None:
        """Close the adapters that the agent made from names. What was passed in stays open."""
        if self._is_copy:
            return
        if self._made_router:
            await self.router.aclose()
        for adapter in list(self._named_for_copies.values()):
            await close_adapter(adapter)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def new_session(self) -> Session:
        """A session with a new id: in `store`, or else in memory for as long as it is held."""
        return (self.store or Store()).new_session()
