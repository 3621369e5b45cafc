"""One turn of an agent: the settings that it runs under, and what it has done so far.

The loop, the tool calls and the stream all work on a `Run`. It gets the agent's frozen settings and
not the agent, so nothing that a turn does can affect another.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from typing_extensions import TypedDict

from multimodal_kit._value import check_options
from multimodal_kit.agent._builtin_tools import Builtins
from multimodal_kit.agent._schemas import Output, ValidationContext
from multimodal_kit.agent.run_context import Deps, Hook, HookEvent, RunContext, Tally
from multimodal_kit.agent.tools import Tool, call_off_loop
from multimodal_kit.assets import Asset
from multimodal_kit.context import ContextPolicy
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.events import Degraded, Reply
from multimodal_kit.messages import (
    Citation,
    Degradation,
    FinishReason,
    Modality,
    ModelSettings,
    ToolCallPart,
)
from multimodal_kit.metering import UsageLimits
from multimodal_kit.protocols import Embedder
from multimodal_kit.routing import ModalityRouter
from multimodal_kit.sessions import Session
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.messages.provider_tools import ProviderTool

E = TypeVar("E", bound=HookEvent)
Instructions = str | Callable[[RunContext[Deps]], str | Awaitable[str]]
_PARALLEL_CONVERSIONS = 8


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """An agent's arguments, checked and ready to use."""

    router: ModalityRouter
    tools: Mapping[str, Tool]
    provider_tools: "Sequence[ProviderTool]"
    builtins: Builtins
    instructions: Instructions | None
    settings: ModelSettings | None
    context_policy: ContextPolicy | None
    embedder: Embedder | None
    output: Output | None
    hooks: Sequence[Hook]
    keep_audio: bool
    max_rounds: int
    max_generations: int
    max_tool_output: int
    tool_timeout: float
    output_retries: int
    max_tokens: int | None
    max_cost: Decimal | float | None

    def __post_init__(self) -> None:
        if not (isinstance(self.hooks, Collection) and all(map(callable, self.hooks))):
            raise ConfigurationError("hooks= takes a list of functions, such as hooks=[meter].")
        if not (isinstance(self.instructions, str | None) or callable(self.instructions)):
            raise ConfigurationError(
                "instructions= takes a str or a function of the RunContext, not a "
                f"{type(self.instructions).__name__}."
            )


class RunOptions(TypedDict, Generic[Deps], total=False):
    deps: Deps
    """Anything that tools, hooks and instructions need; they find it in `RunContext.deps`."""
    output_modalities: Sequence[Modality]
    request_id: str | None
    """Passed to providers and kept in the trace."""
    idempotency_key: str | None
    """A turn with a key that the session has seen gives the first reply and does not run again."""
    max_tokens: int | None
    max_cost: Decimal | float | None
    also_spent: Sequence[Usage]
    """What counts towards `max_cost` from outside the turn, such as speech. The list may grow."""


@dataclass
class RunResult:
    """What the reply will say. The turn is over once there is a `finish_reason`."""

    text: str = ""
    output: Any = None
    citations: Sequence[Citation] = ()
    assets: list[Asset] = field(default_factory=list)
    degradations: dict[Degradation, None] = field(default_factory=dict)
    pending: Sequence[ToolCallPart] = ()
    finish_reason: FinishReason | None = None


class Run:
    def __init__(
        self,
        config: AgentConfig,
        session: Session,
        options: RunOptions,
        streamed: bool,
        caller: RunContext | None = None,
        resumes: Collection[str] | None = None,
    ) -> None:
        check_options("A run", options, RunOptions)
        self.config, self.session, self.streamed = config, session, streamed
        self.resumes = resumes
        """For a run with no prompt, the ids of the calls that it takes up, if any."""
        self.turn = session.turn(
            request_id=options.get("request_id"),
            idempotency_key=options.get("idempotency_key"),
            usage_limits=UsageLimits(
                options.get("max_tokens", config.max_tokens),
                options.get("max_cost", config.max_cost),
                options.get("also_spent", ()),
            ),
            max_conversions=_PARALLEL_CONVERSIONS if config.router.parallel else 1,
            resumes=resumes or (),
        )
        self.tally = Tally(config.max_generations, caller._tally if caller else None)
        self.context = RunContext(session, options.get("deps"), self.turn, None, self.tally)
        self.modalities = options.get("output_modalities", ("text",))
        if "output_modalities" in options:
            config.router.check_outputs(self.modalities)
        if wanted := config.provider_tools:
            from multimodal_kit.messages.provider_tools import check_offered, lacking

            models = config.router.models
            if all(lacking(model.capabilities, wanted) for model in models):
                check_offered(models[0].id, models[0].capabilities, wanted)
        self.instructions: str | None = None
        self.rounds = self.bad_outputs = 0
        self.model = config.router.models[0]
        """The model that answered last."""
        self.tools = config.tools
        """Those that were offered in the latest request."""
        self.result = RunResult()
        self.repeat_of: Reply[Any] | None = None
        """The first reply, if this run repeats an idempotency key."""

    def context_of(self, call: ToolCallPart) -> RunContext:
        return RunContext(self.session, self.context.deps, self.turn, call.id, self.tally)

    async def hook(self, event: E) -> E:
        for hook in self.config.hooks:
            await call_off_loop(hook, event)
        return event

    def count_generation(self) -> None:
        self.turn.check_limits()
        self.tally.count_generation()

    def degraded(self, degradation: Degradation) -> list[Degraded]:
        """Record a degradation. Returns its event, unless an earlier round has reported it."""
        if degradation in self.result.degradations:
            return []
        self.result.degradations[degradation] = None
        return [Degraded(degradation=degradation)]

    def validation_context(self) -> ValidationContext:
        """What the model had before it when it wrote its last message."""
        history = self.turn.history
        current = [ref.key for row in history.rows[history.turn_start :] for ref in row.refs]
        return ValidationContext(
            self.session.assets,
            history.shown_sizes,
            current,
            history.documents,
            self.context.deps,
            history.withdrawn_keys,
        )

    def reply(self) -> Reply[Any]:
        result = self.result
        return self.repeat_of or Reply(
            text=result.text,
            output=result.output if self.config.output else result.text,
            assets=result.assets,
            citations=result.citations,
            finish_reason=result.finish_reason or "abort",
            pending=result.pending,
            model=self.model.id,
            usage=self.turn.usage,
            degradations=list(result.degradations),
            trace_id=self.turn.trace.id,
            session=self.session,
        )
