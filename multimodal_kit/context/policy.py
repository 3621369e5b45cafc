"""How much a model is shown, and what is known about it for one request."""

from dataclasses import dataclass
from typing import Literal

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Capabilities
from multimodal_kit.metering import UsageMeter
from multimodal_kit.protocols import Captioner, Embedder, ModelAdapter, OcrEngine, Transcriber

_WINDOW_IMAGES = 6
_RECALL_IMAGES, _RECALL_TOKENS = 4, 9000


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
    max_recall_tokens: int | None = None
    """For what recall brings back. By default about four images, or 9,000 tokens of text."""
    max_recall_readings: int = 32
    """How many images or scanned pages recall may have an engine read in one turn."""
    paid_recall: bool = False
    """Let recall call an OCR engine, a transcriber or an embedder that is paid for."""
    captioner: Captioner | None = None
    """A vision model that describes each picture of which nothing was said, as it leaves view."""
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
        for name in ("summarizer", "captioner"):
            if isinstance(getattr(self, name), str):
                raise ConfigurationError(
                    f"The {name} is an adapter, not a name. Pass adapters.resolve_model(name)."
                )
        for name in (
            "max_input_tokens",
            "max_image_side",
            "max_frames",
            "frame_interval",
            "max_recall_tokens",
        ):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ConfigurationError(f"ContextPolicy.{name} must be above zero, not {value}.")


def input_budget(capabilities: Capabilities, max_output_tokens: int | None = None) -> int:
    """The model's context, less room for the answer and for error in counting."""
    context = capabilities.context_tokens
    answer = min(
        max_output_tokens or min(capabilities.max_output_tokens, context // 4), context // 2
    )
    return int(min(context - answer, capabilities.max_input_tokens or context) * 0.95)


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
    captioner: Captioner | None
    embedder: Embedder | None
    meter: UsageMeter
    tools_take: frozenset[str]
    """The kinds of media that the application's tools can be given."""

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
    def recall_share(self) -> int:
        """The most for a long upload of this turn, or for a request about the whole of one."""
        return self.budget * 3 // 5

    @property
    def recall_budget(self) -> int:
        usual = max(_RECALL_IMAGES * self.image_tokens, _RECALL_TOKENS)
        return min(self.policy.max_recall_tokens or usual, self.recall_share)

    @property
    def media_budget(self) -> int:
        if self.policy.max_media_tokens is not None:
            return self.policy.max_media_tokens
        if self.keeps_all:
            return self.budget * 3 // 4
        # Documents and transcripts share the window, however cheap the model's images are.
        return min(_WINDOW_IMAGES * max(self.image_tokens, 700), self.budget // 2)
