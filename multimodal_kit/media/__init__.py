"""Bytes to bytes: inspect, fit and convert files.

Everything here blocks, and is safe to call from several threads at once. A file argument must be
seekable, is read from its start and is left open; give each thread its own."""

import lazy_loader

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
