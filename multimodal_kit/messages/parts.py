"""The parts of a message. Media parts hold a key, never bytes or a URL."""

from typing import Annotated, Any, Literal

from pydantic import Field

from multimodal_kit._value import Value


class Echo(Value):
    """Opaque state, such as a signature, that goes back unchanged to the provider that made it."""

    provider: str
    data: dict[str, Any]


class View(Value):
    """Which piece of an asset to show, and how."""

    region: tuple[int, int, int, int] | None = None
    """Left, top, right and bottom, in the original's upright pixels."""
    pages: tuple[int, ...] | None = None
    """Page numbers, from 1."""
    seconds: tuple[float, float] | None = None
    max_side: int | None = None
    """The longest side in pixels, in place of the policy's."""
    as_text: bool = False
    """Send the transcript or the text that is read from it, even to a model that takes the file."""
    label_only: bool = False


class TextPart(Value):
    type: Literal["text"] = "text"
    text: str
    echo: Echo | None = None


class MediaPart(Value):
    """The base of the parts that stand for an asset."""

    type: str
    key: str
    view: View | None = None
    echo: Echo | None = None


class ImagePart(MediaPart):
    type: Literal["image"] = "image"


class AudioPart(MediaPart):
    type: Literal["audio"] = "audio"


class VideoPart(MediaPart):
    type: Literal["video"] = "video"


class DocumentPart(MediaPart):
    type: Literal["document"] = "document"


class FilePart(MediaPart):
    """A file of any other type: tools can use it, and the model is told what it is."""

    type: Literal["file"] = "file"


AnyMediaPart = ImagePart | AudioPart | VideoPart | DocumentPart | FilePart
_MEDIA_PARTS: dict[str, type[AnyMediaPart]] = {
    "image": ImagePart,
    "audio": AudioPart,
    "video": VideoPart,
    "document": DocumentPart,
    "file": FilePart,
}


def media_part(kind: str, key: str, view: View | None = None) -> AnyMediaPart:
    """The part that stands for an asset of this kind."""
    return _MEDIA_PARTS[kind](key=key, view=view)


class ReasoningPart(Value):
    type: Literal["reasoning"] = "reasoning"
    text: str = ""
    echo: Echo | None = None


class ToolCallPart(Value):
    type: Literal["tool_call"] = "tool_call"
    id: str
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    malformed: str | None = None
    """What the model wrote, when that was not a JSON object; `arguments` is then empty."""
    echo: Echo | None = None


ResultPart = Annotated[TextPart | AnyMediaPart, Field(discriminator="type")]


class ToolResultPart(Value):
    type: Literal["tool_result"] = "tool_result"
    call_id: str
    name: str
    content: tuple[ResultPart, ...] = ()
    is_error: bool = False

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))


ContentPart = Annotated[
    TextPart | AnyMediaPart | ReasoningPart | ToolCallPart | ToolResultPart,
    Field(discriminator="type"),
]
