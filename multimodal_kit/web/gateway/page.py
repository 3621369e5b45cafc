"""The example page. Its files hold nothing of any user's, so they need no authentication."""

from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response

from multimodal_kit.web.failures import Refusal

if TYPE_CHECKING:
    from multimodal_kit.web.gateway.app import Gateway

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def page_file(gateway: "Gateway", request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in _contents():
        raise Refusal("not_found", "The page has no such file.")
    return Response(_contents()[name], 200, _HEADERS, _TYPES[name.rpartition(".")[2]])


@cache
def _contents() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}
