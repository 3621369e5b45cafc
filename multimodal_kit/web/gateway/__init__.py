"""An agent over HTTP, as an ASGI app."""

from multimodal_kit._imports import needs_extra

with needs_extra("web", "The gateway"):
    from multimodal_kit.web.gateway.app import Gateway
    from multimodal_kit.web.gateway.limits import GatewayLimits

__all__ = ["Gateway", "GatewayLimits"]
