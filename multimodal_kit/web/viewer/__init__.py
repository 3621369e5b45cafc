"""The trace viewer: web pages that show what each model call was sent.

Pages are built on the server, with no template engine or front-end build. Notebooks share `html`
and `rendering`, so those two and this package can be imported without the web extra.
"""

import lazy_loader

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
