"""The error for an optional package that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from multimodal_kit.errors import MissingExtraError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a missing module inside the block into an error that gives the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra ({error.name} is not installed). In a clone of "
            f'multimodal-kit, run: pip install ".[{extra}]" (with uv: uv sync --extra {extra})'
        ) from error
