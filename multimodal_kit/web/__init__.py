"""The HTTP gateway and the trace viewer."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.web.gateway import Gateway as Gateway
    from multimodal_kit.web.gateway import GatewayLimits as GatewayLimits
    from multimodal_kit.web.viewer import EVERYONE as EVERYONE
    from multimodal_kit.web.viewer import Access as Access
    from multimodal_kit.web.viewer import Viewer as Viewer

_EXPORTS = {"gateway": "Gateway GatewayLimits", "viewer": "Access EVERYONE Viewer"}
__all__ = " ".join(_EXPORTS.values()).split()
__getattr__ = lazy_exports(__name__, _EXPORTS)
