"""The names by which a `map` job knows its task and its inputs again in a later run.

They are hashes that become the ids of stored sessions, so they must come out the same in any
process and any release. If one changes, finished rows are paid for again.
"""

import hashlib
import io
import os
from collections.abc import (
    Mapping,
    Sequence,
    Set,
)
from datetime import date
from enum import Enum
from functools import partial
from inspect import ismethod
from numbers import Number
from pathlib import PurePath
from types import FunctionType, NoneType
from typing import Any
from uuid import UUID

from multimodal_kit.agent._run import AgentConfig
from multimodal_kit.agent._schemas import children
from multimodal_kit.assets import Asset, Media
from multimodal_kit.assets.references import Reference
from multimodal_kit.assets.source import Url, is_picture
from multimodal_kit.errors import (
    MediaError,
    redact,
)

_DATA = (NoneType, str, bytes, Number, Enum, date, UUID, PurePath)


def task_id(config: AgentConfig, prompt: Sequence[str | Media], deps: object) -> str:
    """Blocks. It covers all that an answer depends on, apart from the input."""
    router, tools = config.router, [tool.spec for tool in config.tools.values()]
    engines = [engine and engine.id for engine in (*router.models, router.ocr, router.transcriber)]
    schema = config.output and config.output.schema
    setup = [
        engines,
        # A function's text may differ for each input, so it is compared with each stored row's.
        ["a function"] if callable(config.instructions) else config.instructions,
        config.settings,
        config.context_policy,
        tools,
        schema,
        deps,
        *config.provider_tools,
    ]
    return hashed([_described(setup, {}), input_id(prompt)])[:12]


def input_id(items: Sequence[str | Media]) -> str:
    """Blocks. It covers names and bytes, so a file that was changed is asked about again."""
    return hashed([item if isinstance(item, str) else _facts(item) for item in items])[:32]


def name_of(items: Sequence[str | Media]) -> str | None:
    """What a row calls its input: the first file that has a name, or else the first text."""
    files = (_name(item) for item in items if isinstance(item, Media))
    return next(filter(None, files), None) or next((x for x in items if isinstance(x, str)), None)


def hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _described(value: Any, seen: dict[int, object]) -> object:
    """Data by its value, a function by its name and words, and any other object by its type."""
    if isinstance(value, _DATA):
        return value
    if id(value) in seen:
        return "again"
    seen[id(value)] = value  # kept, so that its id is not given to another
    if isinstance(function := value.__func__ if ismethod(value) else value, FunctionType):
        code = function.__code__
        return code.co_qualname, [word for word in code.co_consts if isinstance(word, str)]
    inside = children(value)
    if isinstance(value, partial):
        inside = value.func, value.args, value.keywords
    elif isinstance(value, Mapping):
        inside = list(value.items())
    described = [_described(child, seen) for child in inside]
    if isinstance(value, Set):  # its order differs between processes
        described.sort(key=ascii)
    return type(value).__qualname__, described


def _facts(item: Media) -> tuple[object, ...]:
    return _name(item), item.filename, item.description, item.view, _digest(item.source)


def _name(item: Media) -> str | None:
    source = item.source
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Reference):
        return source.location
    if isinstance(source, Url) and not source.address.startswith("data:"):
        return redact(source.address)
    name = item.filename or getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) and name else getattr(source, "key", None)


def _digest(source: Any) -> str:
    """What lives elsewhere is known by its address, so that resuming downloads nothing."""
    if isinstance(source, Asset):
        return source.digest
    if isinstance(source, Url):
        return hashed(source.address)
    if isinstance(source, Reference):
        return source.location if "://" in source.location else _digest(source.location)
    if is_picture(source):
        pixels = hashlib.sha256(source.tobytes()).hexdigest()
        return hashed([pixels, source.mode, source.size, source.getpalette()])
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
