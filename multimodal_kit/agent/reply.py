"""What a turn gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from pydantic_core import to_jsonable_python
from typing_extensions import TypeVar

from multimodal_kit.assets import Asset
from multimodal_kit.events import TurnEnd
from multimodal_kit.messages import Degradation, FinishReason, ToolCallPart
from multimodal_kit.sessions import Session
from multimodal_kit.usage import Usage

OutputT = TypeVar("OutputT", default=str)


@dataclass(frozen=True, kw_only=True)
class Reply(Generic[OutputT]):
    text: str
    """The model's last message."""
    output: OutputT
    """The validated `output_type`, or else the text. `None` if a typed turn paused or was aborted."""
    assets: Sequence[Asset]
    """What tools and the model made in this turn, in order."""
    finish_reason: FinishReason
    pending: Sequence[ToolCallPart] = ()
    """The calls that wait for `Agent.resume`."""
    model: str
    usage: Usage
    degradations: Sequence[Degradation]
    trace_id: str
    session: Session = field(repr=False)

    def __str__(self) -> str:
        return self.text

    def _as_event(self, typed: bool) -> TurnEnd:
        event = TurnEnd(
            finish_reason=self.finish_reason,
            text=self.text,
            output=plain(self.output) if typed else None,
            assets=tuple(asset.info for asset in self.assets),
            pending=tuple(self.pending),
            degradations=tuple(self.degradations),
            model=self.model,
            usage=self.usage,
            trace_id=self.trace_id,
        )
        event._reply = self
        return event


def plain(output: object) -> Any:
    """An output as JSON values, with keys for its assets."""
    return to_jsonable_python(output, fallback=lambda value: getattr(value, "key", str(value)))
