"""What is known about an asset, without its bytes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from multimodal_kit._value import Value
from multimodal_kit.messages.message import AnyMediaPart, media_part

Kind = Literal["image", "audio", "video", "document", "file"]


class Measures(Value):
    """What inspecting a file finds. Width and height are upright; duration is in seconds."""

    kind: Kind
    mime_type: str
    width: int | None = None
    height: int | None = None
    duration: float | None = None
    pages: int | None = None
    """Of a document or a multi-page TIFF."""
    frames: int | None = None
    """Of an animated image."""
    has_audio: bool | None = None
    """Of a video."""


class AssetInfo(Measures):
    """A frozen description of a stored asset."""

    key: str
    size: int
    digest: str
    """SHA-256 of the original bytes, in hexadecimal."""
    created_at: datetime
    expires_at: datetime | None = None
    this_turn_only: bool = False
    filename: str | None = None
    description: str | None = None
    tool: str | None = None
    """The tool that made it (`"model"` for a model's own output); `None` for an upload."""
    parents: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    """The assets whose place this one takes in the media window."""
    members: tuple[str, ...] = ()
    """Of an archive or a mail: the assets that were unpacked from it, in order."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """The application's own; never shown to a model."""

    @property
    def part(self) -> AnyMediaPart:
        return media_part(self.kind, self.key)
