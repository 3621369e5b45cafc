"""The viewer as an ASGI app: its routes, its access check, and the frame around every page.

The pages show text and files that strangers wrote. So besides escaping all text, each is sent with
a policy that lets no script run but the viewer's own.
"""

import os
from base64 import b64encode
from collections.abc import Awaitable, Callable
from functools import cache, partial
from hashlib import sha256

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import maybe_await
from multimodal_kit.errors import (
    AssetNotFoundError,
    ConfigurationError,
    MultimodalKitError,
    RefusedError,
    redact,
)
from multimodal_kit.limits import ADDRESS_SECONDS
from multimodal_kit.sessions import Store
from multimodal_kit.storage.namespaces import is_reserved
from multimodal_kit.web.serving import Signer
from multimodal_kit.web.viewer.context import (
    Access,
    ErrorPage,
    HtmlPage,
    Redirect,
    ViewerRequest,
    link,
)
from multimodal_kit.web.viewer.gallery import serve_media
from multimodal_kit.web.viewer.html import Html, bundled, tag
from multimodal_kit.web.viewer.lineage import lineage_page
from multimodal_kit.web.viewer.lists import sessions_page, traces_page
from multimodal_kit.web.viewer.replay import replay_page
from multimodal_kit.web.viewer.trace import find_page, trace_page

with needs_extra("web", "The viewer"):
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, RedirectResponse, Response
    from starlette.routing import Route, Router
    from starlette.types import Receive, Scope, Send

AccessRule = Callable[[Request], Access | Awaitable[Access | None] | None]
_View = Callable[[ViewerRequest], Awaitable[HtmlPage | Redirect | Response]]
_VIEWS: dict[str, _View] = {
    "/": sessions_page,
    "/traces": traces_page,
    "/session": replay_page,
    "/lineage": lineage_page,
    "/trace": trace_page,
    "/find": find_page,
    "/media": serve_media,
}
_ZOOM_BUTTONS = {"+": "Zoom in", "-": "Zoom out", "0": "Fit", "1": "1:1", "Escape": "Close"}


class Viewer:
    """A store's sessions and traces as web pages: `app.mount("/traces", Viewer(store, access=rule))`.

    `access` is asked on every request, for media too, and refuses by giving `None`. The addresses
    of media last `address_seconds`. Workers that share the traffic need the same `secret`.
    """

    def __init__(
        self,
        store: Store,
        *,
        access: AccessRule,
        secret: str | bytes | None = None,
        address_seconds: float = ADDRESS_SECONDS,
    ) -> None:
        self._store, self._rule, self._seconds = store, access, address_seconds
        self._signer = Signer(os.urandom(32) if secret is None else secret)
        self._router = Router([Route(path, partial(self._answer, v)) for path, v in _VIEWS.items()])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def _answer(self, view: _View, request: Request) -> Response:
        try:
            access = await self._access(request)
            answer = await view(
                ViewerRequest(request, self._store, access, self._signer, self._seconds)
            )
        except (ErrorPage, MultimodalKitError) as error:
            failure = error if isinstance(error, ErrorPage) else _error_page(error)
            words = tag("div.panel.empty", tag("h1", failure.title), tag("p", failure.detail))
            return respond(HtmlPage(failure.title, words), failure.status)
        if isinstance(answer, Redirect):
            return RedirectResponse(answer.address, 303, _headers())
        return respond(answer) if isinstance(answer, HtmlPage) else answer

    async def _access(self, request: Request) -> Access:
        access: object = await maybe_await(self._rule(request))
        if not access or (isinstance(access, Access) and is_reserved(access.only or "")):
            raise RefusedError("You may not use this viewer.")
        if not isinstance(access, Access):
            raise TypeError(f"An access rule gives an Access or None, not {type(access).__name__}.")
        return access


def _error_page(error: MultimodalKitError) -> ErrorPage:
    if isinstance(error, RefusedError):
        return ErrorPage(403, "Not permitted", str(error))
    if isinstance(error, AssetNotFoundError):  # its message names other keys
        return ErrorPage(404, "Deleted", "This file was deleted or has expired.")
    status = 400 if isinstance(error, ConfigurationError) else 502
    return ErrorPage(status, "Cannot be shown", redact(str(error)))


# The frame around every page.


def respond(page: HtmlPage, status: int = 200) -> HTMLResponse:
    """A page's body as a whole document, with its styles and script inline."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{page.title} · multimodal-kit"),
        tag("link", rel="icon", href="data:,"),
        tag("style", bundled("parts.css"), bundled("viewer.css")),
        tag("script", bundled("viewer.js")),
    )
    body = tag("body.mk", _top_bar(page.section), tag("main", page.body), _zoom_dialog())
    document = f"<!doctype html>{tag('html', head, body, lang='en')}"
    return HTMLResponse(document.encode(errors="replace"), status, _headers())


def _top_bar(section: str) -> Html:
    places = (
        tag("a", name.title(), href=link(page), aria_current=name == section and "page")
        for name, page in (("sessions", ""), ("traces", "traces"))
    )
    wanted = "Words, or a trace or request id"
    finder = tag("input", name="q", placeholder=wanted, aria_label=wanted, required=True, size=28)
    return tag(
        "header.top",
        tag("b", "multimodal-kit"),
        tag("nav.tabs", places, aria_label="Lists"),
        tag("small.keys", tag("kbd", "j"), " ", tag("kbd", "k"), " move"),
        tag("form", finder, action=link("find")),
        tag("button", "◐", id="theme", aria_label="Switch between light and dark"),
    )


def _zoom_dialog() -> Html:
    buttons = (tag("button", words, value=key) for key, words in _ZOOM_BUTTONS.items())
    stage = tag("div.stage", tag("img", alt="", draggable="false"), tabindex=0, autofocus=True)
    pages = tag(
        "span.pager",
        tag("button", "←", value="PageUp", aria_label="Previous page"),
        tag("input", type="number", min=1, aria_label="Page"),
        tag("span"),
        tag("button", "→", value="PageDown", aria_label="Next page"),
    )
    header = tag("header", tag("b"), tag("output"), pages, buttons)
    return tag("dialog", header, stage, aria_label="Zoom")


@cache
def _headers() -> dict[str, str]:
    script = b64encode(sha256(bundled("viewer.js").encode()).digest()).decode()
    return {
        "content-security-policy": (
            f"default-src 'none'; script-src 'sha256-{script}'; style-src 'unsafe-inline'; "
            "img-src 'self' data:; media-src 'self'; connect-src 'self'; form-action 'self'; "
            "base-uri 'none'; frame-ancestors 'self'"
        ),
        "cache-control": "no-store",
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
    }
