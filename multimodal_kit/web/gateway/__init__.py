"""An agent over HTTP, as an ASGI app."""

from multimodal_kit._imports import needs_extra
from multimodal_kit.limits import GatewayLimits

with needs_extra("web", "The gateway"):
    from multimodal_kit.web.gateway.app import Gateway

__all__ = ["Gateway", "GatewayLimits"]
