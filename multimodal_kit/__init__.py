"""Agents and conversations over text, images, audio, video and documents, by key."""

import sys

import lazy_loader

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "IPython" in sys.modules:
    from multimodal_kit.web import notebook as _notebook

    _notebook.register()
