"""What makes an input the same one in a later run of a job."""

import hashlib
import io
import os
from collections.abc import Sequence
from typing import Any

from multimodal_kit.assets import Asset, Media
from multimodal_kit.assets.source import Url, is_picture
from multimodal_kit.errors import MediaError, redact


def fingerprint(task: str, inputs: Sequence[str | Media]) -> str:
    """Blocks. It covers names and bytes, so a file that was changed is asked about again."""
    pieces = [
        task,
        *(x if isinstance(x, str) else (name_of(x), x.view, _digest(x.source)) for x in inputs),
    ]
    return hashlib.sha256(ascii(pieces).encode()).hexdigest()[:32]


def name_of(item: str | Media) -> str | None:
    if isinstance(item, str):
        return item
    source = item.source
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Url) and not source.address.startswith("data:"):
        return redact(source.address)
    name = item.filename or getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) and name else getattr(source, "key", None)


def _digest(source: Any) -> str:
    if isinstance(source, Asset):
        return source.digest
    if isinstance(source, Url):
        return hashlib.sha256(source.address.encode()).hexdigest()
    if is_picture(source):
        return hashlib.sha256(
            source.tobytes() + repr((source.size, source.getpalette())).encode()
        ).hexdigest()
    try:
        if isinstance(source, str | os.PathLike):
            with open(os.path.expanduser(source), "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        opened = source if hasattr(source, "read") else io.BytesIO(source)
        opened.seek(0)
        return hashlib.file_digest(opened, "sha256").hexdigest()
    except (OSError, ValueError, AttributeError) as error:
        raise MediaError(
            f"Cannot read the input: {error}. Pass a path, bytes or a seekable file."
        ) from error
