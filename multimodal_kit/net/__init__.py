"""HTTP for every outside service: pools, timeouts, retries, SSE and guarded downloads."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.net.body import Base64
    from multimodal_kit.net.calls import Call, Response
    from multimodal_kit.net.decoding import from_base64
    from multimodal_kit.net.downloads import Download, download
    from multimodal_kit.net.failures import failure
    from multimodal_kit.net.service import Service
    from multimodal_kit.net.sse import SseParser
    from multimodal_kit.net.websocket import converse

__all__ = [
    "Base64",
    "Call",
    "Download",
    "Response",
    "Service",
    "SseParser",
    "converse",
    "download",
    "failure",
    "from_base64",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "body": "Base64",
        "calls": "Call Response",
        "decoding": "from_base64",
        "downloads": "Download download",
        "failures": "failure",
        "service": "Service",
        "sse": "SseParser",
        "websocket": "converse",
    },
)
