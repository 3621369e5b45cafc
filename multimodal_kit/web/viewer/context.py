"""One request: who asks, for what, and the addresses that its page holds."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Final, NamedTuple
from urllib.parse import urlencode

from starlette.requests import Request

from multimodal_kit.assets import Asset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.sessions import Session, Store
from multimodal_kit.web.serving import Signer
from multimodal_kit.web.viewer.html import Child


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


class Page(NamedTuple):
    title: str
    body: Child
    section: str = ""


class Refusal(Exception):
    def __init__(self, status: int, title: str, detail: str) -> None:
        self.status, self.title, self.detail = status, title, detail


@dataclass(frozen=True)
class ViewerRequest:
    request: Request
    store: Store
    access: Access
    signer: Signer
    address_seconds: float

    def asked(self, name: str) -> str | None:
        return self.request.query_params.get(name) or None

    def number(self, name: str, default: int) -> int:
        text = self.asked(name) or str(default)
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise ConfigurationError(f"{name}= takes a whole number.")
        return int(text)

    def session(self) -> Session:
        """The session that the address names."""
        return self.store.session(self.asked("session") or "", user=self.user(self.asked("user")))

    def user(self, user: str | None) -> str:
        if not self.access.covers(user or ""):
            raise Refusal(403, "Not permitted", "You may not see this user's sessions.")
        return user or ""


def link(page: str, session: Session | None = None, /, **query: str | int | None) -> str:
    """Relative, and every page is at the top, so the viewer works wherever it is mounted."""
    named = {"user": session.user, "session": session.id} if session else {}
    given = urlencode({name: value for name, value in {**named, **query}.items() if value})
    return f"./{page}?{given}" if given else f"./{page}"
