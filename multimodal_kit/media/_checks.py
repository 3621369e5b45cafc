"""The refusals that every kind of file shares."""

from collections.abc import Iterator
from contextlib import contextmanager

from multimodal_kit.errors import MediaError, MediaLimitError, MultimodalKitError
from multimodal_kit.limits import Limits


def check_limit(amount: float, unit: str, limits: Limits, setting: str) -> None:
    allowed = getattr(limits, setting)
    if amount > allowed:
        raise MediaLimitError(
            f"The file has {amount:,.0f} {unit}; the limit is {allowed:,.0f}. "
            f"Use a smaller file, or raise Limits({setting}=...)."
        )


def check_page(page: int, pages: int) -> None:
    if not 1 <= page <= pages:
        raise MediaError(f"There is no page {page}. Choose a page from 1 to {pages}.")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turn a decoder's failure into a `MediaError`. On bad bytes, decoders raise any type."""
    try:
        yield
    except (MultimodalKitError, MemoryError):
        raise
    except Exception as error:
        cause = str(error)[:200].rstrip(".") or type(error).__name__
        raise MediaError(
            f"The {what} is cut off or damaged ({cause}). Save or download it again."
        ) from error
