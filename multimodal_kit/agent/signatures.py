"""A tool's schema, from a function's signature and docstring."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, NotRequired, get_origin, get_type_hints

from pydantic import Field, PydanticUserError

from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.agent.shapes import Shape, record
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.sessions import Session

_ARGUMENT_SECTIONS = re.compile(
    r"^(?:(?:Args|Arguments|Parameters):\n(?:(?: +.*)?(?:\n|\Z))+"  # Google
    r"|Parameters\n-+\n(?:(?!\w.*\n-+\n).*(?:\n|\Z))+"  # NumPy
    r"|:param .*(?:\n +.*)*\n?)",  # Sphinx
    re.MULTILINE,
)


@dataclass(frozen=True)
class Signature:
    description: str
    shape: Shape
    injected: dict[str, type]
    """The parameters that the library fills in."""


def read_signature(function: Callable[..., Any], name: str) -> Signature:
    doc = _docstring(function)
    notes = "\n".join(_ARGUMENT_SECTIONS.findall(doc))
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
                fields[parameter.name] = _field(parameter, hint, _note(notes, parameter.name))
        shape = Shape(record("Arguments", fields))
    except (NameError, PydanticUserError) as error:
        raise ConfigurationError(
            f"The parameters of the tool {name!r} have no JSON Schema: {str(error).splitlines()[0]} "
            "Use JSON types, pydantic models or asset types, defined where the function's module "
            "can see them."
        ) from error
    return Signature(_ARGUMENT_SECTIONS.sub("", doc).strip(), shape, injected)


def name_of(function: Callable[..., Any]) -> str:
    named = _unbound(function)
    return str(getattr(named, "__name__", type(named).__name__))


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(_underlying(function))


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


def _note(notes: str, name: str) -> str:
    """A parameter's description: the rest of its line, and the lines that are indented under it."""
    heads = rf"{name} : .*|:param (?:\S+ )?{name}:|{name}(?: \(.*?\))?:|{name}$"
    found = re.search(rf"^( *)(?:{heads})(.*(?:\n\1 +.*)*)", notes, re.MULTILINE)
    return " ".join(found[2].split()) if found else ""
