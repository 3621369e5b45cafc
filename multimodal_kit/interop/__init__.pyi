from .a2a_client import remote_agent as remote_agent
from .a2a_server import a2a_app as a2a_app
from .mcp_client import McpClient as McpClient
from .mcp_server import McpServer as McpServer
from .openai_messages import ExternalModel as ExternalModel
from .openai_messages import import_openai_messages as import_openai_messages
from .openai_messages import sync_openai_messages as sync_openai_messages
from .openai_messages import to_openai_messages as to_openai_messages
