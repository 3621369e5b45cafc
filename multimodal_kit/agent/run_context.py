"""What tools, hooks and instructions can know about the run."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic

from typing_extensions import TypeVar

from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.messages import GenerateRequest, GenerateResponse, ToolCallPart
from multimodal_kit.sessions import Session, Turn
from multimodal_kit.usage import Usage

Deps = TypeVar("Deps", default=Any)


@dataclass(frozen=True)
class RunContext(Generic[Deps]):
    """Give a tool a parameter of this type to receive it. The model never sees that parameter."""

    session: Session
    deps: Deps
    turn: Turn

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


HookEvent = BeforeModel | AfterModel | BeforeTool | AfterTool
Hook = Callable[[HookEvent], Awaitable[None] | None]
"""Raise `RefusedError` to refuse: that ends the turn at a model call, and is a tool's result."""
