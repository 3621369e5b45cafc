"""One request: who asks, for what, and the addresses that its page holds."""

from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlencode

from starlette.requests import Request

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.sessions import Session, Store
from multimodal_kit.web.serving import Signer
from multimodal_kit.web.viewer.access import Access
from multimodal_kit.web.viewer.markup import Child


class Page(NamedTuple):
    title: str
    body: Child
    section: str = ""


class Refusal(Exception):
    def __init__(self, status: int, title: str, detail: str) -> None:
        self.status, self.title, self.detail = status, title, detail


@dataclass(frozen=True)
class Visit:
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
