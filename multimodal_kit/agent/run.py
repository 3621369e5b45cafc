"""The state of one turn of an agent."""

import asyncio
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from multimodal_kit._tasks import resolved
from multimodal_kit._value import check_options
from multimodal_kit.agent.ceilings import Ceilings
from multimodal_kit.agent.references import ReferenceScanner
from multimodal_kit.agent.reply import Reply
from multimodal_kit.agent.run_context import HookEvent, RunContext
from multimodal_kit.agent.shapes import Scene
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Asset
from multimodal_kit.context import History
from multimodal_kit.errors import ToolError
from multimodal_kit.events import Degraded
from multimodal_kit.messages import Degradation, FinishReason, Modality, ToolCallPart
from multimodal_kit.sessions import Session

if TYPE_CHECKING:
    from multimodal_kit.agent.agent import Agent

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
        self.ceilings = Ceilings(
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
            await resolved(hook(event))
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

    def scene(self) -> Scene:
        current = [slot.key for row in self.history.rows[self.history.turn :] for slot in row.slots]
        return Scene(self.session.assets, self.history.shown_sizes, current)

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
