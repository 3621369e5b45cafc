"""The agent loop, and tools from typed functions."""

from multimodal_kit.agent.agent import Agent, TurnStream
from multimodal_kit.agent.image_tools import image_tools
from multimodal_kit.agent.reply import Reply, find_references, replace_references
from multimodal_kit.agent.run_context import (
    AfterModel,
    AfterTool,
    BeforeModel,
    BeforeTool,
    Hook,
    HookEvent,
    RunContext,
)
from multimodal_kit.agent.tools import Tool, tool

__all__ = [
    "AfterModel",
    "AfterTool",
    "Agent",
    "BeforeModel",
    "BeforeTool",
    "Hook",
    "HookEvent",
    "Reply",
    "RunContext",
    "Tool",
    "TurnStream",
    "find_references",
    "image_tools",
    "replace_references",
    "tool",
]
