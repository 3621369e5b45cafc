"""The HTTP gateway and the trace viewer."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.web.gateway import Gateway as Gateway
    from multimodal_kit.web.gateway import GatewayLimits as GatewayLimits

__all__ = ["Gateway", "GatewayLimits"]
__getattr__ = lazy_exports(__name__, {"gateway": "Gateway GatewayLimits"})
