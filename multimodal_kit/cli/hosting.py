"""Running a web app until Ctrl-C."""

import socket
from typing import TYPE_CHECKING

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError

if TYPE_CHECKING:
    from starlette.types import ASGIApp


async def host(app: "ASGIApp", address: str, port: int, path: str) -> None:
    """Print the URL of `path` once connections are taken."""
    with needs_extra("web", "Serving over HTTP"):
        import uvicorn

    config = uvicorn.Config(
        app,
        log_level="warning",  # an access log would hold tokens and signed URLs
        lifespan="off",
        timeout_graceful_shutdown=2,
    )
    with listening(address, port) as listener:
        name = f"[{address}]" if ":" in address else address
        print(f"http://{name}:{listener.getsockname()[1]}{path}", flush=True)
        await uvicorn.Server(config).serve([listener])


def listening(address: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"Cannot listen on {address}, port {port} ({error}). Choose another with --port."
        ) from error
    # asyncio does this only for its own sockets. Without it each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
