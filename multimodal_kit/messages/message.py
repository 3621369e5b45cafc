"""One message model for every provider."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import Field

from multimodal_kit._value import Value
from multimodal_kit.limits import MAX_JSON_DEPTH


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


class Citation(Value):
    """The source of a stretch of text: a web page's `url`, or a document's `key` and `page`."""

    start: int
    end: int
    """The stretch is `text[start:end]`, of the part, message or reply that has the citation."""
    url: str | None = None
    key: str | None = None
    page: int | None = None
    """Counted from 1 in the whole document, whichever of its pages the model was sent."""
    title: str | None = None

    def shifted(self, characters: int) -> Self:
        """The same citation, for a text that has so many more characters in front."""
        start, end = self.start + characters, self.end + characters
        return self.model_copy(update={"start": start, "end": end})


class TextPart(Value):
    type: Literal["text"] = "text"
    text: str
    echo: Echo | None = None
    citations: tuple[Citation, ...] | None = None
    """Those that start in this part. In a request, they mark text that was read from a document."""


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


def nests_too_deeply(value: object) -> bool:
    """Whether a JSON value has more levels than history stores."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        holders = [it for it in level if isinstance(it, dict | list | tuple)]
        if not holders:
            return False
        level = [inner for it in holders for inner in (it.values() if isinstance(it, dict) else it)]
    return True


class ProviderToolPart(Value):
    """A step of a tool that the provider ran: its call, its result, or both.

    There is one part for each block that the provider sent, because the blocks must go back to it
    in their order. A call and a result that came apart have the same `id`.
    """

    type: Literal["provider_tool"] = "provider_tool"
    id: str
    name: str
    """`"web_search"`, `"code_execution"`, or the provider's own name for any other tool."""
    input: str | None = None
    """The queries or the code."""
    output: str | None = None
    """The pages that were found, or what the code printed."""
    is_error: bool = False
    echo: Echo | None = None

    @property
    def text(self) -> str:
        """The step in words, which is how any other model is told of it."""
        sides = (("input", self.input), ("error" if self.is_error else "output", self.output))
        # What a page or a program wrote must not be able to end its own quotation.
        quoted = [(side, text.replace("</", "<\\/")) for side, text in sides if text]
        return "".join(f"<{self.name}_{s}>\n{text}\n</{self.name}_{s}>\n" for s, text in quoted)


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
    TextPart | AnyMediaPart | ReasoningPart | ToolCallPart | ToolResultPart | ProviderToolPart,
    Field(discriminator="type"),
]


Role = Literal["system", "user", "assistant", "tool"]


class HasPart(Protocol):
    """An asset, as far as a message cares."""

    @property
    def part(self) -> AnyMediaPart: ...


class Message(Value):
    """A role and its parts. The constructors take text, parts and stored assets."""

    role: Role
    parts: tuple[ContentPart, ...]
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    interrupted: bool = False
    """The message was cut short by a cancel, an error or the user speaking."""
    id: str | None = None
    """Set when it is stored. It is the same in every process, and in a fork."""

    @classmethod
    def system(cls, text: str) -> Self:
        return cls(role="system", parts=(TextPart(text=text),))

    @classmethod
    def user(cls, *content: str | ContentPart | HasPart) -> Self:
        return cls.model_validate({"role": "user", "parts": _parts(content)})

    @classmethod
    def assistant(cls, *content: str | ContentPart | HasPart) -> Self:
        return cls.model_validate({"role": "assistant", "parts": _parts(content)})

    @classmethod
    def tool(
        cls, call: ToolCallPart, *content: str | ResultPart | HasPart, is_error: bool = False
    ) -> Self:
        """The result of one call."""
        fields = {"call_id": call.id, "name": call.name, "is_error": is_error}
        result = ToolResultPart.model_validate({**fields, "content": _parts(content)})
        return cls(role="tool", parts=(result,))

    @property
    def text(self) -> str:
        """The visible text, of tool results too, without reasoning."""
        glue = "" if self.role == "assistant" else "\n"  # providers split one answer into blocks
        return glue.join([p.text for p in self.parts if isinstance(p, TextPart | ToolResultPart)])

    @property
    def citations(self) -> list[Citation]:
        """An answer's sources, with `start` and `end` as indexes into `text`."""
        found, offset = list[Citation](), 0
        for part in self.parts:
            if part.type == "text":
                found += [citation.shifted(offset) for citation in part.citations or ()]
                offset += len(part.text)
        return found

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if part.type == "tool_call"]

    @property
    def tool_results(self) -> list[ToolResultPart]:
        return [part for part in self.parts if part.type == "tool_result"]

    @property
    def media(self) -> list[AnyMediaPart]:
        """The media parts in order, those inside tool results among them."""
        return [
            inner
            for part in self.parts
            for inner in (part.content if part.type == "tool_result" else (part,))
            if isinstance(inner, MediaPart)
        ]


def with_provider_tools_as_text(message: Message) -> Message:
    """An answer for a model that cannot take its provider's blocks back.

    Its signatures go too, since they vouch for those blocks.
    """
    parts = [
        TextPart(text=part.text)
        if part.type == "provider_tool"
        else part.model_copy(update={"echo": None})
        for part in message.parts
    ]
    return message.model_copy(update={"parts": tuple(parts)})


def _parts(content: Iterable[object]) -> list[object]:
    parts = [TextPart(text=x) if isinstance(x, str) else getattr(x, "part", x) for x in content]
    for part in parts:
        if not isinstance(part, Value):
            raise TypeError(
                f"A message holds text, parts and stored assets, not {type(part).__name__}. "
                "Store media first: Message.user(text, await session.assets.add(file))."
            )
    return parts
