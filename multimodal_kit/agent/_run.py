"""The state of one turn of an agent."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from multimodal_kit._tasks import maybe_await
from multimodal_kit._value import check_options
from multimodal_kit.agent._schemas import ValidationContext
from multimodal_kit.agent.reply import ReferenceScanner, Reply
from multimodal_kit.agent.run_context import HookEvent, RunContext
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Asset
from multimodal_kit.context import History
from multimodal_kit.errors import ConfigurationError, LimitError, OutputError, ToolError
from multimodal_kit.events import Degraded
from multimodal_kit.messages import (
    Degradation,
    FinishReason,
    GenerateResponse,
    Message,
    Modality,
    ToolCallPart,
)
from multimodal_kit.protocols import ModelAdapter, with_price
from multimodal_kit.sessions import Session
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.agent.agent import Agent


@dataclass
class UsageLimits:
    """Checked before each paid step. An answer's length is not known ahead, so the last may pass."""

    max_tokens: int | None = None
    max_cost: Decimal | float | None = None
    outside: Sequence[Usage] = ()
    """What is paid for the run outside its turn, such as a spoken exchange's speech. It may grow."""

    def check_call(self, used: Usage, model: ModelAdapter, input_tokens: int) -> None:
        planned = Usage(input_tokens=input_tokens, output_tokens=0)
        if self.max_cost is not None:
            planned = with_price(model, planned)
            if planned.cost is None:
                raise ConfigurationError(
                    f"max_cost cannot be kept, because the price of {model.id} is unknown. Install the "
                    "'prices' extra, give the adapter a price, or use max_tokens."
                )
        self.check(used + planned)

    def check(self, used: Usage) -> None:
        for name, limit, amount in (
            ("max_tokens", self.max_tokens, used.total_tokens),
            ("max_cost", self.max_cost, sum(self.outside, used).cost),
        ):
            if limit is None:
                continue
            if amount is None:
                raise LimitError(
                    f"{name} cannot be kept, as a step did not say what it used. Price it, or drop {name}."
                )
            if amount > Decimal(str(limit)):
                raise LimitError(
                    f"The next step would bring the run to {amount}, past {name}={limit}. Raise it to go on."
                )

    def __bool__(self) -> bool:
        return self.max_tokens is not None or self.max_cost is not None


E = TypeVar("E", bound=HookEvent)
_PARALLEL_READERS = 8


class RunOptions(TypedDict, total=False):
    deps: Any
    """Anything that tools, hooks and instructions need; they find it in `RunContext.deps`."""
    output_modalities: Sequence[Modality]
    request_id: str | None
    """Passed to providers and kept in the trace."""
    idempotency_key: str | None
    """A turn with a key that the session has seen gives the first reply and does not run again."""
    max_tokens: int | None
    max_cost: Decimal | float | None


class Run:
    def __init__(
        self, agent: "Agent[Any]", session: Session, options: RunOptions, streamed: bool
    ) -> None:
        check_options("A run", options, RunOptions)
        self.agent, self.session, self.streamed = agent, session, streamed
        self.turn = session.turn(request_id=options.get("request_id"))
        self.turn.key = options.get("idempotency_key")
        if agent.router.parallel:
            self.turn.reading = asyncio.Semaphore(_PARALLEL_READERS)
        self.context = RunContext(session, options.get("deps"), self.turn)
        self.modalities = options.get("output_modalities", ("text",))
        if "output_modalities" in options:
            agent.router.check_outputs(self.modalities)
        self.ceilings = UsageLimits(
            options.get("max_tokens", agent.max_tokens), options.get("max_cost", agent.max_cost)
        )
        self.turn.ceiling = self.ceilings.check
        self.references = ReferenceScanner(session.assets)
        self.instructions: str | None = None
        self.rounds = self.generations = self.bad_outputs = 0
        # Of the latest request:
        self.model = agent.router.models[0]
        self.tools: Mapping[str, Tool] = agent.tools
        # For the reply:
        self.text = ""
        self.output: Any = None
        self.assets: list[Asset] = []
        self.degradations: dict[Degradation, None] = {}
        self.pending: Sequence[ToolCallPart] = ()
        self.finish_reason: FinishReason | None = None
        self.repeat_of: Reply[Any] | None = None

    @property
    def history(self) -> History:
        return self.session.log.history

    async def hook(self, event: E) -> E:
        for hook in self.agent.hooks:
            await maybe_await(hook(event))
        return event

    def count_generation(self) -> None:
        if self.generations >= self.agent.max_generations:
            raise ToolError(
                f"This turn has made its {self.generations} paid generations (Agent's max_generations)."
            )
        self.turn.check_ceiling()
        self.generations += 1

    def degraded(self, degradation: Degradation) -> list[Degraded]:
        """Record a step down. Each round repeats it, and it is told once."""
        if degradation in self.degradations:
            return []
        self.degradations[degradation] = None
        return [Degraded(degradation=degradation)]

    def scene(self) -> ValidationContext:
        current = [ref.key for row in self.history.rows[self.history.turn :] for ref in row.refs]
        return ValidationContext(self.session.assets, self.history.shown_sizes, current)

    def reply(self) -> Reply[Any]:
        return self.repeat_of or Reply(
            text=self.text,
            output=self.output if self.agent.output else self.text,
            assets=self.assets,
            finish_reason=self.finish_reason or "abort",
            pending=self.pending,
            model=self.model.id,
            usage=self.turn.usage,
            degradations=list(self.degradations),
            trace_id=self.turn.trace.id,
            session=self.session,
        )


_CUT_OFF = "not run: the answer was cut off before this call was complete"


async def conclude(run: Run, response: GenerateResponse) -> None:
    """Set the run's result, unless the model must try its output again."""
    run.text, reason = response.message.text, response.finish_reason
    if unrun := response.message.tool_calls:
        await run.session.append(*(Message.tool(call, _CUT_OFF, is_error=True) for call in unrun))
    try:
        if run.agent.output:
            run.output = await run.agent.output.load(run.text, run.scene())
        run.finish_reason = "stop" if reason == "tool_calls" else reason
    except ToolError as problem:
        await _ask_again(run, reason, problem)


async def _ask_again(run: Run, reason: FinishReason, problem: ToolError) -> None:
    if reason == "refusal":
        raise OutputError(f"The model refused to give the output: {run.text[:300]}")
    if reason == "length":
        raise OutputError("The output was cut off. Raise ModelSettings.max_output_tokens.")
    if run.bad_outputs == run.agent.output_retries:
        raise OutputError(
            f"The model gave no valid output in {run.bad_outputs + 1} tries (output_retries). {problem}"
        )
    run.bad_outputs += 1
    await run.session.append(Message.user(f"{problem} Answer again, with JSON alone."))
