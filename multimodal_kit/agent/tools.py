"""Tools: plain typed functions, with what the loop must know about them."""

import re
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack, overload

from multimodal_kit._tasks import resolved
from multimodal_kit._value import check_options
from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.agent.shapes import Scene
from multimodal_kit.agent.signatures import is_async, name_of, read_signature
from multimodal_kit.agent.threads import in_spare_thread
from multimodal_kit.assets import Asset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import ToolSpec
from multimodal_kit.sessions import Session

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON Schema to show the model in place of the signature's. Validation does not change."""
    timeout: float
    """Seconds, in place of the agent's `tool_timeout`."""
    sequential: bool
    """Never run it beside another call."""
    needs_approval: bool
    """Pause the turn until `Agent.resume` decides."""
    replaces_last: bool
    """Each result takes the place of this tool's last in the media window, as screenshots do."""
    paid: bool
    """Each call counts towards the agent's `max_generations`."""


class Tool:
    """A function that a model can call. Subclass it for tools that have no Python signature."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        check_options("A tool", options, ToolOptions)
        self.function, self.options = function, options
        self.name = options.get("name") or name_of(function)
        if not _NAME.fullmatch(self.name):
            raise ConfigurationError(
                f"Providers refuse the tool name {self.name!r}. Pass tool(function, name=...) up to "
                "64 ASCII letters, digits, '_' and '-'."
            )
        self._signature = read_signature(function, self.name)
        self._is_async = is_async(function)
        self.spec = ToolSpec(
            self.name,
            options.get("description", self._signature.description),
            options.get("parameters", self._signature.shape.schema),
        )

    async def parse(
        self, arguments: Mapping[str, Any], scene: Scene
    ) -> tuple[dict[str, Any], list[Asset]]:
        """The validated arguments and the assets among them, or a `ToolError` for the model."""
        return await self._signature.shape.load(arguments, scene)

    async def invoke(self, arguments: Mapping[str, Any], run: RunContext) -> Any:
        given = {
            name: run.session if kind is Session else run
            for name, kind in self._signature.injected.items()
        }
        call = partial(self.function, **arguments, **given)
        result = call() if self._is_async else await in_spare_thread(lambda: _drained(call()))
        result = _drained(await resolved(result))
        return [item async for item in result] if isinstance(result, AsyncGenerator) else result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def _drained(result: Any) -> Any:
    return list(result) if isinstance(result, Generator) else result


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Give a function options, as `@tool(timeout=5)` or `tool(function, timeout=5)`."""
    return Tool(function, **options) if function else partial(Tool, **options)
