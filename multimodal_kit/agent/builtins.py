"""Which built-in tools are on offer. Each condition, once true, stays true, so that the list of
tools, which heads the cached prefix, changes only a few times in a session."""

from typing import TYPE_CHECKING, Any

from multimodal_kit.agent.tools import Tool
from multimodal_kit.agent.viewing import view_tool
from multimodal_kit.protocols import ModelAdapter
from multimodal_kit.sessions import Session

if TYPE_CHECKING:
    from multimodal_kit.agent.agent import Agent

BUILTIN_TOOLS = ("view_asset", "list_assets", "search_history")


def builtin_tools(agent: "Agent[Any]", session: Session, model: ModelAdapter) -> list[Tool]:
    able, wanted = model.capabilities, agent.builtin_tools
    if wanted is None:
        wanted = BUILTIN_TOOLS if able.builtin_tools else ()
    if not wanted or not able.tools:
        return []
    kinds, has_library = session.log.history.kinds, session.assets.library is not None
    offered = []
    if kinds or has_library:
        offered.append(view_tool(images_only=kinds == {"image"} and not has_library))
    return [tool for tool in offered if tool.name in wanted]
