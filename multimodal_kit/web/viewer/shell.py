"""What is around every page, and the headers that keep it inert."""

from base64 import b64encode
from functools import cache
from hashlib import sha256

from starlette.responses import HTMLResponse

from multimodal_kit.web.viewer.markup import Html, bundled, tag
from multimodal_kit.web.viewer.visit import Page, link

_ZOOM_BUTTONS = {"+": "Zoom in", "-": "Zoom out", "0": "Fit", "1": "1:1", "Escape": "Close"}


def respond(page: Page, status: int = 200) -> HTMLResponse:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{page.title} · multimodal-kit"),
        tag("link", rel="icon", href="data:,"),
        tag("style", bundled("parts.css"), bundled("viewer.css")),
        tag("script", bundled("viewer.js")),
    )
    body = tag("body.mk", _bar(page.section), tag("main", page.body), _zoom_dialog())
    document = f"<!doctype html>{tag('html', head, body, lang='en')}"
    return HTMLResponse(document.encode(errors="replace"), status, _headers())


def _bar(section: str) -> Html:
    places = (
        tag("a", name.title(), href=link(page), aria_current=name == section and "page")
        for name, page in (("sessions", ""), ("traces", "traces"))
    )
    finder = tag("input", name="id", placeholder="Trace id", aria_label="Trace id", required=True)
    return tag(
        "header.top",
        tag("b", "multimodal-kit"),
        tag("nav.tabs", places, aria_label="Lists"),
        tag("small.keys", tag("kbd", "j"), " ", tag("kbd", "k"), " move"),
        tag("form", finder, action=link("trace")),
        tag("button", "◐", id="theme", aria_label="Switch between light and dark"),
    )


def _zoom_dialog() -> Html:
    buttons = (tag("button", words, value=key) for key, words in _ZOOM_BUTTONS.items())
    stage = tag("div.stage", tag("img", alt="", draggable="false"), tabindex=0, autofocus=True)
    return tag("dialog", tag("header", tag("b"), tag("output"), buttons), stage, aria_label="Zoom")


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
