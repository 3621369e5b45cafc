"""Which built-in tools are on offer."""

from collections.abc import Collection
from functools import cached_property

from multimodal_kit.agent.tools import Tool
from multimodal_kit.agent.viewing import view_tool
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.protocols import Embedder, ModelAdapter
from multimodal_kit.routing import ModalityRouter
from multimodal_kit.sessions import Session

_NAMES = ("view_asset", "list_assets", "search_history")


class Builtins:
    def __init__(
        self, wanted: Collection[str] | None, router: ModalityRouter, embedder: Embedder | None
    ) -> None:
        if unknown := set(wanted or ()) - set(_NAMES):
            raise ConfigurationError(
                f"The built-in tools are {', '.join(_NAMES)}, not {', '.join(unknown)}."
            )
        self._wanted, self._router, self._embedder = wanted, router, embedder

    def offer(self, session: Session, model: ModelAdapter) -> list[Tool]:
        """Each condition, once true, stays true, so that the list of tools, which heads the cached
        prefix, changes only a few times in a session."""
        able, wanted = model.capabilities, self._wanted
        if wanted is None:
            wanted = _NAMES if able.builtin_tools else ()
        if not wanted or not able.tools:
            return []
        history, has_library = session.log.history, session.assets.library is not None
        kinds, window = history.kinds - {"file"}, history.windows.get(model.id)
        offered = []
        if kinds or has_library:
            offered.append(view_tool(images_only=kinds == {"image"} and not has_library))
        if has_library or (window and window.start and history.kinds):
            offered.append(self._list)
        if has_library or window or kinds - {"image"}:
            offered.append(self._search)
        return [tool for tool in offered if tool.name in wanted]

    @cached_property
    def _list(self) -> Tool:
        from multimodal_kit.agent.recalling import list_assets

        return Tool(list_assets)

    @cached_property
    def _search(self) -> Tool:
        from multimodal_kit.agent.recalling import search_tool

        return search_tool(self._router, self._embedder)
