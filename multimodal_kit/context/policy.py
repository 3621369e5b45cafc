"""How much a model is shown, and what is known about it for one request."""

from dataclasses import dataclass
from typing import Literal

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Capabilities
from multimodal_kit.protocols import ModelAdapter, OcrEngine, Transcriber
from multimodal_kit.usage import UsageMeter

_WINDOW_IMAGES = 6


@dataclass(frozen=True, kw_only=True)
class ContextPolicy:
    """What goes into a request. It never changes the record."""

    max_input_tokens: int | None = None
    """By default the model's context, less room for its answer."""
    max_media_tokens: int | None = None
    """For media of earlier turns. By default about six images."""
    media: Literal["window", "current_turn"] = "window"
    """`"current_turn"` attaches nothing older, except what is pinned."""
    recall: bool = True
    """Bring back what a message names or matches, if it is out of view."""
    summarizer: ModelAdapter | None = None
    """Summarises what trimming leaves out."""
    max_image_side: int = 1568
    max_frames: int = 16
    """For one video, or one look at a stretch of it."""
    frame_interval: float | None = None
    """Seconds between a video's frames. By default they follow changes of scene."""

    def __post_init__(self) -> None:
        if self.media not in ("window", "current_turn"):
            raise ConfigurationError(f"media is 'window' or 'current_turn', not {self.media!r}.")
        if isinstance(self.summarizer, str):
            raise ConfigurationError(
                "The summarizer is an adapter, not a name. Pass adapters.resolve_model(name)."
            )
        for name in ("max_input_tokens", "max_image_side", "max_frames", "frame_interval"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ConfigurationError(f"ContextPolicy.{name} must be above zero, not {value}.")


def input_budget(capabilities: Capabilities, max_output_tokens: int | None = None) -> int:
    """The model's context, less room for the answer and for error in counting."""
    context = capabilities.context_tokens
    answer = min(
        max_output_tokens or min(capabilities.max_output_tokens, context // 4), context // 2
    )
    return int((context - answer) * 0.95)


@dataclass(frozen=True, kw_only=True)
class Target:
    """The model that a request is for, and the means of reaching it."""

    model: str
    capabilities: Capabilities
    policy: ContextPolicy
    budget: int
    can_view: bool
    """Whether the model is offered `view_asset`."""
    ocr: OcrEngine | None
    transcriber: Transcriber | None
    meter: UsageMeter

    @property
    def keeps_all(self) -> bool:
        """A model that cannot ask to look again keeps all that fits."""
        can_ask = self.capabilities.tools and (self.capabilities.builtin_tools or self.can_view)
        return not can_ask

    @property
    def media_step(self) -> float:
        """The share of earlier media that goes at once, so that the cached prefix then stands."""
        return 1 / 4 if self.keeps_all else 1 / 2

    @property
    def image_tokens(self) -> int:
        """What an ordinary photo costs."""
        side = self.policy.max_image_side
        return self.capabilities.image_tokens.count((side, side * 3 // 4))

    @property
    def media_budget(self) -> int:
        if self.policy.max_media_tokens is not None:
            return self.policy.max_media_tokens
        if self.keeps_all:
            return self.budget * 3 // 4
        # Documents and transcripts share the window, however cheap the model's images are.
        return min(_WINDOW_IMAGES * max(self.image_tokens, 700), self.budget // 2)
