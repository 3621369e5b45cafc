"""One asset in the form in which one model is shown it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from multimodal_kit.assets import Asset
from multimodal_kit.context.layout import Frame
from multimodal_kit.context.policy import Target
from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.errors import UnsupportedMediaError
from multimodal_kit.messages import IMAGE_TYPES, Attachment, Degradation, Size, View

_MIN_SIDE = 256


class Cost(NamedTuple):
    tokens: int = 0
    images: int = 0
    """Images and pages."""
    inline_bytes: int = 0


@dataclass(frozen=True)
class Showing:
    form: Literal["original", "rendition", "text"]
    items: Sequence[str | Attachment]
    cost: Cost
    note: str = ""
    """What the label adds, such as the size shown."""
    renditions: tuple[str, ...] = ()
    shown_size: Size | None = None
    degradations: Sequence[Degradation] = ()


@dataclass(frozen=True)
class Ask:
    """An asset, the piece of it that is wanted, and the room that there is for it."""

    asset: Asset
    view: View
    target: Target
    tokens: int
    scale: float = 1
    """Below 1 when the request as a whole must shrink."""
    max_side: int | None = None
    """A provider's limit for this request."""
    spoken: bool = False

    @property
    def frame(self) -> Frame:
        capabilities = self.target.capabilities
        formula = capabilities.image_tokens
        wanted = self.view.max_side or self.target.policy.max_image_side
        if self.scale < 1:
            full = max(formula.fit((wanted, wanted * 3 // 4)))
            wanted = max(int(full * self.scale), min(full, _MIN_SIDE))
        return Frame(formula, min(wanted, self.max_side or capabilities.max_image_side))

    @property
    def image_types(self) -> list[str]:
        return sorted(self.target.capabilities.input_types & IMAGE_TYPES)

    def degraded(
        self, kind: Literal["converted", "text", "shrunk", "omitted"], reason: str
    ) -> Degradation:
        return Degradation(kind=kind, reason=reason, key=self.asset.key, model=self.target.model)

    def unsupported(self, remedy: str) -> UnsupportedMediaError:
        return UnsupportedMediaError(
            f"{self.target.model} cannot take {self.asset.key} ({self.asset.mime_type}). {remedy}"
        )

    def sendable(self, name: str, pieces: Sequence[Attachment]) -> list[Attachment]:
        """The pieces, each able to remember its copy in a Files API."""
        return [replace(p, uploads=self.asset.uploads(f"{name}#{n}")) for n, p in enumerate(pieces)]

    def cost_of(self, items: Sequence[str | Attachment]) -> Cost:
        """For text and images."""
        formula = self.target.capabilities.image_tokens
        images = [item for item in items if isinstance(item, Attachment)]
        tokens = sum(text_tokens(item) for item in items if isinstance(item, str))
        tokens += sum(formula.count((image.width or 1, image.height or 1)) for image in images)
        return Cost(tokens, len(images), sum(base64_size(len(image.data)) for image in images))


def base64_size(size: int) -> int:
    return (size + 2) // 3 * 4
