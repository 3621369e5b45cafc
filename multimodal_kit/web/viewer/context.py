"""What every page of the viewer is given and gives back: the request, its access, and the page.

A user id from a URL passes through `ViewerRequest.user`, which refuses one that the visitor's
`Access` does not cover.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Final, NamedTuple
from urllib.parse import urlencode

from multimodal_kit._imports import needs_extra
from multimodal_kit.assets import Asset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.sessions import Session, Store
from multimodal_kit.web.serving import Signer
from multimodal_kit.web.viewer.html import Child

with needs_extra("web", "The viewer"):
    from starlette.requests import Request


class _Everyone(Enum):
    EVERYONE = "everyone"


EVERYONE: Final = _Everyone.EVERYONE


@dataclass(frozen=True)
class Access:
    """The sessions and traces of one user, or of `EVERYONE`.

    An asset for which `media` is false shows as "not permitted", and so do its renditions.
    Text that is in the messages themselves is still shown. `instructions` says whether the
    instructions that models were given are shown; by default they are only with `EVERYONE`.
    """

    user: str | _Everyone
    media: Callable[[Asset], bool] = lambda asset: True
    instructions: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.user, str | _Everyone):
            raise TypeError(
                f"Access takes a user's id or EVERYONE, not {type(self.user).__name__}. To refuse "
                "a visitor, return None from the rule."
            )

    @property
    def only(self) -> str | None:
        """The one user whose data may be seen, or `None` for everyone's."""
        return self.user if isinstance(self.user, str) else None

    @property
    def sees_instructions(self) -> bool:
        return self.only is None if self.instructions is None else self.instructions

    def covers(self, user: str) -> bool:
        return self.only in (None, user)


class HtmlPage(NamedTuple):
    """A page without its frame. `section` is the tab to highlight."""

    title: str
    body: Child
    section: str = ""


class Redirect(NamedTuple):
    address: str


class ErrorPage(Exception):
    """Raise it to answer with this status and explanation in place of the page."""

    def __init__(self, status: int, title: str, detail: str) -> None:
        self.status, self.title, self.detail = status, title, detail


@dataclass(frozen=True)
class ViewerRequest:
    """One request, from a visitor whom the application's rule has let in."""

    http: Request
    store: Store
    access: Access
    signer: Signer
    address_seconds: float

    def param(self, name: str) -> str | None:
        """A query parameter, or `None` if it is missing or empty."""
        return self.http.query_params.get(name) or None

    def number(self, name: str, default: int) -> int:
        text = self.param(name) or str(default)
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise ConfigurationError(f"{name}= takes a whole number.")
        return int(text)

    def session(self) -> Session:
        """The session that the address names."""
        return self.store.session(self.param("session") or "", user=self.user(self.param("user")))

    def user(self, user: str | None) -> str:
        """Return this user id if the visitor may see that user's data."""
        if not self.access.covers(user or ""):
            raise ErrorPage(403, "Not permitted", "You may not see this user's sessions.")
        return user or ""


def link(page: str, session: Session | None = None, /, **query: str | int | None) -> str:
    """The URL of a page.

    It is relative, and all pages are siblings, so the viewer can be mounted anywhere.
    """
    named = {"user": session.user, "session": session.id} if session else {}
    given = urlencode({name: value for name, value in {**named, **query}.items() if value})
    return f"./{page}?{given}" if given else f"./{page}"
