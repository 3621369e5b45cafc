from .app import Viewer as Viewer
from .context import EVERYONE as EVERYONE
from .context import Access as Access
