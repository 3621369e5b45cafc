"""What works, and what is said, when an optional package is not installed."""

import subprocess
import sys

import pytest

OPTIONAL = ["starlette", "uvicorn", "mcp", "mcp_types", "a2a", "opentelemetry"]
NEEDS = {
    "from multimodal_kit.web import Gateway": "web",
    "from multimodal_kit.web import Viewer": "web",
    "from multimodal_kit.web import Access": "web",
    "from multimodal_kit.interop import McpClient": "mcp",
    "from multimodal_kit.interop import McpServer": "mcp",
    "from multimodal_kit.interop import a2a_app": "a2a",
    "from multimodal_kit.interop import remote_agent": "a2a",
    "from multimodal_kit.tracing import OpenTelemetry": "otel",
    "from multimodal_kit.interop import import_openai_messages": "none",
    "from multimodal_kit.web import notebook": "none",
    "from multimodal_kit.voice import VoiceSession": "none",
}
TRY_EACH = """
from multimodal_kit import MissingExtraError
for statement in sys.argv[1:]:
    try:
        exec(statement)
        print("none")
    except MissingExtraError as error:
        print(str(error).split("'")[1])
"""


def run_without(packages, code, *arguments):
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    command = [sys.executable, "-c", hide + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_each_import_works_or_names_its_extra():
    done = run_without(OPTIONAL, TRY_EACH, *NEEDS)
    assert done.stdout.split() == list(NEEDS.values()), done.stderr


@pytest.mark.parametrize("command", ["chat", "serve", "view", "store"])
def test_help_needs_nothing_that_is_slow_to_import(command):
    slow = [*OPTIONAL, "pydantic", "httpx", "PIL", "sqlite3"]
    done = run_without(slow, "from multimodal_kit.cli import main; main()", command, "--help")
    assert done.stdout.startswith(f"usage: multimodal-kit {command}"), done.stderr
