"""The agent loop, and tools from typed functions."""

from multimodal_kit._tasks import run_sync
from multimodal_kit.agent._parts import Prompt, gather_inputs
from multimodal_kit.agent._references import find_references, replace_references
from multimodal_kit.agent._run import RunOptions
from multimodal_kit.agent._schemas import ValidationContext
from multimodal_kit.agent._speech import speakable
from multimodal_kit.agent.agent import Agent
from multimodal_kit.agent.image_tools import image_tools
from multimodal_kit.agent.run_context import (
    AfterModel,
    AfterTool,
    BeforeInput,
    BeforeModel,
    BeforeTool,
    Hook,
    HookEvent,
    RunContext,
)
from multimodal_kit.agent.stream import TurnStream
from multimodal_kit.agent.tools import Tool, ToolOptions, tool
from multimodal_kit.events import Reply
from multimodal_kit.sessions import Decisions

__all__ = [
    "AfterModel",
    "AfterTool",
    "Agent",
    "BeforeInput",
    "BeforeModel",
    "BeforeTool",
    "Decisions",
    "Hook",
    "HookEvent",
    "Prompt",
    "Reply",
    "RunContext",
    "RunOptions",
    "Tool",
    "ToolOptions",
    "TurnStream",
    "ValidationContext",
    "find_references",
    "gather_inputs",
    "image_tools",
    "replace_references",
    "run_sync",
    "speakable",
    "tool",
]
