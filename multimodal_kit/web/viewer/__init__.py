"""The trace viewer. Notebooks share its markup, so importing the package needs no extra."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.web.viewer.access import EVERYONE, Access
    from multimodal_kit.web.viewer.app import Viewer
else:
    __getattr__ = lazy_exports(__name__, {"access": "EVERYONE Access", "app": "Viewer"})

__all__ = ["EVERYONE", "Access", "Viewer"]
