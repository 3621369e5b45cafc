"""An agent over HTTP, as an ASGI app.

`app` lists the routes. Their handlers are in `turns`, `records` and `calls`, and each is given a
`GatewayRequest` from `context`. `forms` says what a client may send.
"""

from multimodal_kit._imports import needs_extra
from multimodal_kit.limits import GatewayLimits

with needs_extra("web", "The gateway"):
    from multimodal_kit.web.gateway.app import Gateway

__all__ = ["Gateway", "GatewayLimits"]
