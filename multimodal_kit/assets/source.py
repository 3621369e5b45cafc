"""`Media`: a file that is not stored yet, with the options for storing and showing it.

Making one reads nothing. Its path, bytes or URL is opened when a registry adds it.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import IO, TYPE_CHECKING, Any, Literal, Self, TypeAlias

from pydantic_core import core_schema

from multimodal_kit.assets.asset import Asset
from multimodal_kit.assets.references import Reference, checked_location
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.limits import MAX_JSON_DEPTH
from multimodal_kit.messages import View
from multimodal_kit.messages.message import nests_too_deeply

if TYPE_CHECKING:
    from PIL.Image import Image

RawMedia: TypeAlias = "os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image"
MediaInput: TypeAlias = "RawMedia | Media | Asset"


@dataclass(frozen=True, repr=False)
class Url:
    """An address to download. It may hold a signature, so it has no `repr` that shows it."""

    address: str
    allow_private: bool


@dataclass(frozen=True, eq=False)
class Media:
    """A file on its way into a registry. Here a `str` is a local path."""

    source: "str | RawMedia | Asset | Url | Reference" = field(repr=False)
    _: KW_ONLY
    key: str | None = None
    alias: str | None = None
    """A name to move to it, as by `AssetRegistry.alias`."""
    filename: str | None = None
    description: str | None = None
    """Shown to the model in the asset's label."""
    mime_type: str | None = None
    """A hint; what the bytes are wins."""
    replaces: "str | Asset | Sequence[str | Asset] | Literal[True] | None" = True
    """What a tool's result takes the place of in the media window. By default that is the call's
    first input of the same kind, unless it is an upload. `None` replaces nothing."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The application's own JSON values; never shown to a model."""
    expires_in: timedelta | float | None = None
    """Seconds after which the asset is refused to everyone."""
    this_turn_only: bool = False
    """Erase it, and all that was derived from it, when the turn that adds it ends."""
    max_side: int | None = None
    """Show it with up to this many pixels a side, in place of the policy's."""
    as_text: bool = False
    """Show its transcript or text, even to a model that takes the file."""
    label_only: bool = False
    """Tell the model that it exists, but do not show it unless the model asks."""

    def __post_init__(self) -> None:
        if self.max_side is not None and self.max_side < 1:
            raise ConfigurationError(f"Media's max_side must be above zero, not {self.max_side}.")
        if self.metadata and nests_too_deeply(dict(self.metadata)):
            raise ConfigurationError(
                f"Media's metadata is nested over {MAX_JSON_DEPTH} levels deep. Flatten it, or "
                "store it as text."
            )

    @classmethod
    def from_url(cls, url: str, *, allow_private: bool = False, **options: Any) -> Self:
        """An http(s) or `data:` URL, copied when it is added. The URL itself is never kept.

        Loopback and private addresses are refused unless `allow_private` is set.
        """
        if not is_url(url):
            raise ConfigurationError(
                "Media.from_url takes http, https and data: URLs. For a local file use Media(path)."
            )
        return cls(Url(url, allow_private), **options)

    @classmethod
    def reference(
        cls, location: str | os.PathLike[str], *, allow_private: bool = False, **options: Any
    ) -> Self:
        """An object in your own bucket or on your disk, or a public URL, used where it is.

        It is read once when it is added, and never copied, changed or deleted. The library reads it
        with its own credentials, so never take `location` from a user.
        """
        return cls(Reference(checked_location(location), allow_private), **options)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """So that a tool's result model can have Media fields."""
        return core_schema.is_instance_schema(cls)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        """A model reads returned media as its key. It cannot write any, so as input this raises."""
        return {"type": "string"} if handler.mode == "serialization" else handler(schema)

    @property
    def describes_anew(self) -> bool:
        """Whether it sets an option that is stored. An asset never changes, so it is then copied."""
        stored = self.key, self.filename, self.description, self.metadata, self.this_turn_only
        return any(stored) or self.expires_in is not None

    @property
    def view(self) -> View | None:
        view = View(max_side=self.max_side, as_text=self.as_text, label_only=self.label_only)
        return None if view == View() else view


def is_url(text: str) -> bool:
    """Whether `Media.from_url` takes it."""
    return text[:8].lower().startswith(("http://", "https://", "data:"))


def as_media(source: Any) -> Media:
    return source if isinstance(source, Media) else Media(source)


def is_picture(value: object) -> bool:
    """Whether it is a PIL image, without importing Pillow to find out."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, getattr(pillow, "Image", ()))


def is_raw_media(value: object) -> bool:
    raw = isinstance(value, os.PathLike | bytes | bytearray | memoryview)
    return raw or is_picture(value) or callable(getattr(value, "read", None))
