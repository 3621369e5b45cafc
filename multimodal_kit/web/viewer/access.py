"""What one visitor may see."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Final

from multimodal_kit.assets import Asset


class _Everyone(Enum):
    EVERYONE = "everyone"


EVERYONE: Final = _Everyone.EVERYONE


@dataclass(frozen=True)
class Access:
    """The sessions and traces of one user, or of `EVERYONE`.

    An asset for which `media` is false shows as "not permitted", and so do its renditions.
    Text that is in the messages themselves is still shown.
    """

    user: str | _Everyone
    media: Callable[[Asset], bool] = lambda asset: True

    def __post_init__(self) -> None:
        if not isinstance(self.user, str | _Everyone):
            raise TypeError(
                f"Access takes a user's id or EVERYONE, not {type(self.user).__name__}. To refuse "
                "a visitor, return None from the rule."
            )

    @property
    def only(self) -> str | None:
        """The one user to whom it is limited."""
        return self.user if isinstance(self.user, str) else None

    def covers(self, user: str) -> bool:
        return self.only in (None, user)
