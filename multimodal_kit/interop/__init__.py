"""MCP and A2A, as client and as server on their official SDKs, and OpenAI-style message lists."""

from typing import TYPE_CHECKING

from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.interop.a2a_client import remote_agent as remote_agent
    from multimodal_kit.interop.a2a_server import a2a_app as a2a_app
    from multimodal_kit.interop.mcp_client import McpClient as McpClient
    from multimodal_kit.interop.mcp_server import McpServer as McpServer
    from multimodal_kit.interop.openai_messages import (
        import_openai_messages as import_openai_messages,
    )

_EXPORTS = {
    "a2a_client": "remote_agent",
    "a2a_server": "a2a_app",
    "mcp_client": "McpClient",
    "mcp_server": "McpServer",
    "openai_messages": "import_openai_messages",
}
__all__ = list(_EXPORTS.values())
__getattr__ = lazy_exports(__name__, _EXPORTS)
