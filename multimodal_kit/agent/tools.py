"""Tools: plain typed functions that a model can call.

A tool's schema comes from its signature and docstring. A sync tool runs in a thread of its own, so
one that never returns holds up neither other tools nor the exit.
"""

import inspect
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    NotRequired,
    TypedDict,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from pydantic import Field, PydanticUserError

from multimodal_kit import limits
from multimodal_kit._tasks import in_daemon_thread, maybe_await
from multimodal_kit._value import check_options
from multimodal_kit.agent._parts import result_parts
from multimodal_kit.agent._schemas import Schema, ValidationContext, record
from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.assets import Asset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Kind, ResultPart, ToolSpec
from multimodal_kit.sessions import Session

if TYPE_CHECKING:
    from multimodal_kit.messages.provider_tools import ProviderTool


@dataclass(frozen=True)
class Signature:
    description: str
    shape: Schema
    injected: dict[str, type]
    """The parameters that the library fills in."""


def read_signature(function: Callable[..., Any], name: str) -> Signature:
    description, notes = _parse_docstring(_docstring(function))
    bound = function.keywords if isinstance(function, partial) else ()
    fields, injected = {}, {}
    try:
        for parameter in inspect.signature(function).parameters.values():
            _check_kind(parameter, name)
            if parameter.name in bound:
                continue
            hint = _hint(parameter, function)
            if (get_origin(hint) or hint) in (RunContext, Session):
                injected[parameter.name] = get_origin(hint) or hint
            else:
                fields[parameter.name] = _field(parameter, hint, notes.get(parameter.name, ""))
        shape = Schema(record("Arguments", fields))
    except (NameError, PydanticUserError) as error:
        raise ConfigurationError(
            f"The parameters of the tool {name!r} have no JSON Schema: {str(error).splitlines()[0]} "
            "Use JSON types, pydantic models or asset types, defined where the function's module "
            "can see them."
        ) from error
    return Signature(description, shape, injected)


def name_of(function: Callable[..., Any]) -> str:
    named = _unbound(function)
    return str(getattr(named, "__name__", type(named).__name__))


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(_underlying(function))


async def call_off_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of the application's. A sync one may block, so it runs in a thread."""
    call = partial(function, *args, **kwargs)
    return await maybe_await(call() if is_async(function) else await in_daemon_thread(call))


def _unbound(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unbound(function.func) if isinstance(function, partial) else function


def _underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    named = _unbound(function)
    return named if inspect.isroutine(named) else named.__call__  # type: ignore[operator]


def _docstring(function: Callable[..., Any]) -> str:
    """The author's words, never those that Python has for `partial` or `__call__`."""
    named, plain = _unbound(function), _underlying(function)
    if plain is named:
        return inspect.getdoc(named) or ""
    return inspect.cleandoc((inspect.ismethod(plain) and plain.__doc__) or named.__doc__ or "")


def _parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The docstring without its section on parameters, and each parameter's description."""
    if "\n" not in docstring and ":param" not in docstring:
        return docstring, {}  # most tools, for which the parser need not be imported
    import docstring_parser

    parsed = docstring_parser.parse(docstring)
    notes = {p.arg_name: " ".join((p.description or "").split()) for p in parsed.params}
    if not notes:
        return docstring, {}
    parsed.meta = [item for item in parsed.meta if item not in parsed.params]
    return docstring_parser.compose(parsed).strip(), notes


def _hint(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """One at a time, since the return type may be imported for type checkers alone."""
    if parameter.annotation is parameter.empty:
        return Any
    names = getattr(inspect.unwrap(_underlying(function)), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    return get_type_hints(holder, names, include_extras=True)["it"]


def _check_kind(parameter: inspect.Parameter, tool: str) -> None:
    if parameter.name == "self":
        raise ConfigurationError(
            f"The tool {tool!r} is a method with no object. Pass tool(instance.method, ...)."
        )
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ConfigurationError(
            f"A model passes arguments by name, so the tool {tool!r} cannot take {parameter}. "
            "Name each parameter."
        )


def _field(parameter: inspect.Parameter, hint: Any, note: str) -> Any:
    default = parameter.default
    if note:
        hint = Annotated[hint, Field(description=note)]
    if default is parameter.empty:
        return hint
    if isinstance(default, type(Field())):
        return Annotated[hint, default]
    return NotRequired[hint] if default is None else Annotated[hint, Field(default=default)]


_ALL_KINDS = frozenset(get_args(Kind))
_ALL_ARGUMENTS = ("arguments", "args")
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
    needs_approval: bool | Callable[..., bool | Awaitable[bool]]
    """Pause the turn until `Agent.resume` decides. A function says for each call whether to: it
    names those of the tool's parameters that it wants, `arguments` for a dict of all, or `run`."""
    replaces_last: bool | str
    """Each result takes the place of this tool's last in the media window, as screenshots do.
    Tools that are given the same name here, such as `"screen"`, replace each other's results."""
    paid: bool
    """Each call counts towards the agent's `max_generations`."""


class Tool:
    """A function that a model can call. Subclass it for tools that have no Python signature."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        check_options("A tool", options, ToolOptions)
        if not callable(function):
            raise ConfigurationError(_why_no_tool(function))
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
            _ALL_KINDS if self._signature.injected else self._signature.shape.asset_kinds,
        )
        if callable(rule := options.get("needs_approval")):
            self._approval_arguments(rule, {}, None)  # so that a misspelt name is found now

    async def needs_approval(self, arguments: Mapping[str, Any], run: RunContext) -> bool:
        """Whether a call with these validated arguments must wait for a decision."""
        rule = self.options.get("needs_approval", False)
        if not callable(rule):
            return bool(rule)
        return bool(await call_off_loop(rule, **self._approval_arguments(rule, arguments, run)))

    def _approval_arguments(
        self, rule: Callable[..., Any], arguments: Mapping[str, Any], run: RunContext | None
    ) -> dict[str, Any]:
        known, given, unknown = self.spec.parameters.get("properties", {}), dict[str, Any](), []
        for name, parameter in inspect.signature(rule).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= arguments
            elif name in known:
                default = None if parameter.default is parameter.empty else parameter.default
                given[name] = arguments.get(name, default)
            elif name == "run" or "RunContext" in str(parameter.annotation):
                given[name] = run
            elif parameter.default is parameter.empty:
                unknown.append(name)
        if unknown and (len(unknown) > 1 or unknown[0] not in _ALL_ARGUMENTS):
            raise ConfigurationError(
                f"The needs_approval of {self.name!r} takes {', '.join(unknown)}, which the tool "
                f"does not. It may take any of: {', '.join([*known, 'arguments', 'run'])}."
            )
        return given | dict.fromkeys(unknown, arguments)

    async def parse(
        self, arguments: Mapping[str, Any], seen: ValidationContext
    ) -> tuple[dict[str, Any], list[Asset]]:
        """The validated arguments and the assets among them, or a `ToolError` for the model."""
        return await self._signature.shape.load(arguments, seen)

    async def invoke(self, arguments: Mapping[str, Any], run: RunContext) -> Any:
        given = {
            name: run.session if kind is Session else run
            for name, kind in self._signature.injected.items()
        }
        call = partial(self.function, **arguments, **given)
        result = call() if self._is_async else await in_daemon_thread(lambda: _drained(call()))
        result = _drained(await maybe_await(result))
        return [item async for item in result] if isinstance(result, AsyncGenerator) else result

    async def call(self, arguments: Mapping[str, Any], run: RunContext) -> list[ResultPart]:
        """Validate a model's arguments, run the tool and store its media, outside any agent."""
        parsed, inputs = await self.parse(arguments, ValidationContext(run.assets, {}))
        parts, _ = await result_parts(
            await self.invoke(parsed, run),
            run.assets,
            tool=self.name,
            parents=inputs,
            replaces=None,
            max_characters=limits.MAX_TOOL_OUTPUT,
        )
        return parts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def _why_no_tool(given: object) -> str:
    if isinstance(given, list | tuple):
        remedy = "Spread a list of tools with *."
    elif hasattr(given, "as_tool"):
        remedy = "Pass agent.as_tool(name, description)."
    elif hasattr(given, "tools"):
        remedy = "Spread its .tools with *."
    else:
        remedy = "Pass a function itself, without calling it, or a Tool."
    return f"A value of the type {type(given).__name__} is not a tool. {remedy}"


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


def sorted_tools(given: Iterable[Any]) -> "tuple[dict[str, Tool], list[ProviderTool]]":
    """The application's own tools by name, and those that the provider runs."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise ConfigurationError(f"tools= takes a list of tools, not a {type(given).__name__}.")
    tools = list(given)
    if all(isinstance(tool, Tool | FunctionType) for tool in tools):
        return _by_name(tools), []
    from multimodal_kit.messages.provider_tools import ProviderTool

    if any(isinstance(tool, type) and issubclass(tool, ProviderTool) for tool in tools):
        raise ConfigurationError("Give a provider's tool with its brackets, such as WebSearch().")
    own = _by_name(tool for tool in tools if not isinstance(tool, ProviderTool))
    theirs = {tool.name: tool for tool in tools if isinstance(tool, ProviderTool)}
    if shared := own.keys() & theirs.keys():
        raise ConfigurationError(
            f"{min(shared)!r} is the name of the provider's tool. Rename yours with "
            "tool(function, name=...)."
        )
    return own, list(theirs.values())


def _by_name(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for given in tools:
        made = given if isinstance(given, Tool) else Tool(given)
        if named.setdefault(made.name, made) is not made:
            raise ConfigurationError(
                f"Two tools are named {made.name!r}. Rename one with tool(function, name=...)."
            )
    return named
