"""What tools, hooks and instructions can know about the run."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Generic

from typing_extensions import TypeVar

from multimodal_kit.assets import Asset, AssetRegistry, Media
from multimodal_kit.errors import ToolError
from multimodal_kit.messages import Degradation, GenerateRequest, GenerateResponse, ToolCallPart
from multimodal_kit.sessions import Session, Turn
from multimodal_kit.usage import Usage

Deps = TypeVar("Deps", default=Any)


@dataclass
class Tally:
    """What the tools of one run add up between them."""

    max_generations: int
    outer: "Tally | None" = None
    """That of the run whose tool this one is, and whose ceiling holds here too."""
    generations: int = 0
    degradations: list[Degradation] = field(default_factory=list)
    """Those that the run has yet to report."""

    def count_generation(self) -> None:
        if self.generations >= self.max_generations:
            raise ToolError(
                f"This turn has made its {self.generations} paid generations (Agent's max_generations)."
            )
        if self.outer:
            self.outer.count_generation()
        self.generations += 1


@dataclass(frozen=True)
class RunContext(Generic[Deps]):
    """Give a tool a parameter of this type to receive it. The model never sees that parameter."""

    session: Session
    deps: Deps
    turn: Turn
    call_id: str | None = None
    """In a tool, the id of the call that is running."""
    _tally: Tally | None = field(default=None, repr=False)

    @property
    def user(self) -> str:
        return self.session.user

    @property
    def assets(self) -> AssetRegistry:
        return self.session.assets

    @property
    def request_id(self) -> str:
        return self.turn.trace.request_id

    @property
    def usage(self) -> Usage:
        """What the turn has used so far."""
        return self.turn.usage

    def charge(self, used: Usage | Decimal | float) -> None:
        """Add what a tool used, or its cost in US dollars, to the turn."""
        if not isinstance(used, Usage):
            used = Usage(input_tokens=0, output_tokens=0, cost=Decimal(str(used)))
        self.turn.charge(used)

    def report(self, degradation: Degradation) -> None:
        """In a tool: tell the caller, in `Reply.degradations`, of a step down from what was asked."""
        if self._tally:
            self._tally.degradations.append(degradation)


@dataclass
class BeforeInput:
    """Before anything of the prompt is read or stored. Change `inputs` to change the prompt."""

    run: RunContext
    inputs: list[str | Media]

    @property
    def text(self) -> str:
        return "\n".join(item for item in self.inputs if isinstance(item, str))


@dataclass
class BeforeModel:
    """Before each attempt. Assign `request` to change what is sent."""

    run: RunContext
    model: str
    request: GenerateRequest


@dataclass
class AfterModel:
    """Before the response is stored. Assign `response` to change it."""

    run: RunContext
    request: GenerateRequest
    response: GenerateResponse


@dataclass
class BeforeTool:
    """After the arguments are validated. Change `arguments` to change the call."""

    run: RunContext
    call: ToolCallPart
    arguments: dict[str, Any]
    assets: Sequence[Asset]
    """Those that the tool is about to receive."""


@dataclass
class AfterTool:
    """Before the result is stored. Assign `result` to change it."""

    run: RunContext
    call: ToolCallPart
    result: Any
    error: Exception | None = None


HookEvent = BeforeInput | BeforeModel | AfterModel | BeforeTool | AfterTool
Hook = Callable[[HookEvent], Awaitable[None] | None]
"""Raise `RefusedError` to refuse: at a tool that is its result, and elsewhere it ends the turn."""
