from .gateway import Gateway as Gateway
from .gateway import GatewayLimits as GatewayLimits
from .viewer import EVERYONE as EVERYONE
from .viewer import Access as Access
from .viewer import Viewer as Viewer
